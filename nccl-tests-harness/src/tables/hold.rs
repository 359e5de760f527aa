//! Holding the emulated GPU back.

use std::path::PathBuf;

/// While it lives, some of the emulated GPU's work does not happen. The job must have
/// `EMULATED_CUDA_HOLD` set to a folder.
pub struct Hold(PathBuf);

impl Hold {
    /// A folder that jobs can share if their ranks only hold their own kernels.
    pub fn folder() -> PathBuf {
        std::env::temp_dir()
    }

    /// No kernel of this rank starts.
    pub fn own_kernels() -> Self {
        Self::new(&format!("kernels.{}", std::process::id()))
    }

    /// Holds back the `kernels` or the `copies` of all ranks.
    pub fn new(what: &str) -> Self {
        let file = PathBuf::from(std::env::var_os("EMULATED_CUDA_HOLD").unwrap()).join(what);
        std::fs::write(&file, "").unwrap();
        Self(file)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        std::fs::remove_file(&self.0).unwrap();
    }
}
