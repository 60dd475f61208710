//! Adds to rustc's PTX what Rust cannot express, and takes out what is meant for the host's build.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// How the global variable begins in which `#[kernel]` makes its [`Statement`].
const STATEMENT: &str = "warpwire_kernel_";

/// What a kernel says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Statement {
    /// That of its parameters' layout and of its limits.
    pub(crate) fingerprint: u64,
    max_threads: u64,
    min_blocks: u64,
}

/// By the variable's name.
pub(crate) type Statements = BTreeMap<String, Statement>;

/// The module without those variables, which join `all`. Every kernel must have one.
pub(crate) fn take_statements(ptx: &str, all: &mut Statements) -> Result<String> {
    let (mut module, mut found) = (String::with_capacity(ptx.len()), Statements::new());
    for line in ptx.split_inclusive('\n') {
        match statement(line) {
            Some((name, stated)) => found.extend([(name.to_owned(), stated)]),
            None => module += line,
        }
    }
    let mut kernels = entries(ptx).filter_map(|entry| entry.strip_suffix("_direct"));
    if let Some(kernel) =
        kernels.find(|kernel| !found.contains_key(&format!("{STATEMENT}{kernel}")))
    {
        return Err(Error::Layout(kernel.to_owned()));
    }
    for (name, stated) in found {
        if all.insert(name.clone(), stated).is_some_and(|other| other != stated) {
            return Err(Error::Layouts(name[STATEMENT.len()..].to_owned()));
        }
    }
    Ok(module)
}

/// The names of a module's entry points. Each is a kernel's name, a hash and its routes, as in `pass_on_0a1b2c3d_proxy`.
pub(crate) fn entries(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.split('(').next())
}

/// Reads `.visible .global .align 8 .b8 NAME[24] = {1, 2};`, in which trailing zeros are left out.
fn statement(line: &str) -> Option<(&str, Statement)> {
    let (name, list) =
        line.strip_prefix(".visible .global .align 8 .b8 ")?.split_once("[24] = {")?;
    let mut words = [[0; 8]; 3];
    for (byte, text) in words.as_flattened_mut().iter_mut().zip(list.split_once('}')?.0.split(','))
    {
        *byte = text.trim().parse().ok()?;
    }
    let [fingerprint, max_threads, min_blocks] = words.map(u64::from_le_bytes);
    name.starts_with(STATEMENT)
        .then_some((name, Statement { fingerprint, max_threads, min_blocks }))
}

/// Gives each kernel its `.maxntid` and `.minnctapersm`. The assembler then leaves enough registers for that many
/// blocks of that size, and spills none to fit more.
pub(crate) fn with_limits(ptx: &str, all: &Statements) -> String {
    let mut out = String::with_capacity(ptx.len() + 1024);
    let mut limits = None;
    for line in ptx.lines() {
        if let Some(entry) = entries(line).next() {
            limits = entry
                .rsplit_once('_')
                .and_then(|(kernel, _)| all.get(&format!("{STATEMENT}{kernel}")));
        }
        if let Some(Statement { max_threads, min_blocks, .. }) = limits.take_if(|_| line == "{") {
            out += &format!(".maxntid {max_threads}\n.minnctapersm {min_blocks}\n");
        }
        out += line;
        out.push('\n');
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: &str = ".visible .entry to_direct_0a_direct(\n)\n{\n}\n";
    const NAME: &str = "warpwire_kernel_to_direct_0a";

    fn variable(name: &str) -> String {
        let bytes = "1, 0, 255, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 3";
        format!(".visible .global .align 8 .b8 {name}[24] = {{{bytes}}};\n")
    }

    #[test]
    fn statements_are_taken_out_and_other_variables_stay() {
        let rest = variable("table") + ENTRY;
        let (ptx, mut all) = (variable(NAME) + &rest, Statements::new());
        assert_eq!(take_statements(&ptx, &mut all).unwrap(), rest);
        let stated = Statement { fingerprint: 0xff_00_01, max_threads: 256, min_blocks: 3 };
        assert_eq!(all, [(NAME.to_owned(), stated)].into());

        let error = take_statements(&ptx.replace("255", "254"), &mut all).unwrap_err();
        assert!(error.to_string().contains("between sm_80 and sm_90"), "{error}");
    }

    #[test]
    fn a_kernel_cannot_escape_the_comparison() {
        let error = take_statements(ENTRY, &mut Default::default()).unwrap_err().to_string();
        assert!(error.contains("`to_direct_0a`"), "{error}");
    }

    #[test]
    fn only_kernels_get_limits() {
        let (ptx, mut all) =
            (ENTRY.to_owned() + ".func to_direct_0a_f()\n{\n}\n", Statements::new());
        take_statements(&variable(NAME), &mut all).unwrap();
        let limited = ptx.replacen(")\n{", ")\n.maxntid 256\n.minnctapersm 3\n{", 1);
        assert_eq!(with_limits(&ptx, &all), limited);
    }
}
