//! The fabric: Unix sockets between the NICs of one user.
//!
//! A NIC sends its requests down a link that it opens to their target, and the answers come back up
//! it. It always reads answers, so it can safely stop reading requests while their answers back up.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use bytemuck::{Pod, Zeroable};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags};
use rustix::process::geteuid;
use warpwire_task::clock::Instant;

use super::address::{Fabric, LIDS};
use super::work::{Opcode, Syndrome};

/// The most that one packet moves. It is a multiple of every MTU.
pub(super) const PIECE_BYTES: u32 = 64 << 10;
/// A link takes in so much at a time, and is given no more to send while it holds so much.
pub(super) const BUFFER_BYTES: usize = 256 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Links go by their event's number: an outbound one's is its LID, and inbound ones come after this.
const LISTENER: u64 = 1 << 16;

/// A piece of a request. Its answer repeats it, with a syndrome.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Packet {
    pub(super) serial: u64,
    pub(super) address: u64,
    pub(super) operands: [u64; 2],
    /// Not zero if it may arrive before packets that were sent earlier.
    pub(super) out_of_order: u32,
    /// The device that sent it.
    pub(super) device: u16,
    /// Not zero if its queue pair is an out-of-order one.
    pub(super) from_out_of_order: u16,
    pub(super) key: u32,
    pub(super) bytes: u32,
    /// Of the whole request, from this piece on.
    pub(super) rest: u32,
    pub(super) psn: u32,
    pub(super) requester_qpn: u32,
    pub(super) responder_qpn: u32,
    pub(super) requester_lid: u16,
    pub(super) opcode: u8,
    pub(super) mtu: u8,
    /// The requester's `max_rd_atomic`.
    pub(super) reads: u8,
    pub(super) lose_ack: u8,
    pub(super) is_answer: u8,
    pub(super) syndrome: u8,
}

impl Packet {
    fn payload(&self) -> usize {
        let carries = match Opcode::decode(self.opcode) {
            Some(Opcode::Write) => self.is_answer == 0,
            _ => self.is_answer != 0 && Syndrome(self.syndrome) == Syndrome::NONE,
        };
        if carries { self.bytes as usize } else { 0 }
    }
}

pub(super) struct Link {
    socket: OwnedFd,
    input: Vec<u8>,
    unread: std::ops::Range<usize>,
    output: Vec<u8>,
    written: usize,
    interest: epoll::EventFlags,
    pub(super) closed: bool,
    /// When bytes last went either way.
    pub(super) moved: Instant,
}

impl Link {
    pub(super) fn has_room(&self) -> bool {
        self.output.len() < BUFFER_BYTES
    }

    pub(super) fn send(&mut self, packet: &Packet, payload: &[u8]) {
        debug_assert_eq!(packet.payload(), payload.len());
        self.output.extend_from_slice(bytemuck::bytes_of(packet));
        self.output.extend_from_slice(payload);
    }

    pub(super) fn next(&mut self) -> Option<(Packet, &[u8])> {
        let unread = &self.input[self.unread.clone()];
        let (header, rest) = unread.split_at_checked(size_of::<Packet>())?;
        let packet: Packet = bytemuck::pod_read_unaligned(header);
        if packet.bytes > PIECE_BYTES.min(packet.rest) {
            self.closed = true;
            return None;
        }
        let payload = rest.get(..packet.payload())?;
        self.unread.start += header.len() + payload.len();
        Some((packet, payload))
    }

    fn receive(&mut self) {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if self.unread.end == self.input.len() {
            return;
        }
        match net::recv(&self.socket, &mut self.input[self.unread.end..], RecvFlags::empty()) {
            Ok((bytes @ 1.., _)) => {
                (self.unread.end, self.moved) = (self.unread.end + bytes, Instant::now());
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.closed = true,
        }
    }

    fn flush(&mut self) -> bool {
        if self.output.is_empty() {
            return false;
        }
        match net::send(&self.socket, &self.output[self.written..], SendFlags::NOSIGNAL) {
            Ok(bytes) => (self.written, self.moved) = (self.written + bytes, Instant::now()),
            Err(Errno::AGAIN | Errno::INTR) => return false,
            // Reading finds the end, after whatever the peer had still sent.
            Err(_) => self.written = self.output.len(),
        }
        if self.written * 2 >= self.output.len() {
            self.output.drain(..std::mem::take(&mut self.written));
        }
        true
    }
}

pub(super) struct Wire {
    pub(super) lid: u16,
    fabric: Fabric,
    listener: OwnedFd,
    /// Readable when there is something to do.
    pub(super) events: OwnedFd,
    links: BTreeMap<u64, Link>,
    last_inbound: u64,
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, net::SocketType::STREAM, FLAGS, None)?)
}

