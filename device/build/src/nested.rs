//! The nested cargo build, for the GPU.
//!
//! It builds a generated package that depends on the caller's. That leaves the caller's folder and
//! lock file untouched, which matters when they lie in cargo's registry cache.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::json;

use crate::plan::{PLAN, Plan};
use crate::{Arch, Error, Result, at, update};

const TARGET: &str = "nvptx64-nvidia-cuda";
/// Our crates that the GPU's build takes from where the host's does, besides this one.
pub(crate) const PATCHED: [&str; 4] = ["abi", "simt", "macros", "device"];

/// A folder of the calling package's that lasts from build to build. Its other builds wait for this one.
pub(crate) struct Locked {
    pub(crate) folder: PathBuf,
    _lock: fs::File,
}

/// The variable in which a build script gets the folder of one of the [`PATCHED`].
pub(crate) fn dir_variable(name: &str) -> String {
    format!("DEP_WARPWIRE_DEVICE_DIR_{}", name.to_uppercase())
}

/// One folder called `group` serves every crate and profile, so that `core` is compiled once.
pub(crate) fn lock_folder(plan: &Plan, group: &str) -> Result<Locked> {
    let (out_dir, triple) = (plan.path("OUT_DIR"), plan.get("TARGET"));
    // A build with `--target` has a tag in that target's folder too.
    let is_outer = |dir: &&Path| dir.join("CACHEDIR.TAG").is_file() && !dir.ends_with(triple);
    let outer = out_dir.ancestors().find(is_outer);
    let folder = outer.unwrap_or(out_dir).join("warpwire").join(group).join(plan.unique_name());
    fs::create_dir_all(&folder).map_err(at(&folder))?;
    let lock = fs::File::open(&folder).map_err(at(&folder))?;
    lock.lock().map_err(at(&folder))?;
    Ok(Locked { folder, _lock: lock })
}

/// Returns the module in each of rustc's `forms`, such as `asm` for PTX, and the files that it came from.
pub(crate) fn build<const N: usize>(
    plan: &Plan,
    arch: Arch,
    forms: [&str; N],
) -> Result<([String; N], Vec<PathBuf>)> {
    let (name, rust_src) = (plan.unique_name(), plan.path("rust_src"));
    let Locked { folder, _lock } = lock_folder(plan, &arch.name())?;
    let target_dir = folder.parent().expect("it lies in its group's").to_owned();

    update(&folder.join("Cargo.toml"), &(manifest(plan) + stand_in(&folder)?))?;
    update(&folder.join("lib.rs"), "#![no_std]\nextern crate kernels;\n")?;
    if let Some(pinned) = plan.lock_file() {
        update(&folder.join("Cargo.lock"), &fs::read_to_string(&pinned).map_err(at(&pinned))?)?;
    }

    let file = |form| folder.join("module").with_extension(form);
    let mut command = Command::new(plan.path("CARGO"));
    configure(&mut command, arch, rust_src);
    command
        .env("RUSTC", plan.get("RUSTC"))
        .current_dir(&folder)
        .arg("--target-dir")
        .arg(&target_dir);
    command.arg("--").args(forms.map(|form| format!("--emit={form}={}", file(form).display())));
    let output = command.output().map_err(at(plan.path("CARGO")))?;
    if !output.status.success() {
        return Err(Error::Compile(String::from_utf8_lossy(&output.stderr).into()));
    }

    let inputs = target_dir.join(TARGET).join("release").join(format!("lib{name}.d"));
    let mut sources = prerequisites(&fs::read_to_string(&inputs).map_err(at(&inputs))?);
    sources.retain(|file| {
        !file.starts_with(&target_dir) && !file.starts_with(rust_src) && file.is_file()
    });
    let mut texts = forms.map(|_| String::new());
    for (text, form) in texts.iter_mut().zip(forms) {
        *text = fs::read_to_string(file(form)).map_err(at(&file(form)))?;
    }
    Ok((texts, sources))
}

