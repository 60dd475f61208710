//! A plugin from a shared library. `host/include/warpwire_plugin.h` is the other side.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use super::{Channel, Listener, Transport};

const VERSION: u32 = 1;
const ADDRESS_BYTES: usize = 256;

type Raw = *mut c_void;
type Close = unsafe extern "C" fn(Raw);

/// Declares `warpwire_plugin_v1` as a library may have filled it, and as it is once checked.
macro_rules! table {
    ($($name:ident: $type:ty $(, optional $optional:ident: $optional_type:ty)?;)*) => {
        #[repr(C)]
        struct Unchecked {
            version: u32,
            size: u32,
            name: *const c_char,
            $($name: Option<$type>, $($optional: Option<$optional_type>,)?)*
        }

        struct Table {
            $($name: $type, $($optional: Option<$optional_type>,)?)*
        }

        impl Unchecked {
            fn check(&self) -> Result<Table, &'static str> {
                Ok(Table { $($name: self.$name.ok_or(stringify!($name))?, $($optional: self.$optional,)?)* })
            }
        }
    };
}

table! {
    open: unsafe extern "C" fn(*const c_char, *mut Raw) -> c_int;
    close: Close;
    listen: unsafe extern "C" fn(Raw, *mut Raw, *mut u8, *mut usize) -> c_int;
    accept: unsafe extern "C" fn(Raw, *mut Raw) -> c_int;
    close_listener: Close;
    dial: unsafe extern "C" fn(Raw, *const u8, usize, u64, *mut Raw) -> c_int;
    send: unsafe extern "C" fn(Raw, *const libc::iovec, usize) -> isize;
    receive: unsafe extern "C" fn(Raw, *mut c_void, usize) -> isize,
        optional descriptor: unsafe extern "C" fn(Raw) -> c_int;
    close_channel: Close;
}

/// One of the library's objects, and what closes it.
struct Object(Raw, Close);

// SAFETY: the header lets any thread use an object.
unsafe impl Send for Object {}
// SAFETY: it lets several use a transport at once, and calls on the others take `&mut`.
unsafe impl Sync for Object {}

impl Object {
    fn make(close: Close, make: impl FnOnce(*mut Raw) -> c_int) -> io::Result<Self> {
        let mut raw = null_mut();
        count(make(&raw mut raw) as isize).map(|_| Self(raw, close))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the object is open, and this is its function.
        unsafe { self.1(self.0) }
    }
}

struct Library {
    name: String,
    table: Table,
    transport: Object,
}

/// The objects come first, so that they are closed before their transport.
struct Listening(Object, Vec<u8>, Arc<Library>);
struct Connected(Object, Option<c_int>, Arc<Library>);

/// Opens the plugin in the library at `path`. The error says what is wrong with it.
///
/// # Safety
/// The library's code runs. If it exports `warpwire_plugin`, it keeps to the header.
pub unsafe fn load(path: &str, options: &str) -> io::Result<Arc<dyn Transport>> {
    let refuse = |why: String| Err(io::Error::other(why));
    // SAFETY: the caller guarantees that the library may be run and keeps to the header. It stays loaded, so
    // its table stays valid. Nothing past the version and the size is read until those are known.
    unsafe {
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        let library = libloading::os::unix::Library::open(Some(path), flags).map_err(|error| {
            io::Error::other(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })?;
        let Ok(entry) =
            library.get::<unsafe extern "C" fn(u32) -> *const Unchecked>(c"warpwire_plugin")
        else {
            return refuse("it does not export `warpwire_plugin`".into());
        };
        let found = entry(VERSION);
        if found.is_null() {
            return refuse(format!(
                "it has no table for version {VERSION} of the plugin interface"
            ));
        }
        let version = found.cast::<u32>().read();
        if version != VERSION {
            return refuse(format!(
                "it has version {version} of the plugin interface, and this warpwire takes version \
                 {VERSION}; build it with this warpwire's warpwire_plugin.h"
            ));
        }
        let (size, needed) = (found.cast::<u32>().add(1).read() as usize, size_of::<Unchecked>());
        if size != needed {
            return refuse(format!(
                "its table has {size} bytes, and version {VERSION} has {needed}"
            ));
        }
        let name = Some((*found).name).filter(|name| !name.is_null()).ok_or("name");
        let (name, table) = match name.and_then(|name| Ok((name, (*found).check()?))) {
            Ok((name, table)) => (CStr::from_ptr(name).to_string_lossy().into_owned(), table),
            Err(field) => return refuse(format!("its table has no `{field}`")),
        };
        let text = CString::new(options)?;
        match Object::make(table.close, |out| (table.open)(text.as_ptr(), out)) {
            Ok(transport) => Ok(Arc::new(Arc::new(Library { name, table, transport }))),
            Err(cause) => refuse(format!("it did not open with the options {options:?}: {cause}")),
        }
    }
}

impl Transport for Arc<Library> {
    fn name(&self) -> &str {
        &self.name
    }

    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        let (mut address, mut bytes) = ([0; ADDRESS_BYTES], 0);
        // SAFETY: the transport is open, and the address has the room that the header promises.
        let listener = Object::make(self.table.close_listener, |out| unsafe {
            (self.table.listen)(self.transport.0, out, address.as_mut_ptr(), &raw mut bytes)
        })?;
        let address =
            address.get(..bytes).ok_or_else(|| io::Error::other("its address is too long"))?;
        Ok(Box::new(Listening(listener, address.to_vec(), self.clone())))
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

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(result.unsigned_abs() as i32))
}