fn address(fabric: Fabric, lid: u16) -> io::Result<SocketAddrUnix> {
    let name = format!("warpwire-{fabric:?}-{}-{lid:04x}", geteuid().as_raw());
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

impl Wire {
    /// Takes a LID that no other NIC of this user has.
    pub(super) fn open(fabric: Fabric) -> io::Result<Self> {
        let listener = socket()?;
        // The generator's own seed can be the same in processes that start together.
        let mut random =
            fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()));
        let mut attempts = 0..1000;
        let lid = loop {
            let lid = random.u16(LIDS);
            match net::bind(&listener, &address(fabric, lid)?) {
                Err(Errno::ADDRINUSE) if attempts.next().is_some() => {}
                bound => break bound.map(|()| lid)?,
            }
        };
        net::listen(&listener, 4096)?;
        warpwire_task::fork::close_in_children(&listener);
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&events, &listener, epoll::EventData::new_u64(LISTENER), epoll::EventFlags::IN)?;
        Ok(Self { lid, fabric, listener, events, links: BTreeMap::new(), last_inbound: LISTENER })
    }

    fn adopt(&mut self, id: u64, socket: OwnedFd) -> io::Result<()> {
        // An abstract socket has no file permissions.
        if net::sockopt::socket_peercred(&socket)?.uid != geteuid() {
            return Err(io::Error::other("it belongs to another user"));
        }
        warpwire_task::fork::close_in_children(&socket);
        net::sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        let interest = epoll::EventFlags::IN;
        epoll::add(&self.events, &socket, epoll::EventData::new_u64(id), interest)?;
        let link = Link {
            socket,
            input: vec![0; BUFFER_BYTES],
            unread: 0..0,
            output: Vec::new(),
            written: 0,
            interest,
            closed: false,
            moved: Instant::now(),
        };
        self.links.insert(id, link);
        Ok(())
    }

    /// The link for requests to `lid`, which is opened if need be.
    pub(super) fn connect(&mut self, lid: u16) -> io::Result<&mut Link> {
        if self.outbound(lid).is_none() {
            let socket = socket()?;
            net::connect(&socket, &address(self.fabric, lid)?)?;
            self.adopt(lid.into(), socket)?;
        }
        self.outbound(lid).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    pub(super) fn outbound(&mut self, lid: u16) -> Option<&mut Link> {
        self.links.get_mut(&lid.into())
    }

    pub(super) fn all_outbound(&mut self) -> impl Iterator<Item = (u16, &mut Link)> {
        self.links.range_mut(..LISTENER).map(|(lid, link)| (*lid as u16, link))
    }

    pub(super) fn all_inbound(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.range_mut(LISTENER..).map(|(_, link)| link)
    }

    /// Accepts and reads what has come. Returns whether anything had.
    pub(super) fn receive(&mut self) -> bool {
        let mut space = [MaybeUninit::uninit(); 256];
        let waited = epoll::wait(&self.events, &mut space, Some(&Timespec::default()));
        let Ok((events, _)) = waited else { return false };
        let mut any = false;
        for id in events.iter().map(|event| event.data.u64()) {
            if let Some(link) = self.links.get_mut(&id) {
                link.receive();
                any = true;
            }
            while id == LISTENER
                && let Ok(socket) = net::accept_with(&self.listener, FLAGS)
            {
                self.last_inbound += 1;
                any |= self.adopt(self.last_inbound, socket).is_ok();
            }
        }
        any
    }

    /// Writes what it can, and drops closed links. Returns whether it wrote.
    pub(super) fn flush(&mut self) -> bool {
        let mut any = false;
        self.links.retain(|id, link| {
            if link.closed {
                // A child that has not got to its `exec` can keep the socket open.
                let _ = epoll::delete(&self.events, &link.socket);
                return false;
            }
            any |= link.flush();
            let mut interest = epoll::EventFlags::empty();
            interest.set(epoll::EventFlags::IN, *id < LISTENER || link.has_room());
            interest.set(epoll::EventFlags::OUT, !link.output.is_empty());
            if std::mem::replace(&mut link.interest, interest) != interest {
                let data = epoll::EventData::new_u64(*id);
                let _ = epoll::modify(&self.events, link.socket.as_fd(), data, interest);
            }
            true
        });
        any
    }

    /// Hangs up on everybody.
    pub(super) fn disconnect(&mut self) {
        self.links.values_mut().for_each(|link| link.closed = true);
        self.flush();
    }
}
