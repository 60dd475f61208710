//! A shared library's `warpwire_plugin_v1`.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::library::{self, Close, Object, Raw, count, make_addressed, table};
use super::{Channel, Listener, Transport};

table! {
    listen: unsafe extern "C" fn(Raw, *mut Raw, *mut u8, *mut usize) -> c_int;
    accept: unsafe extern "C" fn(Raw, *mut Raw) -> c_int;
    close_listener: Close;
    dial: unsafe extern "C" fn(Raw, *const u8, usize, u64, *mut Raw) -> c_int;
    send: unsafe extern "C" fn(Raw, *const libc::iovec, usize) -> isize;
    receive: unsafe extern "C" fn(Raw, *mut c_void, usize) -> isize,
        optional descriptor: unsafe extern "C" fn(Raw) -> c_int;
    close_channel: Close;
}

type Library = library::Library<Table>;

/// The objects come first, so that they are closed before their transport.
struct Listening(Object, Vec<u8>, Arc<Library>);
struct Connected(Object, Option<c_int>, Arc<Library>);

impl Transport for Arc<Library> {
    fn name(&self) -> &str {
        &self.name
    }

    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        // SAFETY: the transport is open, and the address has the room that the header promises.
        let (listener, address) =
            make_addressed(self.table.close_listener, |out, address, bytes| unsafe {
                (self.table.listen)(self.transport.0, out, address, bytes)
            })?;
        Ok(Box::new(Listening(listener, address, self.clone())))
    }

    fn dial(&self, address: &[u8], timeout: Duration) -> io::Result<Box<dyn Channel>> {
        let timeout_ms = timeout.as_millis().max(1) as u64;
        // SAFETY: the transport is open.
        connect(self, |out| unsafe {
            (self.table.dial)(self.transport.0, address.as_ptr(), address.len(), timeout_ms, out)
        })
    }
}

impl Listener for Listening {
    fn address(&self) -> Vec<u8> {
        self.1.clone()
    }

    fn accept(&mut self) -> io::Result<Box<dyn Channel>> {
        // SAFETY: the listener is open.
        connect(&self.2, |out| unsafe { (self.2.table.accept)(self.0.0, out) })
    }
}

fn connect(
    library: &Arc<Library>,
    make: impl FnOnce(*mut Raw) -> c_int,
) -> io::Result<Box<dyn Channel>> {
    let channel = Object::make(library.table.close_channel, make)?;
    // SAFETY: the channel is open.
    let descriptor = library.table.descriptor.map(|descriptor| unsafe { descriptor(channel.0) });
    Ok(Box::new(Connected(channel, descriptor.filter(|fd| *fd >= 0), library.clone())))
}

impl Channel for Connected {
    unsafe fn send(&mut self, parts: &[*const [u8]]) -> io::Result<usize> {
        let part = |part: &*const [u8]| libc::iovec {
            iov_base: part.cast_mut().cast(),
            iov_len: part.len(),
        };
        let parts: Vec<_> = parts.iter().map(part).collect();
        // SAFETY: the channel is open, and the caller guarantees that the parts are valid for reads.
        count(unsafe { (self.2.table.send)(self.0.0, parts.as_ptr(), parts.len()) })
    }

    unsafe fn receive(&mut self, to: *mut [u8]) -> io::Result<usize> {
        // SAFETY: the channel is open, and the caller guarantees that `to` is valid for writes.
        count(unsafe { (self.2.table.receive)(self.0.0, to.cast(), to.len()) })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is the channel's, and open for as long as that.
        self.1.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}
