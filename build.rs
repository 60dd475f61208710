//! Compiles the kernels of the examples and tests to PTX.

fn main() {
    warpwire_build::compile();
}
