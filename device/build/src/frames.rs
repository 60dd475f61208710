//! Refuses a kernel whose stack is past CUDA's limit. It would assemble, and then fail at its launch as an "invalid
//! argument".

use std::collections::HashMap;

use crate::{Error, Result, ptx};

/// The most local memory that a thread can have, on every architecture.
pub(crate) const MOST_BYTES: u64 = 512 << 10;

#[derive(Default)]
struct Function<'a> {
    bytes: u64,
    calls: Vec<&'a str>,
}

pub(crate) fn check(module: &str) -> Result<()> {
    let mut functions = functions(module);
    for entry in ptx::entries(module) {
        let bytes = deepest(&mut functions, entry);
        if bytes > MOST_BYTES {
            let kernel = entry.rsplitn(3, '_').last().unwrap_or(entry);
            return Err(Error::Frame(kernel.to_owned(), bytes));
        }
    }
    Ok(())
}

/// The first name in `text`, which a result in brackets can precede.
fn name(text: &str) -> &str {
    let text = text.trim_start();
    let rest =
        text.strip_prefix('(').and_then(|rest| rest.split_once(')')).map_or(text, |parts| parts.1);
    rest.split([' ', ',', '(', ';']).find(|word| !word.is_empty()).unwrap_or_default()
}

fn functions(module: &str) -> HashMap<&str, Function<'_>> {
    let (mut functions, mut current) = (HashMap::<_, Function<'_>>::new(), "");
    for line in module.lines() {
        let header = || line.split_once(".func ").or_else(|| line.split_once(".entry "));
        if line.starts_with('.') {
            current = header().map_or(current, |(_, rest)| name(rest));
        } else if let Some(rest) = line.strip_prefix("\t.local ") {
            let bytes = rest.split(['[', ']']).nth(1).and_then(|bytes| bytes.parse::<u64>().ok());
            functions.entry(current).or_default().bytes += bytes.unwrap_or(0);
        } else if let Some(rest) = line.strip_prefix("\tcall") {
            functions.entry(current).or_default().calls.push(name(rest.trim_start_matches(".uni")));
        }
    }
    functions
}

/// The stack of `name` with its deepest calls, which then stands as its own. A recursion counts once.
fn deepest<'a>(functions: &mut HashMap<&'a str, Function<'a>>, name: &'a str) -> u64 {
    let Function { bytes, calls } = functions.remove(name).unwrap_or_default();
    let bytes =
        bytes + calls.into_iter().map(|callee| deepest(functions, callee)).max().unwrap_or(0);
    functions.insert(name, Function { bytes, calls: Vec::new() });
    bytes
}

#[cfg(test)]
mod tests {
    fn module(inner: u64) -> String {
        let frame = |bytes| format!("{{\n\t.local .align 4 .b8 \t__local_depot1[{bytes}];\n");
        let call = "\tcall.uni (retval0), inner, (param0);\n";
        format!(
            ".func  (.param .b32 func_retval0) inner(\n)\n{}{call}}}\n\
             .visible .entry deep_one_0a_direct(\n)\n{}{call}{call}}}\n",
            frame(inner),
            frame(1024)
        )
    }

    #[test]
    fn a_kernel_needs_its_own_frame_and_that_of_its_deepest_call() {
        super::check(&module(511 << 10)).unwrap();
        let error = super::check(&module((511 << 10) + 4)).unwrap_err().to_string();
        assert!(error.starts_with("kernel `deep_one` needs 524292 bytes"), "{error}");
    }
}
