//! Keeps the library loaded once it is.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The MPI holds callbacks into it until the process ends.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
