//! A plugin from a shared library. `host/include/warpwire_plugin.h` is the other side.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use libloading::os::unix;

use super::{Plugin, one_sided_library, stream_library};

/// Of both kinds of table.
const VERSION: u32 = 1;
const ADDRESS_BYTES: usize = 256;

pub(super) type Raw = *mut c_void;
type Open = unsafe extern "C" fn(*const c_char, *mut Raw) -> c_int;
pub(super) type Close = unsafe extern "C" fn(Raw);

/// How every table starts.
#[repr(C)]
struct Head<F> {
    version: u32,
    size: u32,
    name: *const c_char,
    open: Option<Open>,
    close: Option<Close>,
    rest: F,
}

/// The rest of a table, once it has been checked.
pub(super) trait Functions: Sized {
    /// As a library may have filled it.
    type Unchecked;

    /// Fails with the name of a function that is missing.
    fn check(unchecked: &Self::Unchecked) -> Result<Self, &'static str>;
}

/// Declares `Table`, which has these [`Functions`].
macro_rules! table {
    ($($name:ident: $type:ty $(, optional $optional:ident: $optional_type:ty)?;)*) => {
        #[repr(C)]
        pub(super) struct Unchecked {
            $($name: Option<$type>, $($optional: Option<$optional_type>,)?)*
        }

        pub(super) struct Table {
            $($name: $type, $($optional: Option<$optional_type>,)?)*
        }

        impl super::library::Functions for Table {
            type Unchecked = Unchecked;

            fn check(all: &Unchecked) -> Result<Self, &'static str> {
                Ok(Self { $($name: all.$name.ok_or(stringify!($name))?, $($optional: all.$optional,)?)* })
            }
        }
    };
}
pub(super) use table;

/// One of the library's objects, and what closes it.
pub(super) struct Object(pub(super) Raw, Close);

// SAFETY: the header lets any thread use an object.
unsafe impl Send for Object {}
// SAFETY: it lets several use a transport at once, and calls on the others take `&mut`.
unsafe impl Sync for Object {}

impl Object {
    pub(super) fn make(close: Close, make: impl FnOnce(*mut Raw) -> c_int) -> io::Result<Self> {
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

pub(super) struct Library<T> {
    pub(super) name: String,
    pub(super) table: T,
    pub(super) transport: Object,
}

/// Opens the plugin in the library at `path`. The error says what is wrong with it.
///
/// # Safety
/// The library's code runs. If it exports one of the header's functions, it keeps to the header.
pub unsafe fn load(path: &str, options: &str) -> io::Result<Plugin> {
    type Entry<F> = unsafe extern "C" fn(u32) -> *const Head<F>;
    // SAFETY: the caller guarantees that the library may be run and keeps to the header. It stays loaded, so its table
    // stays valid.
    unsafe {
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        let library = unix::Library::open(Some(path), flags).map_err(|error| {
            io::Error::other(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })?;
        if let Ok(entry) = library.get::<Entry<_>>(c"warpwire_one_sided_plugin") {
            let opened = open::<one_sided_library::Table>(entry(VERSION), options)?;
            return Ok(Plugin::OneSided(Arc::new(opened)));
        }
        let entry = library.get::<Entry<_>>(c"warpwire_plugin").map_err(|_| {
            io::Error::other("it does not export `warpwire_plugin` or `warpwire_one_sided_plugin`")
        })?;
        Ok(Plugin::Streams(Arc::new(open::<stream_library::Table>(entry(VERSION), options)?)))
    }
}

/// # Safety
/// `found` is null, or a table that keeps to the header.
unsafe fn open<T: Functions>(
    found: *const Head<T::Unchecked>,
    options: &str,
) -> io::Result<Arc<Library<T>>> {
    let refuse = |why: String| Err(io::Error::other(why));
    if found.is_null() {
        return refuse(format!("it has no table for version {VERSION} of the plugin interface"));
    }
    // SAFETY: the caller guarantees the table. Nothing past the version and the size is read until those are known.
    unsafe {
        let version = found.cast::<u32>().read();
        if version != VERSION {
            return refuse(format!(
                "it has version {version} of the plugin interface, and this warpwire takes version \
                 {VERSION}; build it with this warpwire's warpwire_plugin.h"
            ));
        }
        let (size, needed) =
            (found.cast::<u32>().add(1).read() as usize, size_of::<Head<T::Unchecked>>());
        if size != needed {
            return refuse(format!(
                "its table has {size} bytes, and version {VERSION} has {needed}"
            ));
        }
        let Head { name, open, close, ref rest, .. } = *found;
        let check = || {
            let name = Some(name).filter(|name| !name.is_null()).ok_or("name")?;
            Ok::<_, &str>((name, open.ok_or("open")?, close.ok_or("close")?, T::check(rest)?))
        };
        let (name, open, close, table) = match check() {
            Ok(checked) => checked,
            Err(field) => return refuse(format!("its table has no `{field}`")),
        };
        let (name, text) =
            (CStr::from_ptr(name).to_string_lossy().into_owned(), CString::new(options)?);
        match Object::make(close, |out| open(text.as_ptr(), out)) {
            Ok(transport) => Ok(Arc::new(Library { name, table, transport })),
            Err(cause) => refuse(format!("it did not open with the options {options:?}: {cause}")),
        }
    }
}

/// Makes an object that has an address, which `make` writes with its length.
pub(super) fn make_addressed(
    close: Close,
    make: impl FnOnce(*mut Raw, *mut u8, *mut usize) -> c_int,
) -> io::Result<(Object, Vec<u8>)> {
    let (mut address, mut bytes) = ([0; ADDRESS_BYTES], 0);
    let object = Object::make(close, |out| make(out, address.as_mut_ptr(), &raw mut bytes))?;
    let address =
        address.get(..bytes).ok_or_else(|| io::Error::other("its address is too long"))?;
    Ok((object, address.to_vec()))
}

pub(super) fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(result.unsigned_abs() as i32))
}
