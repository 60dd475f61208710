//! Streams of bytes between the ranks of one host, through a ring in shared memory for each direction.
//!
//! A Unix socket hands the memory over. It then carries only a byte that wakes an end which has found its ring empty or full,
//! and the news that the other end has gone.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use warpwire_simt::racy;
use warpwire_task::fork::close_in_children;

use super::plugin::{Channel, Listener, Transport};

/// The bytes that a ring holds, and the most that pass before the other end is told, so that both can copy at once.
const CAPACITY: u64 = 512 << 10;
const PIECE: usize = 64 << 10;
/// A ring starts with the reader's [`End`] and the writer's, each on its own cache line.
const HEAD: u64 = 256;
const RING: u64 = HEAD + CAPACITY;

/// The transport.
pub struct SharedMemory;

#[repr(C, align(128))]
struct End {
    /// The bytes that it has read or written.
    count: AtomicU64,
    /// Whether it wants to be woken when the other end's count grows.
    waits: AtomicU64,
}

#[derive(Clone, Copy)]
enum Direction {
    In,
    Out,
}

struct Rings {
    socket: UnixStream,
    memory: MmapRaw,
    /// Which of the two rings this end reads.
    side: u64,
}

impl Transport for SharedMemory {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        let name = format!("warpwire-shm-{:032x}", fastrand::u128(..));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        close_in_children(&listener);
        listener.set_nonblocking(true)?;
        Ok(Box::new((listener, name)))
    }

    fn dial(&self, address: &[u8], timeout: Duration) -> io::Result<Box<dyn Channel>> {
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(address)?)?;
        socket.set_read_timeout(Some(timeout))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            net::recvmsg(
                &socket,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        let memory = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut all) => all.next(),
            _ => None,
        });
        Rings::open(
            socket,
            &memory.ok_or_else(|| io::Error::other("its shared memory did not arrive"))?,
            0,
        )
    }
}

impl Listener for (UnixListener, String) {
    fn address(&self) -> Vec<u8> {
        self.1.clone().into_bytes()
    }

    fn accept(&mut self) -> io::Result<Box<dyn Channel>> {
        let (socket, _) = self.0.accept()?;
        let memory = rustix::fs::memfd_create(
            "warpwire-shm",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&memory, 2 * RING)?;
        // The caller has yet to prove who it is, and must not be able to take the pages away.
        rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK)?;
        let (fds, mut space) =
            ([memory.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        // If the caller has gone, reading finds that.
        let _ = net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
        Rings::open(socket, &memory, 1)
    }
}

impl Rings {
    fn open(socket: UnixStream, memory: &OwnedFd, side: u64) -> io::Result<Box<dyn Channel>> {
        socket.set_nonblocking(true)?;
        let memory = memmap2::MmapOptions::new().len(2 * RING as usize).map_raw(memory)?;
        Ok(Box::new(Self { socket, memory, side }))
    }

    /// That ring's bytes, this end of it, and the other.
    fn ring(&self, direction: Direction) -> (*mut u8, &End, &End) {
        let start =
            self.memory.as_mut_ptr().wrapping_add(((self.side ^ direction as u64) * RING) as usize);
        // SAFETY: both ends lie in the mapping, are aligned, and are only atomics.
        let ends = unsafe { &*start.cast::<[End; 2]>() };
        (
            start.wrapping_add(HEAD as usize),
            &ends[direction as usize],
            &ends[1 - direction as usize],
        )
    }

    /// The bytes that can be read, or written. This acquires the other end's copies.
    fn ready(&self, direction: Direction) -> u64 {
        let (_, ours, theirs) = self.ring(direction);
        let ahead = theirs.count.load(SeqCst).wrapping_sub(ours.count.load(Relaxed));
        ahead.wrapping_add(direction as u64 * CAPACITY).min(CAPACITY)
    }

    /// Calls `copy` with the ring's address, the progress so far and a length, for as many of `bytes` as are ready. If that is
    /// not all, the other end will say when more are. Returns how many passed, and whether they were the last.
    fn pass(
        &self,
        direction: Direction,
        bytes: usize,
        copy: impl Fn(*mut u8, usize, usize),
    ) -> (usize, bool) {
        let ((ring, ours, theirs), mut done) = (self.ring(direction), 0);
        while done < bytes {
            if self.ready(direction) == 0 {
                // In this order, no byte is lost at the end, and no wake-up is taken for an earlier one.
                let has_ended = self.has_ended();
                ours.waits.store(1, SeqCst);
                if self.ready(direction) == 0 {
                    return (done, has_ended);
                }
            }
            let count = ours.count.load(Relaxed);
            let run = self.ready(direction).min(CAPACITY - count % CAPACITY) as usize;
            let run = run.min(bytes - done).min(PIECE);
            copy(ring.wrapping_add((count % CAPACITY) as usize), done, run);
            // Either the other end sees this after it has set its flag, or this end sees the flag.
            ours.count.store(count.wrapping_add(run as u64), SeqCst);
            if theirs.waits.load(SeqCst) != 0 && theirs.waits.swap(0, SeqCst) != 0 {
                // If it has gone, reading finds that.
                let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
            }
            done += run;
        }
        (done, false)
    }

    /// Takes the bytes that have woken this end, and says whether the other has gone.
    fn has_ended(&self) -> bool {
        loop {
            match (&self.socket).read(&mut [0; 64]) {
                Ok(1..) => {}
                Ok(0) => return true,
                Err(cause) => return cause.kind() != ErrorKind::WouldBlock,
            }
        }
    }
}

impl Channel for Rings {
    unsafe fn send(&mut self, parts: &[*const [u8]]) -> io::Result<usize> {
        let mut sent = 0;
        for part in parts {
            // SAFETY: the caller guarantees the part, and `pass` the ring's bytes.
            let (done, _) = self.pass(Direction::Out, part.len(), |ring, at, run| unsafe {
                racy::copy(ring, part.cast::<u8>().add(at), run)
            });
            sent += done;
            if done < part.len() {
                break;
            }
        }
        if sent > 0 { Ok(sent) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    unsafe fn receive(&mut self, to: *mut [u8]) -> io::Result<usize> {
        // SAFETY: the caller guarantees the target, and `pass` the ring's bytes.
        let passed = self.pass(Direction::In, to.len(), |ring, at, run| unsafe {
            racy::copy(to.cast::<u8>().add(at), ring, run)
        });
        match passed {
            (0, false) => Err(ErrorKind::WouldBlock.into()),
            (count, _) => Ok(count),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }
}
