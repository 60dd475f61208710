//! Compiles the kernels of `src/lib.rs` to PTX.

fn main() {
    warpwire_build::compile();
}
