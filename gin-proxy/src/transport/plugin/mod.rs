//! Transports that users supply. `warpwire::plugin` makes these traits public.

mod endpoint;
mod library;
mod one_sided_library;
mod stream_library;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub use endpoint::{
    Completion, Endpoint, Memory, OneSidedTransport, Properties, Registration, Transfer,
};
pub use library::load;

/// A plugin of either kind.
#[derive(Clone)]
pub enum Plugin {
    /// It carries streams of bytes.
    Streams(Arc<dyn Transport>),
    /// It writes and reads registered memory.
    OneSided(Arc<dyn OneSidedTransport>),
}

/// A builder only passes it on, so a panic can leave nothing of ours half done.
impl std::panic::RefUnwindSafe for Plugin {}
impl std::panic::UnwindSafe for Plugin {}

impl std::fmt::Debug for Plugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Streams(transport) => transport.name().fmt(f),
            Self::OneSided(transport) => write!(f, "{:?} (one-sided)", transport.name()),
        }
    }
}

/// A network transport that a user supplies, which connects ranks by byte streams. It plays the part of NCCL's
/// net plugin, with another interface.
pub trait Transport: Send + Sync + 'static {
    /// Returns the transport's name, which must be the same on all ranks.
    fn name(&self) -> &str;

    /// Opens a listener for one rank, like a net plugin's `listen`. It is dropped once its peers have all
    /// dialled it.
    ///
    /// # Errors
    /// Returns any error that prevents listening. Connecting the communicator then fails.
    fn listen(&self) -> io::Result<Box<dyn Listener>>;

    /// Connects to the listener that has this [`address`](Listener::address), like a net plugin's `connect`.
    /// Another thread is accepting there meanwhile. The listener can be this rank's own.
    ///
    /// # Errors
    /// Must return an error within `timeout` if it cannot connect.
    fn dial(&self, address: &[u8], timeout: Duration) -> io::Result<Box<dyn Channel>>;
}

/// The endpoint at which one rank accepts its peers' connections, like the `listenComm` of an NCCL net plugin.
pub trait Listener: Send {
    /// Returns the bytes that peers pass to [`Transport::dial`], like a net plugin's handle. They should be
    /// few, since every rank gets every address.
    fn address(&self) -> Vec<u8>;

    /// Returns the next incoming connection without blocking, like a net plugin's `accept`. The channel must
    /// outlive the listener.
    ///
    /// # Errors
    /// Returns [`WouldBlock`](io::ErrorKind::WouldBlock) if no connection is waiting.
    fn accept(&mut self) -> io::Result<Box<dyn Channel>>;
}

/// A reliable, ordered, two-way stream of bytes between two ranks. It takes the place of both the `sendComm`
/// and the `recvComm` of an NCCL net plugin. No call may block.
///
/// The buffers are in host memory. They come as raw pointers because a kernel with a race may be using them
/// too.
pub trait Channel: Send {
    /// Sends a prefix of the bytes of `parts`, none of which is empty, and returns its length, which is at
    /// least one. Like `sendmsg` on a non-blocking socket.
    ///
    /// Those bytes must arrive without a further call, even if the channel is dropped next.
    ///
    /// # Errors
    /// Returns [`WouldBlock`](io::ErrorKind::WouldBlock) if it can take nothing just now. After any other error
    /// the peer counts as lost.
    ///
    /// # Safety
    /// The parts are valid for reads during the call.
    unsafe fn send(&mut self, parts: &[*const [u8]]) -> io::Result<usize>;

    /// Writes some of the bytes that have arrived to the start of `to`, and returns how many. Like `recv` on a
    /// non-blocking socket, it returns zero once the peer has dropped its end or died, and all that it sent has
    /// been read.
    ///
    /// # Errors
    /// Returns [`WouldBlock`](io::ErrorKind::WouldBlock) if nothing has arrived. After any other error the peer
    /// counts as lost.
    ///
    /// # Safety
    /// `to` is valid for writes during the call.
    unsafe fn receive(&mut self, to: *mut [u8]) -> io::Result<usize>;

    /// Returns a file descriptor that raises an edge-triggered `epoll` event whenever a call that would have
    /// blocked may get further, as a socket does. With `None`, the default, the channel is polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
