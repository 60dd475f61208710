//! Finds the source of `core`, which has to be compiled for the GPU too.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Result, at, variable};

/// The `library` folder. If there is none, cargo is told to ask again when one appears.
pub(crate) fn find() -> Result<Option<PathBuf>> {
    println!("cargo::rerun-if-env-changed=WARPWIRE_RUST_SRC");
    let rustc = PathBuf::from(variable("RUSTC")?);
    let sysroot = Command::new(&rustc).args(["--print", "sysroot"]).output().map_err(at(&rustc))?;
    let rustlib = Path::new(String::from_utf8_lossy(&sysroot.stdout).trim()).join("lib/rustlib");
    let named = env::var_os("WARPWIRE_RUST_SRC").filter(|path| !path.is_empty()).map(PathBuf::from);

    let mut places = [rustlib.join("src/rust/library")].into_iter().chain(named.clone());
    let found = places.find(|library| library.join("core/Cargo.toml").is_file());
    if found.is_none() {
        for place in [rustlib].into_iter().chain(named) {
            println!("cargo::rerun-if-changed={}", place.display());
        }
    }
    Ok(found)
}
