//! Compiles a crate of warpwire kernels for the GPU. Call it from that crate's `build.rs`:
//!
//! ```no_run
//! warpwire_build::compile();
//! ```
//!
//! The package's library, which must be `#![no_std]`, is then built again as PTX, once for sm_80 and once
//! for sm_90, and the result is linked into it. `cargo check`, clippy and editors skip that. Dependencies that need `std` belong under
//! `[target.'cfg(not(target_arch = "nvptx64"))'.dependencies]`.
//!
//! This needs no CUDA toolkit, only the compiler's own `rust-src`: the toolchain's component, or
//! else the `library` folder named in `WARPWIRE_RUST_SRC`. Without it the build warns and succeeds;
//! the kernels then run on the emulator, and a launch on a GPU fails with the remedy.
//!
//! If NVIDIA's `ptxas` is installed, the PTX is also assembled into cubins for sm_80, sm_90, sm_100 and
//! sm_120, so that the driver has nothing to compile when the program starts. `WARPWIRE_CUBINS` names other
//! architectures, or `none`.

mod archive;
mod cubins;
mod frames;
mod ir;
mod library;
mod nested;
mod plan;
mod ptx;
mod remainder;
mod rust_src;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

#[doc(hidden)]
pub use self::{
    library::Library,
    plan::{PLAN, Plan},
};

/// An architecture for which PTX is made. That PTX also runs on all later GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arch {
    /// Ampere and Ada: A100, L40S, RTX 4090.
    Sm80,
    /// Hopper (H100), whose PTX uses the copy engine (TMA).
    Sm90,
}

impl Arch {
    const ALL: [Self; 2] = [Self::Sm80, Self::Sm90];

    fn number(self) -> u32 {
        match self {
            Self::Sm80 => 80,
            Self::Sm90 => 90,
        }
    }

    fn name(self) -> String {
        format!("sm_{}", self.number())
    }
}

/// A file of GPU code.
struct Image {
    file: PathBuf,
    /// That of the PTX, or of the PTX that the cubin was made from.
    arch: Arch,
    cubin: Option<cubins::Cubin>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0} is not set; call warpwire_build from a build script")]
    Variable(&'static str),
    #[error("WARPWIRE_ARCH is `{0}`; it can be sm_80, sm_90 or both")]
    Arch(String),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("the crate does not compile for the GPU:\n{0}")]
    Compile(String),
    #[error(
        "kernel `{0}` needs {1} bytes of stack for each thread, and CUDA allows {most}. Keep large arrays in a \
         buffer or in shared memory",
        most = frames::MOST_BYTES
    )]
    Frame(String, u64),
    #[error("the PTX does not say how the parameters of kernel `{0}` are laid out")]
    Layout(String),
    #[error("the parameters or limits of kernel `{0}` differ between sm_80 and sm_90")]
    Layouts(String),
    #[error("WARPWIRE_CUBINS is `{0}`; it can be auto, none, or a list such as sm_90,sm_100")]
    Cubins(String),
    #[error("WARPWIRE_CUBINS asks for cubins, but {0}")]
    Assemble(String),
    #[error("cannot put the GPU's code into a library: {0}")]
    Archive(#[from] cc::Error),
}

type Result<T> = std::result::Result<T, Error>;

fn variable(name: &'static str) -> Result<String> {
    env::var(name).map_err(|_| Error::Variable(name))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { path: path.to_owned(), source }
}

/// Writes a file unless it already holds `text`, so that cargo sees no change.
fn update(path: &Path, text: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    fs::write(path, text).map_err(at(path))
}

/// Has the calling package's library compiled for the GPU too, with the default options. If a setting is wrong, it
/// prints the cause and ends the build script.
pub fn compile() {
    Build::new().compile();
}

/// Compiles the calling package's C functions, for kernels in other languages to link. It leaves
/// `warpwire_device_sm_80` and `_sm_90` in `OUT_DIR`, as `.ptx` and `.ll`, unless rust-src is missing. Not part of the API.
#[doc(hidden)]
pub fn compile_functions() {
    let run = || {
        if variable("CARGO_CFG_TARGET_ARCH")? != "nvptx64"
            && let Some(library) = rust_src::find()?
        {
            // Only the later has multimem. The kernel's own compiler makes the machine code.
            let plan = Plan::of_script(&library)?;
            for arch in Arch::ALL {
                let ([ptx, ir], sources) = nested::build(&plan, arch, ["asm", "llvm-ir"])?;
                sources
                    .iter()
                    .for_each(|file| println!("cargo::rerun-if-changed={}", file.display()));
                let stem = plan.path("OUT_DIR").join(format!("warpwire_device_{}", arch.name()));
                for (file, code) in [("ptx", ptx), ("ll", ir::portable(&ir))] {
                    fs::write(stem.with_extension(file), code).map_err(at(&stem))?;
                }
            }
        }
        Ok(())
    };
    or_exit(run());
}

fn or_exit(outcome: Result<()>) {
    if let Err(error) = outcome {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
        std::process::exit(1);
    }
}

/// Options for the GPU build.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Build {
    arch: Option<Arch>,
    on_demand: bool,
}

impl Build {
    /// Starts from the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes PTX for this architecture alone, instead of for both. `WARPWIRE_ARCH=sm_80` does so for
    /// every crate in a build, warpwire's own kernels included.
    pub fn arch(mut self, arch: Arch) -> Self {
        self.arch = Some(arch);
        self
    }

    /// Has a program load these kernels only when it asks for them with `Communicator::load_kernels`, or
    /// first launches one. By default all of a crate's kernels are loaded when a communicator connects,
    /// because CUDA cannot load one while another is waiting.
    ///
    /// Kernels that share a mutable `static` must be loaded by one call, or they may get a copy each.
    pub fn load_on_demand(mut self) -> Self {
        self.on_demand = true;
        self
    }

    /// Has the calling package's library compiled for the GPU too. If a setting is wrong, it prints the cause and
    /// ends the build script.
    pub fn compile(self) {
        or_exit(self.run());
    }

    fn run(self) -> Result<()> {
        println!("cargo::rerun-if-env-changed=WARPWIRE_ARCH");
        let plan = match variable("CARGO_CFG_TARGET_ARCH")?.as_str() {
            "nvptx64" => None,
            _ => self.plan()?,
        };
        println!("cargo::rustc-env={PLAN}={}", plan.map(|plan| plan.text()).unwrap_or_default());
        Ok(())
    }

    fn plan(self) -> Result<Option<Plan>> {
        let Some(library) = rust_src::find()? else {
            let reason = format!(
                "{} was built without rust-src, so its kernels run only on the emulator. \
                 Run `rustup component add rust-src` and build again",
                variable("CARGO_PKG_NAME")?
            );
            println!("cargo::warning={reason}\ncargo::rustc-env=WARPWIRE_PTX_MISSING={reason}");
            return Ok(None);
        };
        let mut plan = Plan::of_script(&library)?;
        plan.set("arch", self.arch.map(Arch::name).unwrap_or_default());
        plan.set("on_demand", self.on_demand.to_string());
        cubins::parse(plan.get("WARPWIRE_CUBINS"))?;
        for arch in plan.archs()? {
            let file = plan.ptx_file(arch);
            println!("cargo::rustc-env=WARPWIRE_PTX_SM_{}={}", arch.number(), file.display());
        }
        println!("cargo::rustc-link-search=native={}", plan.get("OUT_DIR"));
        Ok(Some(plan))
    }
}
