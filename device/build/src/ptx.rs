//! Adds to rustc's PTX what Rust cannot express, and takes out what is meant for the host's build.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// How the global variable begins in which `#[kernel]` states the fingerprint of its parameters' layout.
const LAYOUT: &str = "warpwire_layout_";

/// The name and the value of each such variable.
pub(crate) type Layouts = BTreeMap<String, u64>;

/// The module without those variables, which join `all`. Every kernel must have one.
pub(crate) fn take_layouts(ptx: &str, all: &mut Layouts) -> Result<String> {
    let (mut module, mut layouts) = (String::with_capacity(ptx.len()), Vec::new());
    for line in ptx.split_inclusive('\n') {
        match layout(line) {
            Some(layout) => layouts.push(layout),
            None => module += line,
        }
    }
    for entry in entries(ptx) {
        // The routes and the thread limit follow the kernel's own name.
        if let [_, "direct", kernel] = entry.rsplitn(3, '_').collect::<Vec<_>>()[..]
            && !layouts.iter().any(|(name, _)| name[LAYOUT.len()..] == *kernel)
        {
            return Err(Error::Layout(kernel.to_owned()));
        }
    }
    for (name, value) in layouts {
        if all.insert(name.to_owned(), value).is_some_and(|other| other != value) {
            return Err(Error::Layouts(name[LAYOUT.len()..].to_owned()));
        }
    }
    Ok(module)
}

/// The names of a module's entry points. Each ends in its routes and its thread limit, as in `_proxy_t256`.
pub(crate) fn entries(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.split('(').next())
}

/// Reads `.visible .global .align 8 .b8 NAME[8] = {1, 2};`, in which trailing zeros are left out.
fn layout(line: &str) -> Option<(&str, u64)> {
    let (name, bytes) =
        line.strip_prefix(".visible .global .align 8 .b8 ")?.split_once("[8] = {")?;
    let mut bytes = bytes.split_once('}')?.0.rsplit(',');
    let value =
        bytes.try_fold(0, |value, byte| Some(value << 8 | byte.trim().parse::<u64>().ok()?));
    name.starts_with(LAYOUT).then_some((name, value?))
}

/// Gives each kernel the `.maxntid` that `#[kernel]` put at the end of its name, so that the
/// assembler leaves enough registers for one block of that size, and spills none to fit two.
pub(crate) fn with_thread_limits(ptx: &str) -> String {
    let mut out = String::with_capacity(ptx.len() + 1024);
    let mut limit = None;
    for line in ptx.lines() {
        if let Some(entry) = line.strip_prefix(".visible .entry ") {
            let name = entry.split('(').next().unwrap_or(entry);
            limit = name.rsplit_once("_t").and_then(|(_, threads)| threads.parse::<u32>().ok());
        }
        if let Some(threads) = limit.take_if(|_| line == "{") {
            out += &format!(".maxntid {threads}\n.minnctapersm 1\n");
        }
        out += line;
        out.push('\n');
    }
    out
}

#[cfg(test)]
mod tests {
    const ENTRY: &str = ".visible .entry to_direct_0a_direct_t32(\n)\n{\n}\n";

    #[test]
    fn layouts_are_taken_out_and_other_variables_stay() {
        let variable = |name| format!(".visible .global .align 8 .b8 {name}[8] = {{1, 0, 255}};\n");
        let (name, rest) = ("warpwire_layout_to_direct_0a", variable("table") + ENTRY);
        let ptx = variable(name) + &rest;
        let mut all = super::Layouts::new();
        assert_eq!(super::take_layouts(&ptx, &mut all).unwrap(), rest);
        assert_eq!(all, [(name.to_owned(), 0xff_00_01)].into());

        let error = super::take_layouts(&ptx.replace("255", "254"), &mut all).unwrap_err();
        assert!(error.to_string().contains("differently for sm_80 and for sm_90"), "{error}");
    }

    #[test]
    fn a_kernel_cannot_escape_the_comparison() {
        let error = super::take_layouts(ENTRY, &mut Default::default()).unwrap_err().to_string();
        assert!(error.contains("`to_direct_0a`"), "{error}");
    }

    #[test]
    fn only_kernels_get_a_limit() {
        let ptx =
            ".visible .entry to_t8_0a_t256(\n\t.param .b8 p[8]\n)\n{\n}\n.func f_t64()\n{\n}\n";
        let limited = ptx.replacen(")\n{", ")\n.maxntid 256\n.minnctapersm 1\n{", 1);
        assert_eq!(super::with_thread_limits(ptx), limited);
    }
}
