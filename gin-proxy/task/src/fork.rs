//! Keeps a forked child apart from its parent.
//!
//! A child has copies of its parent's handles and none of its threads. It also has the parent's
//! sockets, which would stay open, and so hide the parent's death, for as long as the child lives.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);

/// For each descriptor, the inode of a socket that children must not keep, or zero. Part `i` has the
/// `2^i` descriptors from `2^i - 1` on. It takes no lock, since a child could inherit that held.
static SOCKETS: [AtomicPtr<AtomicU64>; 31] = [const { AtomicPtr::new(null_mut()) }; 31];

/// The process in which something was made. Asking costs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        static HOOKED: AtomicBool = AtomicBool::new(false);
        if !HOOKED.load(Ordering::Acquire) {
            // SAFETY: the handler makes only calls that a child may make, and can run twice.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            HOOKED.store(true, Ordering::Release);
        }
        Self(DEPTH.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked descendant of this process.
    #[inline]
    pub fn is_ancestor(self) -> bool {
        self.0 != DEPTH.load(Ordering::Relaxed)
    }
}

/// A static of which a forked child gets a new one, for state that involves threads or locks.
pub struct PerProcess<T>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    /// One whose value has not been made yet.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            // This acquires the exchange below.
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: a value that has been published is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|one| !one.0.is_ancestor()) {
                return value;
            }
            let new = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(known, new, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

impl<T: Default + Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// Makes every forked child give up its copy of `socket`. Anything but a socket is left alone.
pub fn close_in_children(socket: &impl AsFd) {
    let fd = socket.as_fd().as_raw_fd();
    let Some(inode) = inode_of_socket(fd) else { return };
    Process::current();
    let place = fd as usize + 1;
    let (part, len) = (&SOCKETS[place.ilog2() as usize], 1 << place.ilog2());
    if part.load(Ordering::Acquire).is_null() {
        let new: Box<[_]> = (0..len).map(|_| AtomicU64::new(0)).collect();
        let start = new.as_ptr().cast_mut();
        if part.compare_exchange(null_mut(), start, Ordering::Release, Ordering::Relaxed).is_ok() {
            std::mem::forget(new);
        }
    }
    // SAFETY: the part has `len` entries and is never freed. The load acquires the exchange above.
    unsafe { &*part.load(Ordering::Acquire).add(place - len) }.store(inode, Ordering::Relaxed);
}

fn inode_of_socket(fd: RawFd) -> Option<u64> {
    // SAFETY: zeroes are a valid `stat`, and a descriptor that is not open only gives an error.
    unsafe {
        let mut facts: libc::stat = std::mem::zeroed();
        let found = libc::fstat(fd, &raw mut facts) == 0;
        (found && facts.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(facts.st_ino)
    }
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
    for (index, part) in SOCKETS.iter().enumerate() {
        let (start, len) = (part.load(Ordering::Acquire), 1 << index);
        for at in 0..if start.is_null() { 0 } else { len } {
            // SAFETY: the part has `len` entries and is never freed.
            let inode = unsafe { &*start.add(at) }.swap(0, Ordering::Relaxed);
            let fd = (len + at - 1) as RawFd;
            // An entry outlasts its socket, and the descriptor may be something else by now.
            if inode != 0 && inode_of_socket(fd) == Some(inode) {
                disconnect(fd);
            }
        }
    }
}

/// Puts a socket that leads nowhere in the place of `fd`, whose owner may yet close it.
fn disconnect(fd: RawFd) {
    // SAFETY: the child has one thread, so nothing takes the number while it is free.
    unsafe {
        libc::close(fd);
        let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        if blank != fd {
            libc::dup3(blank, fd, libc::O_CLOEXEC);
            libc::close(blank);
        }
    }
}
