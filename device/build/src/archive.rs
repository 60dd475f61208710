//! Links a crate's GPU code into it as a static library, so that all its kernels share one copy, and rustc
//! never has to read it.

use std::fmt::Write;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::plan::Plan;
use crate::{Image, Result, at};

/// Makes the library `symbol`, in which that name is a `warpwire_simt::code::Code`. One that is up to date stays as it
/// is, since another compiler may be reading it.
pub(crate) fn write(plan: &Plan, symbol: &str, images: &[Image]) -> Result<()> {
    let (out_dir, text) =
        (plan.path("OUT_DIR"), assembly(symbol, images, plan.get("on_demand") == "true")?);
    let (source, done) = (out_dir.join("code.s"), out_dir.join("archived.s"));
    if fs::read(&done).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    fs::write(&done, "").and_then(|()| fs::write(&source, text)).map_err(at(&source))?;
    let mut build = cc::Build::new();
    build
        .target(plan.get("TARGET"))
        .host(plan.get("HOST"))
        .out_dir(out_dir)
        .opt_level(0)
        .debug(false);
    build.cargo_metadata(false).cargo_warnings(false).file(&source).try_compile(symbol)?;
    fs::rename(&source, &done).map_err(at(&done))
}

fn assembly(symbol: &str, images: &[Image], on_demand: bool) -> Result<String> {
    let mut text = format!(
        ".section .data.rel.ro.{symbol},\"aw\"\n.balign 8\n.globl {symbol}\n.hidden {symbol}\n\
         {symbol}:\n.quad {}, {}, 1f\n1:\n",
        u8::from(on_demand),
        images.len()
    );
    let mut contents = format!(".section .rodata.{symbol},\"a\"\n");
    for (index, Image { file, arch, cubin }) in images.iter().enumerate() {
        let (sm, routes, cuda) =
            cubin.map_or((0, 0, 0), |one| (one.sm, one.routes, one.cuda_major));
        let (start, end) = (format!(".Lstart{index}"), format!(".Lend{index}"));
        let _ = writeln!(
            text,
            ".long {}, {sm}, {routes}, {cuda}\n.quad {start}, {end} - {start}",
            arch.number()
        );
        // Compiler caches, such as sccache's and zig's, do not look into an included file.
        let hash =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(fs::read(file).map_err(at(file))?);
        let _ = writeln!(contents, ".set .Lhash{index}, {hash:#x}");
        // In octal, any path can be written.
        let path = file.as_os_str().as_encoded_bytes().iter().map(|byte| format!("\\{byte:03o}"));
        let _ = writeln!(
            contents,
            ".balign 16\n{start}:\n.incbin \"{}\"\n{end}:",
            String::from_iter(path)
        );
    }
    Ok(text + &contents + ".section .note.GNU-stack,\"\"\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Arch;

    #[test]
    fn the_assembly_changes_with_the_code_that_it_includes() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let images = [Image { file: file.path().into(), arch: Arch::Sm90, cubin: None }];
        let [first, edited, again] = ["add", "sub", "add"].map(|code| {
            fs::write(&file, code).unwrap();
            assembly("code", &images, false).unwrap()
        });
        assert_ne!(first, edited);
        assert_eq!(first, again);
    }
}
