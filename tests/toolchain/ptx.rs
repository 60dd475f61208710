//! The compiler keeps barriers, orderings and wide accesses as they were written.

use std::sync::LazyLock;

static PTX: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string(env!("WARPWIRE_PTX_SM_90")).unwrap());

/// The opcodes of a kernel in `tests/kernels/codegen.rs`.
fn opcodes(kernel: &str) -> Vec<&'static str> {
    let Some((_, rest)) = PTX.split_once(&format!(".entry {kernel}_")) else {
        panic!("`{kernel}` is not in the PTX, which starts: {:.300}", *PTX);
    };
    let body = rest.lines().skip_while(|line| *line != "{").take_while(|line| *line != "}");
    // A predicate can come first.
    body.filter_map(|line| line.split_whitespace().find(|word| !word.starts_with('@'))).collect()
}

fn starting_with(kernel: &str, prefixes: &[&str]) -> Vec<&'static str> {
    let wanted = |opcode: &&str| prefixes.iter().any(|prefix| opcode.starts_with(prefix));
    opcodes(kernel).into_iter().filter(wanted).collect()
}

#[test]
fn a_barrier_between_two_tests_of_one_condition_is_not_copied() {
    let barriers = |kernel| starting_with(kernel, &["bar.", "barrier."]);
    let one = ["bar.warp.sync", "barrier.sync"];
    assert_eq!(barriers("wide_copy"), one, "every kernel's prologue has one");
    assert_eq!(barriers("barrier_between_tests"), one.repeat(2));
}

#[test]
fn an_atomic_add_keeps_its_ordering_and_scope() {
    let mut atomics = starting_with("ordered_add", &["atom.", "red.", "fence.sc"]);
    // Every kernel counts its faulted threads in shared memory.
    atomics.retain(|opcode| *opcode != "red.shared.add.u32");
    assert_eq!(atomics, ["atom.acq_rel.sys.add.u64", "fence.sc.gpu;", "red.release.gpu.add.u64"]);
}

#[test]
fn a_16_byte_copy_is_one_load_and_one_store() {
    assert_eq!(
        starting_with("wide_copy", &["ld.v2", "ld.v4", "st.v2", "st.v4"]),
        ["ld.v4.b32", "st.v4.b32"]
    );
}

#[test]
fn every_remainder_is_a_call_of_the_exact_one() {
    let body = PTX.split(".entry functions_").nth(1).unwrap().split("\n}\n").next().unwrap();
    let calls = |bits| body.matches(&format!("warpwire_remainder_f{bits},")).count();
    assert_eq!([calls(32), calls(64)], [9, 1], "`functions_of` has that many");
    assert!(PTX.contains("warpwire_remainder_f32(\n") && PTX.contains("warpwire_remainder_f64(\n"));
}

#[test]
fn a_kernel_has_the_limits_that_its_constants_give() {
    let limits = |kernel| {
        let header = PTX
            .split(&format!(".entry {kernel}_"))
            .nth(1)
            .unwrap()
            .lines()
            .take_while(|line| *line != "{");
        Vec::from_iter(header.filter(|line| line.starts_with(".m")))
    };
    assert_eq!(limits("functions"), [".maxntid 128", ".minnctapersm 4"]);
    assert_eq!(limits("multiply_f16_48"), [".maxntid 96", ".minnctapersm 1"]);
}

#[test]
fn matrices_go_to_the_tensor_cores_and_floats_to_their_atomics() {
    let products = starting_with("multiply_bf16_32", &["mma."]);
    assert!(
        products.len() >= 3
            && products.iter().all(|one| one.ends_with("m16n8k16.row.col.f32.bf16.bf16.f32"))
    );
    let adds =
        starting_with("float_atomics", &["atom."]).into_iter().filter(|one| one.contains(".add."));
    assert_eq!(
        Vec::from_iter(adds),
        ["atom.relaxed.cta.add.f32", "atom.relaxed.gpu.add.f32", "atom.release.sys.add.f64"]
    );
}
