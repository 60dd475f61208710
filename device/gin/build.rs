//! Tells dependents where the device crates' source is, so that warpwire-build compiles the same
//! copies. Cargo hands such metadata to direct dependents only, so it is passed on from here.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=dir_device={}", env!("CARGO_MANIFEST_DIR"));
    for name in ["ABI", "SIMT", "MACROS"] {
        let dir = std::env::var(format!("DEP_WARPWIRE_{name}_DIR"))
            .expect("the build script of each device crate names its folder");
        println!("cargo::metadata=dir_{name}={dir}");
    }
}
