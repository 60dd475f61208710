//! Compiles a crate of warpwire kernels for the GPU. Call it from that crate's `build.rs`:
//!
//! ```no_run
//! warpwire_build::compile();
//! ```
//!
//! The package's library, which must be `#![no_std]`, is then built again as PTX, once for sm_80 and once
//! for sm_90, and the result is linked into it. Dependencies that need `std` belong under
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
mod ir;
mod nested;
mod ptx;
mod rust_src;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs, io};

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
    #[error("the crate does not compile for the GPU; the compiler's messages follow")]
    Compile,
    #[error("the PTX does not say how the parameters of kernel `{0}` are laid out")]
    Layout(String),
    #[error("the parameters of kernel `{0}` are laid out differently for sm_80 and for sm_90")]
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

/// Compiles the calling package's library for the GPU, with the default options. On failure it prints the
/// cause and ends the build script.
pub fn compile() {
    Build::new().compile();
}

/// Compiles the calling package's C functions, for kernels in other languages to link. It leaves
/// `warpwire_device.ptx` and `warpwire_device.ll` in `OUT_DIR`, unless rust-src is missing. Not part of the API.
#[doc(hidden)]
pub fn compile_functions() {
    let run = || {
        if variable("CARGO_CFG_TARGET_ARCH")? != "nvptx64"
            && let Some(library) = rust_src::find()?
        {
            // They use nothing that is newer, and the kernel's own compiler makes the machine code.
            let [ptx, ir] = nested::build(Arch::Sm80, &library, ["asm", "llvm-ir"])?;
            let stem = PathBuf::from(variable("OUT_DIR")?).join("warpwire_device");
            for (file, code) in [("ptx", ptx), ("ll", ir::portable(&ir))] {
                fs::write(stem.with_extension(file), code).map_err(at(&stem))?;
            }
        }
        Ok(())
    };
    or_exit(run());
}

fn or_exit(outcome: Result<()>) {
    if let Err(error) = outcome {
        println!("cargo::error=warpwire-build: {error}");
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

    /// Compiles the calling package's library for the GPU. On failure it prints the cause and ends the
    /// build script.
    pub fn compile(self) {
        or_exit(self.run());
    }

    fn run(self) -> Result<()> {
        println!("cargo::rerun-if-env-changed=WARPWIRE_ARCH");
        if variable("CARGO_CFG_TARGET_ARCH")? == "nvptx64" {
            // This is the nested build.
            return Ok(());
        }
        let named = env::var("WARPWIRE_ARCH").ok().filter(|name| !["", "both"].contains(&&**name));
        let find = |name: String| {
            Arch::ALL.into_iter().find(|arch| arch.name() == name).ok_or(Error::Arch(name))
        };
        let only = named.map(find).transpose()?.or(self.arch);
        let (out_dir, package) = (PathBuf::from(variable("OUT_DIR")?), variable("CARGO_PKG_NAME")?);
        let symbol = format!("warpwire_code_{}", nested::unique_name()?);
        println!("cargo::rustc-env=WARPWIRE_PTX_SYMBOL={symbol}");

        let Some(library) = rust_src::find()? else {
            let reason = format!(
                "{package} was built without rust-src, so its kernels run only on the emulator. \
                 Run `rustup component add rust-src` and build again"
            );
            println!("cargo::warning={reason}\ncargo::rustc-env=WARPWIRE_PTX_MISSING={reason}");
            return Ok(());
        };
        let archs = only.map_or(Arch::ALL.into(), |arch| vec![arch]);
        let built = in_parallel(&archs, |&arch| nested::build(arch, &library, ["asm"]));
        let (mut images, mut agreed) = (Vec::new(), ptx::Layouts::new());
        for (&arch, built) in archs.iter().zip(built) {
            let module = ptx::take_layouts(&built?[0], &mut agreed)?;
            let file = out_dir.join(format!("{}.ptx", arch.name()));
            update(&file, &ptx::with_thread_limits(&module))?;
            println!("cargo::rustc-env=WARPWIRE_PTX_SM_{}={}", arch.number(), file.display());
            images.push(Image { file, arch, cubin: None });
        }
        for (name, fingerprint) in agreed {
            println!("cargo::rustc-env={name}={fingerprint}");
        }
        let cache = nested::lock_folder("cubins")?;
        images.extend(cubins::assemble(&images, &cache.folder)?);
        archive::link(&symbol, &images, self.on_demand, &out_dir)
    }
}

/// Does `work` on each item, on as many threads as cargo has jobs.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let jobs = variable("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let (queue, done) = (Mutex::new(items.iter().enumerate()), Mutex::new(BTreeMap::new()));
    std::thread::scope(|scope| {
        for _ in 0..items.len().min(jobs) {
            scope.spawn(|| {
                for (index, item) in std::iter::from_fn(|| queue.lock().ok()?.next()) {
                    let result = work(item);
                    done.lock().expect("no thread panics with it").insert(index, result);
                }
            });
        }
    });
    done.into_inner().expect("no thread panics with it").into_values().collect()
}
