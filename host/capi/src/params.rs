//! Listing, reading and dumping the settings.

use std::ffi::c_char;

use warpwire::{Result, Settings};
use warpwire_capi_common::pointers::{give, text};

use crate::comm::{COMMS, warpwire_comm_t};
use crate::status::{enter, lend_text, warpwire_status_t};

fn settings(comm: *mut warpwire_comm_t) -> Result<Settings> {
    if comm.is_null() {
        Ok(Settings::from_env())
    } else {
        Ok(COMMS.get(comm)?.comm.settings().clone())
    }
}

/// Gives the name of the setting with this `index`, or null past the last, like ncclParamGetAllParameterKeys. It
/// lasts until this thread's next call that gives a text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_param_name(
    index: usize,
    name: *mut *const c_char,
) -> warpwire_status_t {
    enter(|| {
        let setting = Settings::default().iter().nth(index);
        give("name", name, setting.map_or(std::ptr::null(), |setting| lend_text(setting.name)))
    })
}

/// Gives the value that `comm` connected with, or if that is null the environment's, like ncclParamGetParameter.
/// It is null if the setting has no value, and lasts until this thread's next call that gives a text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_param_get(
    comm: *mut warpwire_comm_t,
    name: *const c_char,
    value: *mut *const c_char,
) -> warpwire_status_t {
    enter(|| {
        let setting = settings(comm)?.get(text("name", name)?)?;
        give("value", value, setting.value.map_or(std::ptr::null(), |value| lend_text(&value)))
    })
}

/// Gives a line for each setting, with its value and where that came from, like ncclParamDumpAll. `comm` can be
/// null. The text lasts until this thread's next call that gives one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_param_dump(
    comm: *mut warpwire_comm_t,
    lines: *mut *const c_char,
) -> warpwire_status_t {
    enter(|| give("lines", lines, lend_text(&settings(comm)?.to_string())))
}
