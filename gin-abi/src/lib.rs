//! Layouts that NCCL and a ConnectX define: plugin tables, the structures that NCCL's GDA-KI device
//! code reads, and mlx5 work requests and completions. Nothing here has behaviour.
//!
//! [`nvshmem`] and [`ibgda`] have the same for NVSHMEM.
//!
//! `ci/check-layouts` compares the device layouts with the headers of every supported release.

#![no_std]

pub mod device;
pub mod gin;
pub mod ibgda;
pub mod mlx5;
pub mod nccl;
pub mod net;
pub mod nvshmem;
pub mod rma;
