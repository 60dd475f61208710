//! Holds the manual and the sources to the declarations in `host/runtime/src/settings/list.rs`.

use std::fs;
use std::path::Path;

use warpwire::{Communicator, ErrorKind, SettingSource, Settings};

use crate::checkout::{CHECKOUT, files};

const HEAD: &str = "| Variable | Type | Default | Meaning |\n|---|---|---|---|\n";

/// `WARPWIRE_TEST_BLESS=1` writes the table.
#[test]
fn the_manual_has_the_declared_table() {
    let rows = Settings::default()
        .iter()
        .map(|one| {
            let star = if one.shared { " *" } else { "" };
            format!("| `{}`{star} | {} | {} | {} |\n", one.name, one.kind, one.default, one.help)
        })
        .collect::<String>();
    let path = Path::new(CHECKOUT).join("docs/settings.md");
    let page = fs::read_to_string(&path).unwrap();
    let (prose, table) = page.split_once(HEAD).expect("the table's head");
    if std::env::var_os("WARPWIRE_TEST_BLESS").is_some() {
        return fs::write(path, [prose, HEAD, &rows].concat()).unwrap();
    }
    assert!(table == rows, "run this test with WARPWIRE_TEST_BLESS=1; the rows should be\n{rows}");
}

/// Its constants have the same prefix as the variables.
const C_HEADER: &str = include_str!("../../host/capi/include/warpwire.h");

fn undeclared(path: &Path, text: &str, found: &mut Vec<String>) {
    // Only whole names: a string, a word in backticks, or an assignment.
    for (at, _) in text.match_indices("WARPWIRE_") {
        let rest = &text[at..];
        let end = rest.find(|c: char| !matches!(c, 'A'..='Z' | '0'..='9' | '_')).unwrap_or(0);
        let name = &rest[..end];
        let is_variable = text[..at].ends_with(['"', '`', ' ', '\n'])
            && rest[end..].starts_with(['"', '`', '='])
            && !C_HEADER.contains(&format!("    {name},"))
            && !["WARPWIRE_", "WARPWIRE_NAME"].contains(&name)
            && !["WARPWIRE_TEST_", "WARPWIRE_PTX"].iter().any(|ours| name.starts_with(ours));
        if is_variable && Settings::default().get(name).is_err() {
            found.push(format!("{name} in {}", path.display()));
        }
    }
}

#[test]
fn every_variable_that_is_named_is_declared() {
    let mut found = Vec::new();
    let folders = [
        "benches/harness",
        "device",
        "gin-proxy",
        "host",
        "python",
        "docs",
        "examples",
        "README.md",
    ];
    for (path, text) in folders.into_iter().flat_map(files) {
        if path.iter().all(|part| part != "tests") {
            undeclared(&path, &text, &mut found);
        }
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn the_defaults_are_valid() {
    Settings::default().check().unwrap();
}

#[test]
fn a_builder_sets_by_name_and_the_communicator_remembers() {
    let builder = Communicator::builder().set("WARPWIRE_DEVICE", "cpu");
    let read = |comm: &Communicator| comm.settings().get("WARPWIRE_DEVICE");
    let device = builder.run_threads(1, read).unwrap().remove(0);
    assert_eq!((device.value.as_deref(), device.source), (Some("cpu"), SettingSource::Builder));
    assert!(builder.settings().to_string().contains("WARPWIRE_DEVICE=cpu (builder)\n"));

    for (name, value, words) in [
        ("WARPWIRE_SEAD", "1", "WARPWIRE_SEAD is no setting; the nearest is WARPWIRE_SEED"),
        ("WARPWIRE_RANK", "0", "a builder cannot set WARPWIRE_RANK"),
        ("WARPWIRE_TCP_SOCKETS", "0", "is `0`, from the builder: it can be 1 to 17"),
        ("WARPWIRE_TIMEOUT_MS", "NaN", "a deadline is above zero"),
    ] {
        let error = builder.clone().set(name, value).run_threads(1, read).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
}
