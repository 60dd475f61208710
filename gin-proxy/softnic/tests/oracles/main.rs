//! Our layouts, against headers that we did not write: rdma-core's `mlx5dv.h` and the kernel's
//! `mlx5_ifc.h`. Each test compiles a C program with them.

mod commands;
mod requests;

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Where `scripts/setup.sh` unpacks both.
fn headers() -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools/mlx5-headers");
    for header in ["infiniband/mlx5dv.h", "linux/mlx5/mlx5_ifc.h"] {
        assert!(
            folder.join(header).exists(),
            "{header} is missing; `scripts/test rust` fetches it"
        );
    }
    folder
}

/// What a C program prints when it is given `input`.
fn run(source: &str, input: &[u8]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let (file, program) = (folder.path().join("oracle.c"), folder.path().join("oracle"));
    std::fs::write(&file, source).unwrap();
    let mut compile = Command::new("cc");
    let compiled = compile.arg("-I").arg(headers()).arg(&file).arg("-o").arg(&program).output();
    let compiled = compiled.expect("a C compiler");
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
    let output = Command::new(program).stdin(stdin).output().unwrap();
    assert!(output.status.success());
    output.stdout
}

/// The values of C expressions.
fn evaluate(prelude: &str, expressions: &[String]) -> Vec<usize> {
    let list = expressions.join(",\n");
    let source = format!(
        "#include <stddef.h>\n#include <stdio.h>\n{prelude}\n\
         int main(void) {{ size_t all[] = {{ {list} }}; return fwrite(all, sizeof all, 1, stdout) != 1; }}"
    );
    let values: Vec<_> =
        run(&source, &[]).as_chunks().0.iter().map(|value| usize::from_ne_bytes(*value)).collect();
    assert!(!values.is_empty() && values.len() == expressions.len());
    values
}

/// Asserts that each C expression has its value.
fn assert_values(prelude: &str, expected: impl IntoIterator<Item = (String, usize)>) {
    let (expressions, ours): (Vec<_>, Vec<_>) = expected.into_iter().unzip();
    for ((expression, ours), theirs) in
        expressions.iter().zip(ours).zip(evaluate(prelude, &expressions))
    {
        assert_eq!(ours, theirs, "{expression}");
    }
}

fn kernel_header(name: &str) -> String {
    std::fs::read_to_string(headers().join("linux/mlx5").join(name)).unwrap()
}

/// The expression that defines one of the kernel's constants. Of its headers, only `mlx5_ifc.h`
/// compiles outside it.
fn kernel_constant(name: &str) -> String {
    let text = ["mlx5_ifc.h", "device.h", "qp.h"].map(kernel_header).concat();
    let mut definitions = text.lines().filter_map(|line| line.split_once('='));
    let (_, value) = definitions.find(|(left, _)| left.trim() == name).expect(name);
    format!("/* {name} */ ({})", value.split(',').next().unwrap())
}
