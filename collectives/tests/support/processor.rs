//! Where the collectives run, and the proof that they ran there.

use std::ffi::{c_char, c_int, c_void};

use genever_kernels::{Gpu, gpu_count};
use genever_transport::Space;

/// What `HARNESS_MEMORY` asks for. A test never falls back from one to another.
#[derive(Clone, Copy, Debug)]
pub enum Processor {
    Cpu,
    EmulatedGpu,
    Gpu,
}

impl Processor {
    pub fn chosen() -> Self {
        match std::env::var("HARNESS_MEMORY").as_deref() {
            Err(_) | Ok("host") => Self::Cpu,
            Ok("emulated-gpu") => Self::EmulatedGpu,
            Ok("gpu") => Self::Gpu,
            Ok(other) => panic!("HARNESS_MEMORY is {other:?}, not host, emulated-gpu or gpu"),
        }
    }

    /// The memory of a rank. Ranks take the GPUs in turn.
    pub fn space(self, rank: usize) -> Space {
        if let Self::Cpu = self {
            return Space::host();
        }
        let gpus = gpu_count().unwrap();
        assert!(gpus > 0, "HARNESS_MEMORY asks for the kernel, but no CUDA driver has a GPU");
        Space::gpu(Gpu::new(rank % gpus).unwrap()).unwrap()
    }

    /// How often this thread has launched the collective kernel. Only the emulated GPU counts that.
    pub fn launches(self) -> Option<u64> {
        const RTLD_LAZY: c_int = 1;
        unsafe extern "C" {
            fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
            fn dlsym(library: *mut c_void, name: *const c_char) -> Option<Launches>;
        }
        type Launches = unsafe extern "C" fn() -> u64;

        let Self::EmulatedGpu = self else { return None };
        // SAFETY: the arguments are C strings, and ci/emulated-cuda defines the function with this type.
        unsafe {
            let driver = dlopen(c"libcuda.so.1".as_ptr(), RTLD_LAZY);
            let launches = dlsym(driver, c"emulated_cuda_collective_launches".as_ptr());
            let launches = launches.expect("the CUDA driver is not ci/emulated-cuda");
            Some(launches())
        }
    }
}
