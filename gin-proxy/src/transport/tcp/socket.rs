//! What a connection's bytes travel over: TCP, or a plugin's channel.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use warpwire_task::fork::close_in_children;

use crate::transport::plugin::Channel;

/// A connected stream of bytes.
pub struct Socket(Kind);

enum Kind {
    Tcp(TcpStream),
    Plugin {
        channel: Box<dyn Channel>,
        /// Why a send failed. As with a socket, it is told once all that has come has been read.
        failure: Option<String>,
    },
}

impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self(Kind::Tcp(stream))
    }
}

impl From<Box<dyn Channel>> for Socket {
    fn from(channel: Box<dyn Channel>) -> Self {
        Self(Kind::Plugin { channel, failure: None })
    }
}

impl Socket {
    /// Makes it non-blocking, and gives what to watch. Without that it has to be polled.
    pub(super) fn prepare(&self) -> io::Result<Option<BorrowedFd<'_>>> {
        match &self.0 {
            Kind::Tcp(stream) => {
                close_in_children(stream);
                stream.set_nonblocking(true)?;
                stream.set_nodelay(true).map(|()| Some(stream.as_fd()))
            }
            Kind::Plugin { channel, .. } => Ok(channel.descriptor().inspect(close_in_children)),
        }
    }

    /// Whether an event's flags say in which direction it has got further.
    pub(super) fn tells_direction(&self) -> bool {
        matches!(self.0, Kind::Tcp(_))
    }

    /// Follows a goodbye or a failed send.
    pub(super) fn finish(&self) -> io::Result<()> {
        match &self.0 {
            Kind::Tcp(stream) => stream.shutdown(Shutdown::Write),
            Kind::Plugin { .. } => Ok(()),
        }
    }

    /// # Safety
    /// The parts are valid for reads.
    pub(super) unsafe fn send(&mut self, parts: &[libc::iovec]) -> io::Result<usize> {
        match &mut self.0 {
            // SAFETY: the caller guarantees that the parts are valid for reads, and a zeroed message is an
            // empty one.
            Kind::Tcp(stream) => unsafe {
                let mut message: libc::msghdr = std::mem::zeroed();
                (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut(), parts.len());
                count(libc::sendmsg(stream.as_raw_fd(), &raw const message, libc::MSG_NOSIGNAL))
            },
            Kind::Plugin { failure: Some(_), .. } => Err(io::ErrorKind::BrokenPipe.into()),
            Kind::Plugin { channel, failure } => {
                let part =
                    |part: &libc::iovec| slice_from_raw_parts(part.iov_base.cast(), part.iov_len);
                let parts: Vec<_> = parts.iter().map(part).collect();
                // SAFETY: the caller guarantees that the parts are valid for reads.
                let sent = unsafe { channel.send(&parts) };
                let sent = sent
                    .and_then(|sent| within(sent, 1, parts.iter().map(|part| part.len()).sum()));
                *failure = sent
                    .as_ref()
                    .err()
                    .filter(|cause| !is_passing(cause))
                    .map(io::Error::to_string);
                sent
            }
        }
    }

    /// Receives into `to`, and what follows its `bytes` into `next`. A plugin's channel takes no `next`.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    pub(super) unsafe fn receive_both(
        &mut self,
        (to, bytes): (*mut u8, usize),
        next: &mut [u8],
    ) -> io::Result<usize> {
        // SAFETY: the caller guarantees that `to` is valid for writes of `bytes` bytes, and `next` is a slice.
        unsafe {
            match &self.0 {
                Kind::Tcp(stream) if !next.is_empty() => {
                    let parts = [(to, bytes), (next.as_mut_ptr(), next.len())]
                        .map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len });
                    count(libc::readv(stream.as_raw_fd(), parts.as_ptr(), 2))
                }
                _ => self.receive(to, bytes),
            }
        }
    }

    /// # Safety
    /// `to` is valid for writes of `bytes`.
    pub(super) unsafe fn receive(&mut self, to: *mut u8, bytes: usize) -> io::Result<usize> {
        // SAFETY: the caller guarantees that `to` is valid for writes of `bytes` bytes.
        unsafe {
            match &mut self.0 {
                Kind::Tcp(stream) => count(libc::recv(stream.as_raw_fd(), to.cast(), bytes, 0)),
                Kind::Plugin { channel, failure } => {
                    match (channel.receive(slice_from_raw_parts_mut(to, bytes)), failure) {
                        (Err(cause), Some(why)) if is_passing(&cause) => {
                            Err(io::Error::other(why.clone()))
                        }
                        (received, _) => within(received?, 0, bytes),
                    }
                }
            }
        }
    }
}

/// Whether the call can be made again.
pub(super) fn is_passing(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Addresses follow from these counts, so a wrong one must go no further.
fn within(count: usize, least: usize, most: usize) -> io::Result<usize> {
    match (least..=most).contains(&count) {
        true => Ok(count),
        false => {
            Err(io::Error::other(format!("the plugin says that it moved {count} of {most} bytes")))
        }
    }
}
