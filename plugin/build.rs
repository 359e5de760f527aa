//! Link options of the library.

fn main() {
    // NCCL unloads the library after its last communicator. If the application has leaked one, our
    // threads still run, and their code must stay mapped. So must the exit handler's, which the C
    // library cannot forget.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
