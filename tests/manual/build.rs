//! Lists the manual's pages, so that none can be left out.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let (out, docs) = (PathBuf::from(env::var_os("OUT_DIR").unwrap()), checkout.join("docs"));
    println!("cargo::rerun-if-changed={}", docs.display());

    let mut pages = vec![checkout.join("README.md")];
    for entry in fs::read_dir(docs)? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    let modules = pages.iter().map(|page| {
        let name = page.file_stem().unwrap().to_string_lossy().to_lowercase().replace('-', "_");
        format!("#[doc = include_str!({page:?})]\nmod r#{name} {{}}\n")
    });
    fs::write(out.join("pages.rs"), modules.collect::<String>())?;

    // A sample is no library, so its kernels have no PTX.
    let reason = out.join("no.ptx");
    fs::write(&reason, "the manual's samples run only on the emulator")?;
    println!("cargo::rustc-env=WARPWIRE_PTX={}", reason.display());
    println!("cargo::rustc-env=WARPWIRE_DEVICE=cpu");
    Ok(())
}
