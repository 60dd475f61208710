//! Compiles the kernels to PTX.

fn main() {
    warpwire_build::compile();
}
