//! Lists the manual's pages, so that none can be left out.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    println!("cargo::rerun-if-changed=docs");

    let mut pages = vec![fs::canonicalize("README.md")?];
    for entry in fs::read_dir(fs::canonicalize("docs")?)? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    let modules = pages.iter().map(|page| {
        let name = page.file_stem().unwrap().to_string_lossy().to_lowercase().replace('-', "_");
        format!("#[doc = include_str!({page:?})]\nmod r#{name} {{}}\n")
    });
    fs::write(out.join("pages.rs"), modules.collect::<String>())?;

    let walk_through = fs::read_to_string("docs/first-kernel.md")?;
    let kernel = walk_through.split("```").find_map(|block| block.strip_prefix("rust\n"));
    fs::write(out.join("first_kernel.rs"), kernel.expect("the walk-through's kernel"))?;

    // Only a library's kernels can have PTX. `scripts/release-check` builds this one's.
    println!("cargo::rustc-env=WARPWIRE_PTX_PLAN=");
    println!("cargo::rustc-env=WARPWIRE_DEVICE=cpu");
    Ok(())
}
