//! Scenarios that drive the built library through its exported tables, with a process for each rank.
//! `genever_harness::tables` lists the variables that choose links and memory.

mod backlog;
mod bad_requests;
mod edge;
mod life_cycle;
mod linger;
mod net;
mod operations;
mod peers;
mod queues;
mod rma;
mod rma_v17;
mod segments;
mod strides;
mod support;
mod versions;
mod without_sms;
mod words;
