//! Passes file descriptors between the processes of one machine.
//!
//! A sender connects, sends and hangs up; the listener's backlog holds the message. So posting never
//! blocks, and after one all-gather everything that was posted can be collected.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::Token;
use crate::{OrCannot, Result};

/// How long a sender that has connected is given to send.
const SENDING: Duration = Duration::from_secs(1);

/// A Unix socket at which a rank receives file descriptors from the others of its machine.
pub struct Mailbox {
    listener: UnixListener,
    /// What senders need to know.
    pub name: Token,
}

impl Mailbox {
    /// Opens one under a random name.
    pub fn open() -> Result<Self> {
        let name = super::random_token()?;
        let listener = address(name).and_then(|address| UnixListener::bind_addr(&address));
        let listener = listener.cannot("open a socket for sharing memory")?;
        warpwire_task::fork::close_in_children(&listener);
        listener.set_nonblocking(true).cannot("set up the socket for sharing memory")?;
        Ok(Self { listener, name })
    }

    /// Whether the mailbox called `name` is open, and so its rank still there.
    pub fn exists(name: Token) -> bool {
        address(name).and_then(|address| UnixListener::bind_addr(&address)).is_err()
    }

    /// Sends `fd`, with a `label`, to the mailbox called `to`.
    pub fn post(to: Token, label: Token, fd: BorrowedFd<'_>) -> io::Result<()> {
        let socket = UnixStream::connect_addr(&address(to)?)?;
        if !same_user(&socket)? {
            return Err(io::Error::other("it runs as another user"));
        }
        let (fds, mut space) = ([fd], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        net::sendmsg(&socket, &[IoSlice::new(&label)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// All that has been posted since the last call, with its labels.
    pub fn collect(&self) -> io::Result<Vec<(Token, OwnedFd)>> {
        let (mut fd_messages, mut starved) = (Vec::new(), false);
        loop {
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    return if starved {
                        Err(rustix::io::Errno::MFILE.into())
                    } else {
                        Ok(fd_messages)
                    };
                }
                Err(cause) => return Err(cause),
            };
            let (mut label, mut space) =
                (Token::default(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            if !same_user(&socket)? {
                continue;
            }
            socket.set_read_timeout(Some(SENDING))?;
            let read =
                net::recvmsg(&socket, &mut [IoSliceMut::new(&mut label)], &mut control, flags);
            let fd = match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut fds)) => fds.next(),
                _ => None,
            };
            // A truncated control message is the only sign that this process has run out of descriptors.
            let truncated = read.is_ok_and(|read| read.flags.contains(ReturnFlags::CTRUNC));
            starved |= truncated && fd.is_none();
            fd_messages.extend(fd.map(|fd| (label, fd)));
        }
    }
}

fn address(name: Token) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("warpwire-{:032x}", u128::from_le_bytes(name)))
}

/// An abstract socket has no file permissions.
fn same_user(socket: &UnixStream) -> io::Result<bool> {
    Ok(net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid())
}
