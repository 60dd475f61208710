//! Kernels in a shared library: what it exports, and how a host reads that.
//!
//! The two sides may come from different compilers, so all that crosses is `repr(C)`. A library's lanes
//! use its own thread-locals, so it also runs its own copy of the emulator.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use crate::code::Code;
use crate::emulator::{Failure, FailureKind, Grid};
use crate::form::Kind;
use crate::launcher::{Emulate, Kernel, LINKED};
use crate::{Limits, Routes};

/// The name of a library's [`Exports`].
pub const SYMBOL: &CStr = c"warpwire_exports";

/// The one symbol of a library.
#[repr(C)]
#[derive(Debug)]
pub struct Exports {
    /// That of the shared layouts, these included. It stays first.
    pub version: u32,
    kernel: extern "C" fn(index: usize, out: &mut MaybeUninit<Entry>) -> bool,
    parameter: extern "C" fn(kernel: usize, index: usize) -> Field,
    run: unsafe extern "C" fn(kernel: usize, Grid, params: *const u8, Routes, Reporter<'_>),
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Text(*const u8, usize);

#[repr(C)]
struct Entry {
    name: Text,
    symbols: [Text; 3],
    code: Option<&'static Code>,
    /// Why there is none.
    missing: Text,
    limits: Limits,
    bytes: usize,
    parameters: usize,
}

/// A parameter of a loaded kernel.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Field {
    name: Text,
    element: Text,
    /// What is passed.
    pub kind: Kind,
    /// Its place in the parameter block.
    pub offset: usize,
    /// The size of its elements, or of itself.
    pub size: usize,
    /// Their alignment.
    pub align: usize,
}

type Report<'a> = &'a (dyn Fn(Failure) + Sync);

/// The host's callback, which the library does not look into.
#[repr(C)]
#[derive(Clone, Copy)]
struct Reporter<'a> {
    report: &'a Report<'a>,
    call: extern "C" fn(&Report<'_>, FailureKind, place: &[u32; 3], file: Text, message: Text),
}

// SAFETY: a `Text` is a `&str`.
unsafe impl Send for Text {}
// SAFETY: as above.
unsafe impl Sync for Text {}

impl Text {
    fn of(text: &str) -> Self {
        Self(text.as_ptr(), text.len())
    }

    /// # Safety
    /// The string that it was made of outlives `'a`.
    unsafe fn get<'a>(self) -> &'a str {
        // SAFETY: the caller guarantees that the string that this was made from outlives `'a`.
        unsafe { str::from_utf8_unchecked(std::slice::from_raw_parts(self.0, self.1)) }
    }
}

impl Field {
    /// Its name.
    pub fn name(&self) -> &'static str {
        // SAFETY: it is a constant of a library, which is never unloaded.
        unsafe { self.name.get() }
    }

    /// The type of its elements, or its own.
    pub fn element(&self) -> &'static str {
        // SAFETY: as above.
        unsafe { self.element.get() }
    }
}

impl Exports {
    /// Those of the calling program's kernels.
    pub const fn new(version: u32) -> Self {
        Self { version, kernel, parameter, run }
    }

    /// The library's kernels, each with its parameters. The caller has compared the version.
    pub fn kernels(&'static self) -> impl Iterator<Item = (Kernel, Vec<Field>)> {
        (0..).map_while(move |index| {
            let mut out = MaybeUninit::uninit();
            // SAFETY: it is filled if there is such a kernel, with the library's constants.
            (self.kernel)(index, &mut out).then(|| unsafe {
                let Entry { name, symbols, code, missing, limits, bytes, parameters } =
                    out.assume_init();
                let kernel = Kernel {
                    name: name.get(),
                    symbols: symbols.map(|symbol| symbol.get()),
                    path: name.get(),
                    code: code.ok_or(missing.get()),
                    limits,
                    bytes,
                    parameters: &[],
                    emulate: Emulate::Loaded(self, index),
                };
                (kernel, (0..parameters).map(|at| (self.parameter)(index, at)).collect())
            })
        })
    }

    /// # Safety
    /// As for [`Kernel::run`].
    pub(super) unsafe fn emulate(
        &self,
        kernel: usize,
        grid: Grid,
        (params, routes): (*const u8, Routes),
        report: Report<'_>,
    ) {
        extern "C" fn call(
            report: &Report<'_>,
            kind: FailureKind,
            &[block, thread, line]: &[u32; 3],
            file: Text,
            message: Text,
        ) {
            // SAFETY: the library keeps both during the call.
            let (file, message) = unsafe { (file.get().to_owned(), message.get().to_owned()) };
            report(Failure { kind, block, thread, file, line, message });
        }
        // SAFETY: the caller guarantees that `params` is the kernel's parameter block, and that all it points
        // to stays valid.
        unsafe { (self.run)(kernel, grid, params, routes, Reporter { report: &report, call }) }
    }
}

extern "C" fn kernel(index: usize, out: &mut MaybeUninit<Entry>) -> bool {
    let entry = LINKED.get(index).map(|kernel| Entry {
        name: Text::of(kernel.name),
        symbols: kernel.symbols.map(Text::of),
        code: kernel.code.ok(),
        missing: Text::of(kernel.code.err().unwrap_or_default()),
        limits: kernel.limits,
        bytes: kernel.bytes,
        parameters: kernel.parameters.len(),
    });
    entry.map(|entry| out.write(entry)).is_some()
}

extern "C" fn parameter(kernel: usize, index: usize) -> Field {
    let (name, offset, form) = LINKED[kernel].parameters[index];
    let (name, element) = (Text::of(name), Text::of((form.name)()));
    Field { name, element, kind: form.kind, offset, size: form.size, align: form.align }
}

unsafe extern "C" fn run(
    kernel: usize,
    grid: Grid,
    params: *const u8,
    routes: Routes,
    host: Reporter<'_>,
) {
    let report = |Failure { kind, block, thread, file, line, message }| {
        (host.call)(host.report, kind, &[block, thread, line], Text::of(&file), Text::of(&message));
    };
    // SAFETY: the host passes on its own caller's promise.
    unsafe { LINKED[kernel].run(grid, params, routes, &report) }
}
