//! The driver and the GPUs.

use anyhow::Result;
use genever_kernels::{DriverFacts, GpuFacts};

use super::finding::{Finding, State};
use super::system::System;

const DRIVER: &str = "driver";

pub fn findings(driver: &Result<Option<DriverFacts>>, system: &System) -> Vec<Finding> {
    let module = system.read("/sys/module/nvidia/version");
    let driver = match (driver, &module) {
        (Ok(Some(driver)), _) => driver,
        (Ok(None), None) => {
            let detail = "there is no NVIDIA driver or no GPU, so CPU threads play the kernels";
            return vec![State::Note.of(DRIVER, detail)];
        }
        (Ok(None), Some(module)) => {
            let detail = format!("Linux has NVIDIA's driver {module}, but no GPU is visible");
            return vec![State::Warning.of(DRIVER, detail).remedy(
                "check CUDA_VISIBLE_DEVICES and that the loader finds libcuda.so.1; give a container `--gpus all`",
            )];
        }
        (Err(error), _) => {
            return vec![State::Failed.of(DRIVER, format!("{error:#}")).remedy(
                "see that nvidia-smi works and shows CUDA 12.4 or later; GENEVER_MEMORY=host does without the GPU",
            )];
        }
    };
    let release = module.map(|module| format!("{module}, ")).unwrap_or_default();
    let cuda = format!("{release}for CUDA {}.{}", driver.cuda / 1000, driver.cuda % 1000 / 10);
    let mut found = vec![State::Ok.of(DRIVER, cuda)];
    found.extend(driver.gpus.iter().enumerate().map(|(index, facts)| gpu(index, facts)));
    found.push(green_contexts(driver));
    found
}

pub fn is_usable(facts: &GpuFacts) -> bool {
    gpu(0, facts).state != State::Failed
}

fn gpu(index: usize, facts: &GpuFacts) -> Finding {
    let GpuFacts { name, capability: (major, minor), pci_address, .. } = facts;
    let say = |state: State, what: &str| {
        let detail = format!("{name} at {pci_address}, compute capability {major}.{minor}, {what}");
        state.of(format!("GPU {index}"), detail)
    };
    if *major < 8 {
        say(State::Failed, "and Genever needs 8.0 or later")
            .remedy("leave it out of CUDA_VISIBLE_DEVICES")
    } else if !facts.virtual_memory {
        say(State::Failed, "has no virtual memory management, from which windows come")
            .remedy("on a virtual GPU, enable unified memory for the guest")
    } else if !facts.gpu_direct {
        say(State::Warning, "reports no GPUDirect RDMA, so NCCL 2.29.7 and later refuse GIN").remedy(
            "use NCCL 2.28.9 for GIN; the net table, Genever's device API and its collectives work with any",
        )
    } else {
        say(State::Ok, "with the GPUDirect RDMA that NCCL requires for GIN")
    }
}

fn green_contexts(driver: &DriverFacts) -> Finding {
    const TOPIC: &str = "green contexts";
    if driver.green_contexts {
        return State::Ok.of(TOPIC, "GENEVER_SMS can reserve SMs for Genever's kernels");
    }
    State::Note
        .of(TOPIC, "the driver has none, so GENEVER_SMS gets only a high-priority stream")
        .remedy("install a driver for CUDA 12.5 or later")
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn hopper(pci_address: &str) -> GpuFacts {
        GpuFacts {
            name: "H100".to_owned(),
            capability: (9, 0),
            pci_address: pci_address.to_owned(),
            virtual_memory: true,
            gpu_direct: true,
            dma_buf: true,
            exclusive: false,
        }
    }

    #[test]
    fn each_gpu_is_judged_by_itself() {
        let good = hopper("0000:1b:00.0");
        let gpus = vec![
            GpuFacts { capability: (7, 5), ..good.clone() },
            GpuFacts { virtual_memory: false, ..good.clone() },
            GpuFacts { gpu_direct: false, ..good.clone() },
            good,
        ];
        let (system, _folder) = System::with(&[("/sys/module/nvidia/version", "580.65\n")]);
        let driver = DriverFacts { cuda: 12_040, green_contexts: false, gpus };
        let found = findings(&Ok(Some(driver)), &system);
        assert_eq!(found[0].detail, "580.65, for CUDA 12.4");
        let states: Vec<_> = found[1..].iter().map(|finding| finding.state).collect();
        assert_eq!(states, [State::Failed, State::Failed, State::Warning, State::Ok, State::Note]);
        assert_eq!(findings(&Ok(None), &system)[0].state, State::Warning, "a hidden GPU");
    }
}
