//! Compiles the kernels for the GPU. A process loads those that it uses.

fn main() {
    warpwire_build::Build::new().load_on_demand().compile();
}