fn configure(cargo: &mut Command, arch: Arch, rust_src: &Path) {
    // What the outer build set is meant for the host, or for clippy.
    let inherited =
        ["CARGO_FEATURE_", "CARGO_CFG_", "CARGO_PROFILE_", "CARGO_BUILD_", "DEP_", PLAN];
    for (key, _) in env::vars_os() {
        if inherited.iter().any(|prefix| key.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            cargo.env_remove(key);
        }
    }
    // Jump threading copies a barrier that stands between two tests of one condition into both
    // branches, where the lanes would wait apart.
    // Loop strength reduction keeps a 64-bit pointer for each access of a loop, and spills them.
    // Merging two equal kernels would make one an alias, which PTX does not allow.
    // Partial unrolling is left to the assembler, which can be told to keep a cold loop small.
    let cpu = format!("-Ctarget-cpu={}", arch.name());
    let flags = [
        &cpu,
        "-Ctarget-feature=+ptx82",
        "-Zmerge-functions=disabled",
        "-Zmir-enable-passes=-JumpThreading",
        "-Cllvm-args=-disable-lsr -unroll-runtime=false -unroll-allow-partial=false",
    ];
    cargo
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        .env("RUSTC_WRAPPER", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_src)
        .args([
            "rustc",
            "--quiet",
            "--color=never",
            "--release",
            "--target",
            TARGET,
            "-Zbuild-std=core",
        ]);
}

fn manifest(plan: &Plan) -> String {
    // JSON's strings and arrays are TOML's too.
    let features = plan.get("CARGO_CFG_FEATURE").split(',').filter(|name| !name.is_empty());
    let (name, features) = (plan.unique_name(), json!(features.collect::<Vec<_>>()));
    let [package, source] =
        ["CARGO_PKG_NAME", "CARGO_MANIFEST_DIR"].map(|name| json!(plan.get(name)));
    let ours = PATCHED.map(|name| patch(name, plan.get(&dir_variable(name))));
    format!(
        r#"[workspace]

[package]
name = "{name}"
edition = "2024"

[lib]
path = "lib.rs"
crate-type = ["staticlib"]

[dependencies]
kernels = {{ package = {package}, path = {source}, default-features = false, features = {features} }}

[profile.release]
lto = "fat"
codegen-units = 1
panic = "abort"

[patch.crates-io]
{}{}"#,
        patch("build", env!("CARGO_MANIFEST_DIR")),
        ours.concat()
    )
}

/// Has the GPU's build take the very copy of one of our crates that the host is built from, wherever that came from.
///
/// Cargo does not rebuild a workspace that has moved, so `dir` can be gone. The crates of a workspace find each
/// other by path, and need no patch.
fn patch(name: &str, dir: &str) -> String {
    match Path::new(dir).is_dir() {
        true => format!("warpwire-{name} = {{ path = {} }}\n", json!(dir)),
        false => String::new(),
    }
}

/// Makes an empty crate in place of `warpwire`, and gives its patch. The GPU does not need that crate, but
/// cargo looks it up, and the caller's own patches do not apply here.
fn stand_in(folder: &Path) -> Result<&'static str> {
    let (dir, version) = (folder.join("warpwire"), env!("CARGO_PKG_VERSION"));
    fs::create_dir_all(dir.join("src")).map_err(at(&dir))?;
    let manifest =
        format!("[package]\nname = \"warpwire\"\nversion = \"{version}\"\nedition = \"2024\"\n");
    update(&dir.join("Cargo.toml"), &manifest)?;
    update(&dir.join("src/lib.rs"), "#![no_std]\n")?;
    Ok("warpwire = { path = \"warpwire\" }\n")
}

/// The files after the colon of a Makefile rule, in which spaces within a name are escaped.
fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let files = rule.split_once(": ").map_or("", |(_, files)| files).replace("\\ ", "\0");
    files.split_whitespace().map(|file| file.replace('\0', " ").into()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_folder_that_has_moved_gets_no_patch() {
        assert_eq!(super::patch("abi", "/"), "warpwire-abi = { path = \"/\" }\n");
        assert_eq!(super::patch("abi", concat!(env!("CARGO_MANIFEST_DIR"), "/gone")), "");
    }

    #[test]
    fn paths_may_hold_spaces() {
        let files = super::prerequisites("/t/lib.a: /my\\ work/lib.rs /b.rs\n");
        assert_eq!(files, ["/my work/lib.rs", "/b.rs"].map(std::path::Path::new));
    }
}
