//! Layouts that NCCL and a ConnectX define: plugin tables, the structures that NCCL's GDA-KI device
//! code reads, and mlx5 work requests and completions. Nothing here has behaviour.
//!
//! `ci/check-layouts` compares the device layouts with the headers of every supported NCCL release.

#![no_std]

pub mod device;
pub mod gin;
pub mod mlx5;
pub mod nccl;
pub mod net;
pub mod rma;
