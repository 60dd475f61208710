//! What a package's GPU build needs to know. Cargo tells that to the build script only, which writes it down for
//! `#[kernel]`.

use std::collections::BTreeMap;
use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::{Arch, Error, Result};

/// The variable in which the compiler gets a [`Plan`]. It is empty in the GPU's own build.
pub const PLAN: &str = "WARPWIRE_PTX_PLAN";

const REQUIRED: [&str; 8] = [
    "CARGO",
    "CARGO_MANIFEST_DIR",
    "CARGO_PKG_NAME",
    "HOST",
    "NUM_JOBS",
    "OUT_DIR",
    "RUSTC",
    "TARGET",
];
/// The user's settings. A change of one builds the package again; not so the `PATH`, which differs between a shell,
/// an editor and pip.
const SETTINGS: [&str; 3] = ["CUDA_HOME", "WARPWIRE_ARCH", "WARPWIRE_CUBINS"];

/// Some of a build script's variables, and its options.
#[derive(Debug)]
pub struct Plan(BTreeMap<String, String>);

impl Plan {
    /// That of the running build script.
    pub(crate) fn of_script(rust_src: &Path) -> Result<Self> {
        SETTINGS.iter().for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
        let mut plan = Self(BTreeMap::new());
        for name in REQUIRED {
            plan.set(name, crate::variable(name)?);
        }
        let ours = crate::nested::PATCHED.map(crate::nested::dir_variable);
        let optional = SETTINGS.into_iter().chain(["CARGO_CFG_FEATURE"]);
        for name in optional.chain(ours.iter().map(String::as_str)) {
            plan.set(name, env::var(name).unwrap_or_default());
        }
        plan.set("rust_src", rust_src.to_string_lossy().into());
        if let Some(pinned) = plan.lock_file() {
            println!("cargo::rerun-if-changed={}", pinned.display());
        }
        println!("cargo::rerun-if-changed=Cargo.toml");
        Ok(plan)
    }

    /// Reads the value of [`PLAN`], unless that is empty.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().map(Self)
    }

    pub(crate) fn text(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    pub(crate) fn set(&mut self, name: &str, value: String) {
        self.0.insert(name.to_owned(), value);
    }

    /// Empty if it was not set.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(crate) fn path(&self, name: &str) -> &Path {
        Path::new(self.get(name))
    }

    pub(crate) fn archs(&self) -> Result<Vec<Arch>> {
        let named = Some(self.get("WARPWIRE_ARCH")).filter(|name| !["", "both"].contains(name));
        match named.unwrap_or(self.get("arch")) {
            "" => Ok(Arch::ALL.into()),
            name => (Arch::ALL.into_iter().find(|arch| arch.name() == name))
                .map(|arch| vec![arch])
                .ok_or_else(|| Error::Arch(name.to_owned())),
        }
    }

    pub(crate) fn ptx_file(&self, arch: Arch) -> PathBuf {
        self.path("OUT_DIR").join(format!("{}.ptx", arch.name()))
    }

    pub(crate) fn lock_file(&self) -> Option<PathBuf> {
        let dirs =
            self.path("OUT_DIR").ancestors().chain(self.path("CARGO_MANIFEST_DIR").ancestors());
        dirs.map(|dir| dir.join("Cargo.lock")).find(|file| file.is_file())
    }

    /// Tells the package, with its features, from any other.
    pub(crate) fn unique_name(&self) -> String {
        let mut hasher = DefaultHasher::new();
        (self.get("CARGO_MANIFEST_DIR"), self.get("CARGO_CFG_FEATURE")).hash(&mut hasher);
        format!("{}_{:08x}", self.get("CARGO_PKG_NAME").replace('-', "_"), hasher.finish() as u32)
    }
}
