//! Kernels from a shared library, with arguments that are checked at run time.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::path::Path;

use parking_lot::Mutex;
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_device::{Span, UnevenView, View};
use warpwire_simt::form::Kind;
use warpwire_simt::launcher::Kernel;
use warpwire_simt::launcher::{Arg, Call, Holds};
use warpwire_simt::library::{Exports, Field, SYMBOL};

use crate::communicator::Communicator;
use crate::loading;
use crate::memory::Buffer;
use crate::window::Window;

/// A kernel of a library. Libraries are never unloaded.
#[derive(Clone, Copy)]
pub struct LoadedKernel {
    /// The kernel's entry points and limits.
    pub kernel: &'static Kernel,
    /// The parameters that a caller passes.
    pub fields: &'static [Field],
}

/// What is passed for a parameter of a [`LoadedKernel`].
pub enum Argument {
    /// For plain data.
    Bytes(Vec<u8>),
    /// For a `Span`.
    Buffer(Buffer<u8>),
    /// For a `View`, an `UnevenView` or a `Span`.
    Window(Window<u8>),
}

/// Loads the library at `path`, and returns its kernels, ready for launches on `comm`. It has the role of
/// `cuModuleLoad`.
///
/// # Errors
/// `Invalid` if the file cannot be loaded, was not built with `warpwire-device`, or has layouts of another version,
/// and `Unavailable` if a kernel cannot run on this GPU.
///
/// # Safety
/// The file is a crate of kernels, built as a `cdylib`. Loading any other runs its code.
/// Each launch of a kernel that is an `unsafe fn` meets that kernel's conditions.
pub unsafe fn load(comm: &Communicator, path: &Path) -> Result<Vec<LoadedKernel>> {
    let refuse = |cause: &dyn std::fmt::Display| {
        error!(Invalid, "cannot load kernels from {}: {cause}", path.display())
    };
    // A bare name would be looked for among the system's libraries.
    let file = path.canonicalize().map_err(|cause| refuse(&cause))?;
    // SAFETY: the caller guarantees that the file is a crate of kernels, so the symbol is an `Exports`. The library
    // is leaked, so that stays valid.
    let exports: &'static Exports = unsafe {
        let library = libloading::Library::new(file)
            .map_err(|error| refuse(&std::error::Error::source(&error).unwrap_or(&error)))?;
        let found = library.get::<*const Exports>(SYMBOL.to_bytes_with_nul()).map(|found| *found);
        let exports = found.map_err(|_| refuse(&"it was not built with warpwire-device"))?;
        std::mem::forget(library);
        &*exports
    };
    let (theirs, ours) = (exports.version, warpwire_abi::VERSION);
    if theirs != ours {
        return Err(refuse(&format_args!("its layouts have version {theirs}, and ours {ours}")));
    }
    let kernels = kernels_of(exports);
    if let Some(gpu) = comm.0.device.gpu() {
        let (routes, theirs) = (comm.0.routes(), kernels.iter().map(|one| one.kernel));
        gpu.load(&Vec::from_iter(theirs.chain(loading::ready_made(gpu, routes))), routes)?;
        kernels.iter().try_for_each(|one| gpu.function(one.kernel, routes).map(drop))?;
    }
    Ok(kernels)
}

fn kernels_of(exports: &'static Exports) -> Vec<LoadedKernel> {
    type Kernels = &'static [(Kernel, Vec<Field>)];
    static LOADED: Mutex<BTreeMap<usize, Kernels>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock();
    let known = loaded.entry(std::ptr::from_ref(exports).addr());
    let kernels = *known.or_insert_with(|| Vec::leak(exports.kernels().collect()));
    kernels.iter().map(|(kernel, fields)| LoadedKernel { kernel, fields }).collect()
}

impl LoadedKernel {
    /// Binds one argument to each parameter, and returns the call to launch.
    ///
    /// # Errors
    /// `Invalid` if the number of arguments is wrong, or if one has the wrong kind, size or alignment.
    pub fn call(&self, arguments: &[Argument]) -> Result<Call> {
        let (name, wanted, given) = (self.kernel.name, self.fields.len(), arguments.len());
        ensure!(wanted == given, "kernel `{name}` takes {wanted} arguments, not {given}");
        let (mut block, mut holds) =
            (vec![MaybeUninit::new(0); self.kernel.bytes], Holds::default());
        for (field, argument) in self.fields.iter().zip(arguments) {
            bind(field, argument, &mut block[field.offset..], &mut holds).map_err(|cause| {
                error!(Invalid, "argument `{}` of kernel `{name}` {cause}", field.name())
            })?;
        }
        // SAFETY: each field has a value of its layout, whose memory is in `holds`.
        Ok(unsafe { Call::from_block(self.kernel, block, holds) })
    }
}

/// Writes `argument` into `room`. A span or view of bytes has the layout of one of any element type, once its length
/// counts those elements.
fn bind(
    field: &Field,
    argument: &Argument,
    room: &mut [MaybeUninit<u8>],
    holds: &mut Holds,
) -> Result<()> {
    let (element, size) = (field.element(), field.size.max(1));
    let whole = |start: *mut u8, bytes: usize| -> Result<()> {
        ensure!(bytes.is_multiple_of(size), "has {bytes} bytes, which are not whole {element}s");
        ensure!(start.addr().is_multiple_of(field.align), "is not aligned for {element}");
        Ok(())
    };
    if let (Argument::Window(window), true) =
        (argument, ["SignalCell", "AtomicCell"].iter().any(|cell| element.ends_with(cell)))
    {
        window.refuse_for_atomics(holds);
    }
    // SAFETY: the values go only into the call that also takes `holds`.
    unsafe {
        match (field.kind, argument) {
            (Kind::Plain, Argument::Bytes(bytes)) => {
                let given = bytes.len();
                ensure!(given == field.size, "has {given} bytes, and {element} has {}", field.size);
                room[..given].write_copy_of_slice(bytes);
            }
            (Kind::Span, Argument::Window(window)) => {
                bind(field, &Argument::Buffer(window.local()), room, holds)?;
            }
            (Kind::Span, Argument::Buffer(buffer)) => {
                whole(buffer.as_ptr(), buffer.len())?;
                let span: Span<u8> = buffer.bind(holds);
                place(room, span.slice(..span.len() / size));
            }
            (Kind::View, Argument::Window(window)) => {
                whole(window.local().as_ptr(), window.len())?;
                let view: View<u8> = window.bind(holds);
                place(room, view.slice(..view.len() / size));
            }
            (Kind::UnevenView, Argument::Window(window)) => {
                whole(window.local().as_ptr(), window.len())?;
                let view: UnevenView<u8> = window.bind(holds);
                place(room, view.slice(..view.len() / size));
            }
            (Kind::Plain, _) => return Err(error!(Invalid, "must be a value of {element}")),
            (Kind::Span, _) => return Err(error!(Invalid, "must be an array")),
            (Kind::View | Kind::UnevenView, _) => return Err(error!(Invalid, "must be a window")),
            (Kind::Opaque, _) => {
                return Err(error!(Invalid, "is a {element}, which only Rust can pass"));
            }
        }
    }
    Ok(())
}

fn place<T: Copy>(room: &mut [MaybeUninit<u8>], value: T) {
    // SAFETY: the slice is as long as a `T`.
    unsafe { room[..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) }
}
