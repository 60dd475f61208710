//! Memory as a DLPack capsule, in the structs of `dlpack.h` 1.1.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use warpwire::Buffer;

/// The shape; the type's code and bits; the kind of device and its number.
pub(crate) type Description = (Vec<i64>, (u8, u8), (i32, i32));

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut Exporter,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut Exporter,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

/// What a tensor points to.
struct Exporter {
    _memory: Buffer<u8>,
    _extents: [Vec<i64>; 2],
}

trait Managed: Sized {
    const NAME: &CStr;

    fn context(&self) -> *mut Exporter;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";

    fn context(&self) -> *mut Exporter {
        self.context
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn context(&self) -> *mut Exporter {
        self.context
    }
}

/// A capsule of `memory` as a contiguous array, which keeps it alive.
pub(crate) fn export(
    py: Python<'_>,
    memory: Buffer<u8>,
    (shape, (code, bits), device): Description,
    versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let strides: Vec<i64> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
    let tensor = Tensor {
        data: memory.as_ptr(),
        device: device.into(),
        ndim: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let context = Box::into_raw(Box::new(Exporter { _memory: memory, _extents: [shape, strides] }));
    if versioned {
        capsule(py, Versioned { version: [1, 1], context, deleter: delete, flags: 0, tensor })
    } else {
        capsule(py, Legacy { tensor, context, deleter: delete })
    }
}

fn capsule<M: Managed>(py: Python<'_>, managed: M) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(managed)).cast::<c_void>();
    // SAFETY: the thread is attached, and the capsule takes the box.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed, M::NAME.as_ptr(), Some(unless_taken::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, which holds a box of `M` while it has that name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}

unsafe extern "C" fn delete<M: Managed>(managed: *mut M) {
    // SAFETY: these are the boxes of `export`, and DLPack calls this once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context()) });
}
