//! Link options of the library.

fn main() {
    // NCCL unloads the library after its last communicator. If the application has leaked one, our
    // threads still run, and their code must stay mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
