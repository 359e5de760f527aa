//! Packet ports, through which kernels receive and send UDP datagrams and Ethernet frames.
//!
//! A [`Port`] has one or more queues. Each has a socket, two rings of fixed strides, and a CPU thread that moves
//! packets between them. Kernels use the rings through `genever.cuh`. On host memory, CPU threads use them
//! through a [`Queue`].
//!
//! ```
//! use std::time::Duration;
//! use genever_packets::{Port, PortOptions, Space};
//!
//! let port = Port::open(&Space::host(), &PortOptions::udp("127.0.0.1:0".parse()?))?;
//! std::net::UdpSocket::bind("127.0.0.1:0")?.send_to(b"hello", port.address().unwrap())?;
//!
//! let batch = port.queue(0)?.receive(1, 64, Duration::from_secs(10))?.expect("the port is not aborted");
//! assert_eq!(batch.iter().map(|packet| packet.bytes()).collect::<Vec<_>>(), [b"hello"]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod counters;
mod filter;
mod frames;
mod idle;
mod inbox;
mod memory;
mod options;
mod outbox;
mod port;
mod queue;
mod socket;
mod udp;
mod upload;
mod worker;

pub use genever_kernels::port::Handle as DeviceHandle;
pub use genever_telemetry::status::PacketCounts;
pub use genever_transport::{Error, Result, Space};
pub use options::PortOptions;
pub use port::Port;
pub use queue::{Batch, Packet, Queue};
