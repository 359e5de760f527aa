//! Which ranks share a host, and whose memory they map. Each rank is a process, on the links of
//! `HARNESS_LINKS` and the memory of `HARNESS_MEMORY`.

mod gpus;
mod hosts;
mod peers;
mod support;
mod windows;
