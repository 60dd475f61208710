//! Tells dependents where this crate's source is, so that warpwire-build compiles the same copy.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
}
