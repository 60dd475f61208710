//! Links a crate's GPU code into it as a static library, so that all its kernels share one copy, and rustc
//! never has to read it.

use std::fmt::Write;
use std::path::Path;

use crate::{Image, Result, update};

/// Makes `symbol` a `warpwire_simt::code::Code`.
pub(crate) fn link(symbol: &str, images: &[Image], on_demand: bool, out_dir: &Path) -> Result<()> {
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
        // In octal, any path can be written.
        let path = file.as_os_str().as_encoded_bytes().iter().map(|byte| format!("\\{byte:03o}"));
        let _ = writeln!(
            contents,
            ".balign 16\n{start}:\n.incbin \"{}\"\n{end}:",
            String::from_iter(path)
        );
    }
    let source = out_dir.join("code.s");
    update(&source, &(text + &contents + ".section .note.GNU-stack,\"\"\n"))?;
    Ok(cc::Build::new().file(source).debug(false).try_compile(symbol)?)
}
