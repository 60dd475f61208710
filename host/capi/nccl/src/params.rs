//! Reading parameters: those of NCCL's variables that have an effect, and all of warpwire's settings.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Write as _;
use std::io::Write as _;
use std::sync::LazyLock;

use warpwire::{Result, Settings};
use warpwire_bootstrap::{ensure, error};
use warpwire_capi_common::boundary::c_string;
use warpwire_capi_common::pointers::{Out, text};

use crate::entry::enter;
use crate::environment::{self, VARIABLES};
use crate::types::Handle;

/// A parameter's handle is its key's address.
static KEYS: LazyLock<Vec<CString>> = LazyLock::new(|| {
    let settings = Vec::from_iter(Settings::default().iter().map(|setting| setting.name));
    VARIABLES.iter().map(|(name, _)| *name).chain(settings).map(c_string).collect()
});

thread_local! {
    /// What `ncclParamGetStr` and `ncclParamGetParameter` last returned.
    static SHOWN: [RefCell<CString>; 2] = Default::default();
}

fn key_of(handle: Handle) -> Result<&'static str> {
    let key = KEYS.iter().find(|key| key.as_ptr().addr() == handle.addr());
    key.and_then(|key| key.to_str().ok())
        .ok_or_else(|| error!(Invalid, "{handle:?} is no parameter's handle"))
}

/// A setting of warpwire's shows what NCCL's variables have made of it.
fn value_of(key: &str) -> Result<String> {
    match VARIABLES.iter().find(|(name, _)| *name == key) {
        Some((name, default)) => {
            Ok(environment::text(name).unwrap_or_else(|| (*default).to_owned()))
        }
        None if key.starts_with("NCCL_") => {
            Err(error!(Invalid, "{} has no effect on warpwire", key.escape_debug()))
        }
        None => {
            Ok(environment::builder(1, None, None)?.settings().get(key)?.value.unwrap_or_default())
        }
    }
}

fn show(slot: usize, value: &str) -> *const c_char {
    SHOWN.with(|shown| {
        shown[slot].replace(c_string(value));
        shown[slot].borrow().as_ptr()
    })
}

macro_rules! integers {
    ($($name:ident: $integer:ty),*) => {$(
        calls!(
            fn $name(handle: Handle, value: *mut $integer) -> Result<()> {
                let (out, key) = (Out::new("out", value)?, key_of(handle)?);
                let value = environment::integer(key, &value_of(key)?)?;
                let fitting = <$integer>::try_from(i128::from(value));
                fitting.map(|value| out.set(value)).map_err(|_| error!(Invalid, "{key} is {value}, which does not fit"))
            }
        );
    )*};
}

integers!(ncclParamGetI8: i8, ncclParamGetI16: i16, ncclParamGetI32: i32, ncclParamGetI64: i64);
integers!(ncclParamGetU8: u8, ncclParamGetU16: u16, ncclParamGetU32: u32, ncclParamGetU64: u64);

calls!(
    fn ncclParamBind(handle: *mut Handle, key: *const c_char) -> Result<()> {
        let (out, key) = (Out::new("out", handle)?, text("key", key)?);
        value_of(key)?;
        let known =
            KEYS.iter().find(|known| known.as_bytes() == key.as_bytes()).expect("it has a value");
        out.set(known.as_ptr().cast_mut().cast());
        Ok(())
    }

    fn ncclParamGetStr(handle: Handle, value: *mut *const c_char) -> Result<()> {
        Out::new("out", value)?.set(show(0, &value_of(key_of(handle)?)?));
        Ok(())
    }

    fn ncclParamGet(handle: Handle, to: *mut c_void, room: c_int, len: *mut c_int) -> Result<()> {
        let (len, _, key) = (Out::new("len", len)?, Out::new("out", to)?, key_of(handle)?);
        let value = value_of(key)?;
        let number = environment::integer(key, &value).map(|number| number.to_ne_bytes().to_vec());
        let bytes = number.unwrap_or_else(|_| c_string(&value).into_bytes_with_nul());
        len.set(bytes.len() as c_int);
        ensure!(
            bytes.len() as c_int <= room,
            "{key} takes {} bytes, and `maxLen` is {room}",
            bytes.len()
        );
        to.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(())
    }

    fn ncclParamGetParameter(
        key: *const c_char,
        value: *mut *const c_char,
        len: *mut c_int,
    ) -> Result<()> {
        let (out, len, value) =
            (Out::new("value", value)?, Out::new("valueLen", len)?, value_of(text("key", key)?)?);
        out.set(show(1, &value));
        len.set(value.len() as c_int);
        Ok(())
    }

    fn ncclParamGetAllParameterKeys(
        table: *mut *const *const c_char,
        len: *mut c_int,
    ) -> Result<()> {
        static TABLE: LazyLock<Vec<usize>> =
            LazyLock::new(|| KEYS.iter().map(|key| key.as_ptr() as usize).collect());
        let (out, len) = (Out::new("table", table)?, Out::new("tableLen", len)?);
        out.set(TABLE.as_ptr().cast());
        len.set(TABLE.len() as c_int);
        Ok(())
    }
);

symbols!(
    fn ncclParamDumpAll() {
        enter("ncclParamDumpAll", || -> Result<()> {
            let mut all = String::new();
            for (name, _) in VARIABLES {
                let _ = writeln!(all, "{name}={}", value_of(name)?.escape_debug());
            }
            all += &environment::builder(1, None, None)?.settings().to_string();
            let _ = std::io::stderr().write_all(all.as_bytes());
            Ok(())
        });
    }
);
