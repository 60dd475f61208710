//! Compiles a crate of warpwire kernels to PTX. Call it from that crate's `build.rs`:
//!
//! ```no_run
//! warpwire_build::compile();
//! ```
//!
//! The package's library, which must be `#![no_std]`, is then built a second time for the GPU, and
//! each `#[kernel]` in it carries the result. Dependencies that need `std` belong under
//! `[target.'cfg(not(target_arch = "nvptx64"))'.dependencies]`.
//!
//! This needs no CUDA toolkit, only the compiler's own `rust-src`: the toolchain's component, or
//! else the `library` folder named in `WARPWIRE_RUST_SRC`. Without it the build warns and succeeds;
//! the kernels then run on the emulator, and a launch on a GPU fails with the remedy.

mod nested;
mod ptx;
mod rust_src;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The oldest GPUs that the PTX runs on. It also runs on all later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arch {
    /// Ampere (A100).
    Sm80,
    /// Hopper (H100). The default.
    Sm90,
}

impl Arch {
    fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90 => "sm_90",
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0} is not set; call warpwire_build from a build script")]
    Variable(&'static str),
    #[error("WARPWIRE_ARCH is `{0}`; it can be sm_80 or sm_90")]
    Arch(String),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("the crate does not compile for the GPU; the compiler's messages follow")]
    Compile,
    #[error("the PTX does not say how the parameters of kernel `{0}` are laid out")]
    Layout(String),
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

/// Compiles the calling package's library to PTX, with the default options.
pub fn compile() {
    Build::new().compile();
}

/// Options for the GPU build.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Build {
    arch: Option<Arch>,
}

impl Build {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the architecture. `WARPWIRE_ARCH=sm_80` overrides it for every crate in a build,
    /// warpwire's own kernels included.
    pub fn arch(mut self, arch: Arch) -> Self {
        self.arch = Some(arch);
        self
    }

    /// Compiles the calling package's library to PTX. On failure it ends the build script.
    pub fn compile(self) {
        if let Err(error) = self.run() {
            println!("cargo::error=warpwire-build: {error}");
            std::process::exit(1);
        }
    }

    fn run(self) -> Result<()> {
        println!("cargo::rerun-if-env-changed=WARPWIRE_ARCH");
        if variable("CARGO_CFG_TARGET_ARCH")? == "nvptx64" {
            // This is the second build.
            return Ok(());
        }
        let arch = match env::var("WARPWIRE_ARCH") {
            Ok(name) => [Arch::Sm80, Arch::Sm90]
                .into_iter()
                .find(|arch| arch.name() == name)
                .ok_or(Error::Arch(name))?,
            Err(_) => self.arch.unwrap_or(Arch::Sm90),
        };
        let module = match rust_src::find()? {
            Some(library) => {
                println!("cargo::rustc-env=WARPWIRE_PTX_BUILT=1");
                let built = nested::build(arch, &library)?;
                let (module, layouts) = ptx::take_layouts(&built)?;
                for (name, fingerprint) in layouts {
                    println!("cargo::rustc-env={name}={fingerprint}");
                }
                ptx::with_thread_limits(&module)
            }
            None => {
                let package = variable("CARGO_PKG_NAME")?;
                let reason = format!(
                    "{package} was built without rust-src, so its kernels run only on the emulator. \
                     Run `rustup component add rust-src` and build again"
                );
                println!("cargo::warning={reason}");
                reason
            }
        };
        let output = Path::new(&variable("OUT_DIR")?).join("kernels.ptx");
        update(&output, &module)?;
        println!("cargo::rustc-env=WARPWIRE_PTX={}", output.display());
        Ok(())
    }
}
