//! Transports that users supply. `warpwire::plugin` makes these traits public.

mod library;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub use library::load;

/// A way to connect ranks.
pub trait Transport: Send + Sync + 'static {
    /// All ranks must have the same.
    fn name(&self) -> &str;

    /// A listener for one rank, which is dropped once its peers have all dialled it.
    fn listen(&self) -> io::Result<Box<dyn Listener>>;

    /// Connects to the listener that has this [`address`](Listener::address), or fails within
    /// `timeout`. Another thread is accepting there. It can be this rank's own.
    fn dial(&self, address: &[u8], timeout: Duration) -> io::Result<Box<dyn Channel>>;
}

/// Takes the calls to one rank.
pub trait Listener: Send {
    /// What the peers need in order to dial it. It should be short, since every rank gets every address.
    fn address(&self) -> Vec<u8>;

    /// The next caller, or [`WouldBlock`](io::ErrorKind::WouldBlock). The channel outlives the listener.
    fn accept(&mut self) -> io::Result<Box<dyn Channel>>;
}

/// A reliable, ordered, two-way stream of bytes. No call blocks: one that can do nothing just now
/// fails with [`WouldBlock`](io::ErrorKind::WouldBlock). Any other error loses the peer.
///
/// The memory is the host's. It comes as pointers because a kernel that races may be using it too.
pub trait Channel: Send {
    /// Takes some of the bytes of `parts`, none of which is empty, and says how many: at least one.
    /// They must arrive without a further call, also if the channel is dropped next.
    ///
    /// # Safety
    /// The parts are valid for reads during the call.
    unsafe fn send(&mut self, parts: &[*const [u8]]) -> io::Result<usize>;

    /// Writes some of what has come to the start of `to`, and says how much: zero once the peer has
    /// dropped its end or died, and all that it sent has been read.
    ///
    /// # Safety
    /// `to` is valid for writes during the call.
    unsafe fn receive(&mut self, to: *mut [u8]) -> io::Result<usize>;

    /// A descriptor that raises an edge-triggered `epoll` event whenever a call that would have
    /// blocked may get further, as a socket does. Without one the channel is polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
