//! The library that NCCL loads. Each exported table translates its calls and delegates to
//! `genever-transport`; a later version reuses the adapters of those signatures that did not change.
//! It also exports Genever's C API, NVSHMEM's transport, and NCCL's own entry points for when it is preloaded.
//!
//! Every function in a table is `unsafe`, and relies on NCCL's API contract: a pointer is null or
//! valid for what its slot describes, and an object is not used after the call that closes it.

mod capi;
mod edge;
mod gin;
mod gpunetio;
mod group;
mod logger;
mod net;
mod nvshmem;
mod objects;
mod port;
mod preload;
mod process;
mod properties;
mod rma;
