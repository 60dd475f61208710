//! Kernels and their arguments, as the host sees them.

use std::any::Any;
use std::mem::MaybeUninit;
use std::sync::Arc;

#[doc(hidden)]
pub use linkme;

use crate::code::Code;
use crate::emulator::{self, Failure, Grid};
use crate::form::Form;
use crate::library::Exports;
use crate::{Limits, Routes};

/// One `#[kernel]` function, in both its forms.
#[derive(Debug)]
pub struct Kernel {
    /// The function's name.
    pub name: &'static str,
    /// Its name with its crate and modules, if it is linked.
    pub path: &'static str,
    /// Its entry points in `code`, in the order of the [`Routes`].
    pub symbols: [&'static str; 3],
    /// Its crate's code for GPUs, or why it is in none.
    pub code: Result<&'static Code, &'static str>,
    /// What it asks of a launch.
    pub limits: Limits,
    /// The size of its parameter block.
    pub bytes: usize,
    /// The name, offset and form of each of its own parameters, if it is linked.
    pub parameters: &'static [(&'static str, usize, Form)],
    /// Its code for the emulator.
    pub emulate: Emulate,
}

/// Where a kernel's code for the emulator is.
#[derive(Debug)]
pub enum Emulate {
    /// In this program. It runs one lane, given the parameter block and the routes.
    Linked(unsafe fn(*const u8, Routes)),
    /// In a library, at this index.
    Loaded(&'static Exports, usize),
}

impl Kernel {
    /// Runs it on the emulator.
    ///
    /// # Safety
    /// `params` is its parameter block, and all that this points to is valid until it returns.
    pub unsafe fn run(
        &self,
        grid: Grid,
        params: *const u8,
        routes: Routes,
        report: &(dyn Fn(Failure) + Sync),
    ) {
        let address = params.expose_provenance();
        // SAFETY: the caller guarantees that `params` is this kernel's parameter block, and that all it points
        // to stays valid. The lanes only read the block.
        unsafe {
            match self.emulate {
                Emulate::Linked(lane) => {
                    let lane = || lane(std::ptr::with_exposed_provenance(address), routes);
                    emulator::run(self.name, grid, &lane, report);
                }
                Emulate::Loaded(from, index) => from.emulate(index, grid, (params, routes), report),
            }
        }
    }
}

/// Every kernel in this program.
#[linkme::distributed_slice]
pub static LINKED: [Kernel];

/// A host value that can be passed for a kernel parameter of type `P`.
///
/// Plain data is passed as itself, a `&Window<T>` for a `View<T>`, and a `&Buffer<T>` for a
/// `Span<T>`. `#[derive(Param)]` extends that to structs; other implementations are not supported.
///
/// # Safety
/// `P` is `#[repr(C)]`, and each address in it comes from another `bind` with the same `holds`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a kernel parameter of type `{P}`",
    note = "pass `&Window<T>` for `View<T>`, `&Buffer<T>` for `Span<T>`, and plain data as itself",
    note = "give a struct `#[derive(Param)]`, and pass its twin, whose name ends in `Arg`"
)]
pub unsafe trait Arg<P> {
    /// Converts the value to the kernel's parameter, and adds the memory that it points to to `holds`.
    ///
    /// # Safety
    /// The result is used only as a parameter of the call that `holds` belongs to.
    #[doc(hidden)]
    unsafe fn bind(self, holds: &mut Holds) -> P;
}

// SAFETY: plain data holds no address that safe code could follow.
unsafe impl<T: bytemuck::Pod> Arg<T> for T {
    unsafe fn bind(self, _: &mut Holds) -> T {
        self
    }
}

/// What binding a call's arguments has found.
#[derive(Clone)]
pub struct Holds {
    /// The memory that the call keeps alive.
    pub memory: Vec<Arc<dyn Any + Send + Sync>>,
    /// Why an argument cannot be passed, if one cannot. The launch is then refused.
    pub refusal: Option<String>,
}

impl Default for Holds {
    /// With room for those of an MoE call, whose launch would otherwise grow it three times.
    fn default() -> Self {
        Self { memory: Vec::with_capacity(24), refusal: None }
    }
}

/// A kernel with its arguments, ready to be launched any number of times. The launcher of a `#[kernel]`
/// function returns one. It stands for the function and the arguments of CUDA's `cudaLaunchKernel`, and keeps
/// the arguments' memory alive.
#[derive(Clone)]
#[must_use = "a call does nothing until it is launched"]
pub struct Call {
    kernel: &'static Kernel,
    params: Vec<MaybeUninit<u8>>,
    holds: Holds,
}

#[doc(hidden)]
impl Call {
    /// # Safety
    /// `params` is `kernel`'s parameter block, and `holds` keeps its addresses valid.
    pub unsafe fn new<P: Copy>(kernel: &'static Kernel, params: P, holds: Holds) -> Self {
        const { assert!(size_of::<P>() <= 4096, "kernel parameters are limited to 4 KiB") };
        // SAFETY: any bytes, padding too, are valid as `MaybeUninit`.
        let bytes =
            unsafe { std::slice::from_raw_parts((&raw const params).cast(), size_of::<P>()) };
        Self { kernel, params: bytes.to_vec(), holds }
    }

    /// # Safety
    /// As for `new`.
    pub unsafe fn from_block(
        kernel: &'static Kernel,
        params: Vec<MaybeUninit<u8>>,
        holds: Holds,
    ) -> Self {
        Self { kernel, params, holds }
    }

    pub fn kernel(&self) -> &'static Kernel {
        self.kernel
    }

    pub fn holds(&self) -> &Holds {
        &self.holds
    }

    /// The parameter block, with `header` in the room at its start.
    pub fn params<H: Copy>(&self, header: H) -> Vec<MaybeUninit<u8>> {
        let mut params = self.params.clone();
        let room = &mut params[..size_of::<H>()];
        // SAFETY: `room` is as long as an `H`.
        unsafe { room.as_mut_ptr().cast::<H>().write_unaligned(header) };
        params
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("kernel", &self.kernel.name).finish_non_exhaustive()
    }
}
