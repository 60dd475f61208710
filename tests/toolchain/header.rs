//! The numbers and structs in the header of the C functions are Rust's.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::mem::offset_of;
use std::process::Command;

use warpwire_abi::foreign::{ForeignComm, ForeignView, Shape, Site};
use warpwire_abi::{Layout, SignalWords, VERSION};
use warpwire_ffi::flags;

const HEADER: &str = include_str!("../../device/ffi/include/warpwire/functions.h");

#[test]
fn every_number_is_rusts() {
    let numbers = HEADER.lines().filter_map(|line| {
        let (name, value) = line.strip_prefix("#define WARPWIRE_")?.split_once(' ')?;
        value.starts_with(|first: char| first.is_ascii_digit()).then(|| (name, value.to_owned()))
    });
    let expected = [
        ("DEVICE_VERSION", VERSION.into()),
        ("SIGNAL", flags::SIGNAL),
        ("WEAK", flags::WEAK),
        ("COUNTER", flags::COUNTER),
        ("FROM_PEER", flags::FROM_PEER),
        ("WORLD", flags::WORLD),
        ("DIRECT", flags::DIRECT),
        ("RAIL", flags::RAIL),
        ("FLOAT", flags::FLOAT),
        ("HALF", flags::HALF),
        ("BFLOAT", flags::BFLOAT),
        ("FETCH_ADD", flags::FETCH_ADD),
        ("SWAP", flags::SWAP),
        ("COMPARE_SWAP", flags::COMPARE_SWAP),
        ("LESS", flags::LESS),
        ("EQUAL", flags::EQUAL),
        ("GREATER", flags::GREATER),
        ("ARRIVE", flags::ARRIVE),
        ("WAIT", flags::WAIT),
        ("NETWORK_BIT", Shape::NETWORK.ilog2().into()),
        ("INSPECTED_BIT", Shape::INSPECTED.ilog2().into()),
        ("POISON_AT", Layout::POISON.into()),
        ("SIGNAL_BYTES", Layout::LINE.into()),
        ("SHADOW_AT", offset_of!(SignalWords, shadow) as u64),
    ];
    let expected = expected.map(|(name, value)| (name, value.to_string()));
    assert_eq!(BTreeMap::from_iter(numbers), BTreeMap::from(expected));
    assert_eq!(offset_of!(SignalWords, direct), 0, "the inline code adds to a signal's first word");
}

#[test]
fn the_symbols_have_rusts_version() {
    let expected = format!("#define WARPWIRE_FUNCTION(name) warpwire{VERSION}_##name");
    assert!(HEADER.lines().any(|line| line == expected), "the header lacks: {expected}");
}

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

#[test]
fn a_c_compiler_lays_the_structs_out_as_rust_does() {
    let mut source = format!("#include <stddef.h>\n{HEADER}");
    let mut expect = |what: String, value: usize| {
        writeln!(source, "_Static_assert({what} == {value}, \"{what} is {value} in Rust\");")
            .unwrap();
    };
    macro_rules! same {
        ($c:ident, $rust:ty, $($field:ident: $($path:tt).+),*) => {
            let name = stringify!($c);
            expect(format!("sizeof({name})"), size_of::<$rust>());
            expect(format!("_Alignof({name})"), align_of::<$rust>());
            $(
                let (field, size) = (stringify!($field), size_of_field(|one: &$rust| &one.$($path).+));
                expect(format!("offsetof({name}, {field})"), offset_of!($rust, $($path).+));
                expect(format!("sizeof((({name} *)0)->{field})"), size);
            )*
        };
    }
    same! {
        warpwire_device_comm_t, ForeignComm,
        resources: resources, shape0: shape.0, shape1: shape.1, timeout_ns: timeout_ns, rank: rank, size: size,
        contexts: contexts, signals: signals, peers_at: peers_at, signals_at: signals_at
    }
    same! { warpwire_device_view_t, ForeignView, table: table, start: start, local: local, len: len, common: common }
    same! { warpwire_site_t, Site, kernel: kernel, file: file, line: line }

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("layouts.c");
    fs::write(&file, source).unwrap();
    // Rust links with `cc`, so it is there.
    let output = Command::new("cc").args(["-std=c11", "-fsyntax-only"]).arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
