//! Gives the library its soname.

fn main() {
    // Its threads outlive any `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libwarpwire.so.0,-z,nodelete");
}
