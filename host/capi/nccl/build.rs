//! Gives the library NCCL's soname.

fn main() {
    // Its threads outlive any `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2,-z,nodelete");
}
