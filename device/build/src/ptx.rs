//! Adds to rustc's PTX what Rust cannot express.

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
    #[test]
    fn only_kernels_get_a_limit() {
        let ptx =
            ".visible .entry to_t8_0a_t256(\n\t.param .b8 p[8]\n)\n{\n}\n.func f_t64()\n{\n}\n";
        let limited = ptx.replacen(")\n{", ")\n.maxntid 256\n.minnctapersm 1\n{", 1);
        assert_eq!(super::with_thread_limits(ptx), limited);
    }
}
