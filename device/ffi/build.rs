//! Compiles the functions to PTX and to LLVM IR, for the wheel and the C package to carry.

fn main() {
    warpwire_build::compile_functions();
}
