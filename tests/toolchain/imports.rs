//! Imports go one way, as `docs/architecture.md` says.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::checkout::{CHECKOUT, files};

/// Each crate's folder, and those of ours that it may import. Any build script may use warpwire-build.
const MAY_IMPORT: &[(&str, &[&str])] = &[
    ("device/abi", &[]),
    ("device/simt", &[]),
    ("device/macros", &["device/build"]),
    ("device/build", &[]),
    ("device/gin", &["device/abi", "device/simt", "device/macros"]),
    ("device/ffi", &["device/abi", "device/gin"]),
    ("device/kernels", &["device/gin"]),
    ("gin-proxy/task", &["device/abi"]),
    ("gin-proxy/rdma", &["device/abi"]),
    ("gin-proxy/softnic", &["device/simt", "gin-proxy/task", "gin-proxy/rdma"]),
    ("gin-proxy", &["device/abi", "device/simt", "gin-proxy/task", "gin-proxy/rdma"]),
    ("host/bootstrap", &["device/abi", "gin-proxy/task"]),
    ("host/check", &["device/simt"]),
    ("host/runtime", &["device/*", "gin-proxy", "gin-proxy/*", "host/bootstrap", "host/check"]),
    ("host", &["device/*", "gin-proxy", "host/bootstrap", "host/runtime"]),
    ("benches/harness/kernels", &["device/gin"]),
    (
        "benches/harness",
        &["benches/harness/kernels", "device/kernels", "gin-proxy", "host", "host/runtime"],
    ),
    ("host/capi/common", &["host", "host/bootstrap", "host/runtime"]),
    ("host/capi", &["host", "host/bootstrap", "host/runtime", "host/capi/common"]),
    ("host/capi/nccl", &["host", "host/bootstrap", "host/runtime", "host/capi/common"]),
    ("host/cli", &["host", "benches/harness"]),
    ("python", &["device/simt", "gin-proxy/task", "host", "host/*"]),
    ("python/tests/kernels", &["device/gin"]),
    ("tests/manual", &["host", "device/gin"]),
    ("", &["device/gin"]),
];

fn folder(path: &Value) -> &str {
    let path = Path::new(path.as_str().unwrap()).strip_prefix(CHECKOUT).unwrap();
    path.to_str().unwrap().trim_end_matches("Cargo.toml").trim_end_matches('/')
}

#[test]
fn each_crate_depends_only_on_what_it_may() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]).current_dir(CHECKOUT);
    let metadata: Value = serde_json::from_slice(&cargo.output().unwrap().stdout).unwrap();

    let mut broken = Vec::new();
    for package in metadata["packages"].as_array().unwrap() {
        let user = folder(&package["manifest_path"]);
        let rule = MAY_IMPORT.iter().find(|(folder, _)| *folder == user);
        let (_, ours) = rule.unwrap_or_else(|| panic!("the crate in {user} has no rule"));
        for used in package["dependencies"].as_array().unwrap() {
            let (name, kind) = (used["name"].as_str().unwrap(), used["kind"].as_str());
            let allowed = match used.get("path").map(folder) {
                _ if kind == Some("dev") => true,
                Some("device/build") if kind == Some("build") => true,
                Some(folder) => ours.iter().any(|one| {
                    one.strip_suffix('*').map_or(*one == folder, |start| folder.starts_with(start))
                }),
                None if name == "cudarc" => user == "host/runtime",
                None => user != "device/abi",
            };
            if !allowed {
                broken.push(format!("{user} imports {name}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

/// `file: word`, for each Rust file under `start` that has one of `words` outside its comments.
fn uses(start: &str, words: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    for (path, text) in files(start) {
        if path.extension().is_some_and(|extension| extension == "rs") && path != Path::new(file!())
        {
            let code = || text.lines().filter(|line| !line.trim_start().starts_with("//"));
            let used = words.iter().filter(|word| code().any(|line| line.contains(**word)));
            found.extend(used.map(|word| format!("{}: {word}", path.display())));
        }
    }
    found
}

#[test]
fn only_simt_has_assembly_or_asks_for_its_target() {
    let found = uses("", &["asm!", "\"llvm.", "target_arch", "target_feature", "target_os"]);
    let (simt, others): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|place| place.starts_with("device/simt/"));
    assert!(!simt.is_empty(), "the search finds nothing");
    assert_eq!(others, [""; 0]);
}

#[test]
fn the_proxy_and_the_bootstrap_do_not_open_cuda() {
    for folder in ["gin-proxy", "host/bootstrap"] {
        assert_eq!(uses(folder, &["libcuda", "cudarc"]), [""; 0]);
    }
}

#[test]
fn the_librarys_kernels_use_the_public_device_api() {
    // The exceptions only show a call to the inspector, and word a timeout in `Rma`'s terms.
    let mut found = uses("device/kernels/src", &["::__", ".__"]);
    found.sort();
    assert_eq!(
        found,
        ["device/kernels/src/collectives/inspect.rs: .__", "device/kernels/src/rma.rs: .__"]
    );
}
