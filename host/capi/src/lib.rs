//! `libwarpwire`: the host crate for C. `include/warpwire.h` is generated from these sources.
#![allow(non_camel_case_types, reason = "the names are the header's")]
#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "the comments are the header's, and say what C needs"
)]
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "an entry point is unsafe as a whole: its caller keeps to what the header says of each pointer"
)]

// Each module imports only those before it. The header has this order too.
pub mod status;

pub mod comm;

pub mod lifecycle;

pub mod params;

pub mod stream;

pub mod window;

pub mod devcomm;

pub mod foreign;

pub mod rma;

pub mod collectives;

#[cfg(test)]
mod tests {
    /// `WARPWIRE_TEST_BLESS=1` writes it.
    #[test]
    fn the_header_is_what_the_sources_give() {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
        let bindings =
            cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
        let (mut wanted, path) = (Vec::new(), folder.join("include/warpwire.h"));
        bindings.generate().unwrap().write(&mut wanted);
        if std::env::var_os("WARPWIRE_TEST_BLESS").is_some() {
            std::fs::write(&path, &wanted).unwrap();
        }
        assert!(std::fs::read(path).unwrap() == wanted, "run this test with WARPWIRE_TEST_BLESS=1");
    }
}
