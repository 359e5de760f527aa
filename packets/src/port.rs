//! Opening, watching and closing a port.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use genever_fork::Process;
use genever_telemetry::status::PortQueue;
use genever_telemetry::{Watch, watch_port};
use rustix::event::{EventfdFlags, eventfd};

use crate::counters::Counters;
use crate::memory::Memory;
use crate::socket::{CountedSocket, failed};
use crate::udp::Datagrams;
use crate::worker::{Shared, Source};
use crate::{
    DeviceHandle, Error, PacketCounts, PortOptions, Queue, Result, Space, frames, udp, upload,
};

/// An open packet port. Dropping it sends what is left in its send rings, and closes it. No kernel may still
/// use it then.
pub struct Port {
    shared: Arc<Shared>,
    address: Option<SocketAddr>,
    socket_bytes: usize,
    threads: Vec<JoinHandle<()>>,
    process: Process,
    _watch: Watch,
}

impl Port {
    /// Opens a port whose rings lie in `space`. On a GPU this allocates memory, and so may wait for running
    /// kernels.
    pub fn open(space: &Space, options: &PortOptions) -> Result<Self> {
        options.check()?;
        // The memory comes first, so that no packet waits or is dropped while it is allocated.
        let memory = Memory::new(space, options)?;
        let mut uploaders = upload::uploaders(space, options.queues)?.into_iter();

        let interface = options.interface.as_deref().unwrap_or_default();
        let (mut address, mut socket_bytes) = (None, options.socket_bytes);
        let (sockets, sources): (Vec<_>, Vec<_>) = if let Some(wanted) = options.address {
            let bound = udp::bind(wanted, options)?;
            address = Some(bound.address);
            socket_bytes = bound.socket_bytes;
            let source = || Source::Udp(Box::new(Datagrams::new(options)));
            bound.sockets.into_iter().map(|socket| (socket, source())).unzip()
        } else {
            let queues = frames::bind(interface, options)?;
            queues.into_iter().map(|(socket, ring)| (socket, Source::Frames(ring))).unzip()
        };
        let queue =
            |socket| Ok((CountedSocket::new(socket, address.is_some())?, Counters::default()));
        let shared = Arc::new(Shared {
            name: address.map_or(interface.to_owned(), |address| address.to_string()),
            memory,
            queues: sockets.into_iter().map(queue).collect::<Result<_>>()?,
            fault: OnceLock::new(),
            is_closing: false.into(),
            closing: eventfd(0, EventfdFlags::CLOEXEC).map_err(failed("making an eventfd"))?,
        });

        let mut port = Self {
            _watch: watch(shared.clone()),
            shared,
            address,
            socket_bytes,
            threads: Vec::new(),
            process: Process::current(),
        };
        for (queue, source) in sources.into_iter().enumerate() {
            let (shared, uploader) = (port.shared.clone(), uploaders.next());
            let builder = std::thread::Builder::new().name("genever-port".to_owned());
            let thread = builder.spawn(move || shared.serve(queue, source, uploader));
            port.threads.push(thread.map_err(failed("starting thread genever-port"))?);
        }
        Ok(port)
    }

    /// The UDP address that is bound, with the number that Linux chose for port 0.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// The buffer that each queue's socket has, which the system's limit may have cut.
    pub fn socket_bytes(&self) -> usize {
        self.socket_bytes
    }

    /// What kernels receive. It is valid as long as the port. Fails on host memory.
    pub fn device_handle(&self) -> Result<DeviceHandle> {
        if self.shared()?.memory.queues[0].on_gpu.is_none() {
            let text = "kernels cannot use it, since there is no GPU or GENEVER_MEMORY=host";
            return Err(self.shared.named(Error::Usage(text.to_owned())));
        }
        Ok(self.shared.memory.handle)
    }

    /// One of the queues, for CPU threads. Fails on a GPU, where only kernels reach the rings.
    pub fn queue(&self, number: u32) -> Result<Queue<'_>> {
        Queue::new(self.shared()?, number)
    }

    /// What one queue has done, if there is such a queue.
    pub fn queue_counts(&self, number: u32) -> Option<PacketCounts> {
        let (socket, counters) = self.shared().ok()?.queues.get(number as usize)?;
        Some(counters.read(socket.drops()))
    }

    /// What all queues have done.
    pub fn counts(&self) -> PacketCounts {
        (0..).map_while(|number| self.queue_counts(number)).sum()
    }

    /// Returns the first failure of the port, or of an operation on it. An abort is no failure.
    pub fn check(&self) -> Result<()> {
        self.shared()?.check()
    }

    /// Ends every receive and send, now and later. This is how a resident kernel is stopped.
    pub fn abort(&self) {
        if let Ok(shared) = self.shared() {
            shared.memory.abort();
        }
    }

    fn shared(&self) -> Result<&Shared> {
        if !self.process.is_current() {
            return Err(Error::Usage("a forked process cannot use its parent's port".to_owned()));
        }
        Ok(&self.shared)
    }
}

fn watch(shared: Arc<Shared>) -> Watch {
    static PORTS: AtomicU32 = AtomicU32::new(0);
    let id = PORTS.fetch_add(1, Ordering::Relaxed) + 1;
    watch_port(move || {
        let status = |((socket, counters), number): (&(CountedSocket, Counters), u32)| {
            let mut queue = PortQueue::default();
            queue.id = id;
            queue.port.clone_from(&shared.name);
            queue.queue = number;
            queue.counts = counters.read(socket.drops());
            queue.last_error = counters.last_error();
            queue
        };
        shared.queues.iter().zip(0..).map(status).collect()
    })
}

impl Drop for Port {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The threads and the memory belong to the parent.
            return std::mem::forget((std::mem::take(&mut self.threads), self.shared.clone()));
        }
        self.shared.is_closing.store(true, Ordering::Release);
        // This is the only write, so the eventfd has room for it.
        let _ = rustix::io::write(&self.shared.closing, &1u64.to_ne_bytes());
        for thread in self.threads.drain(..) {
            // The thread catches its own panics.
            let _ = thread.join();
        }
        let PacketCounts {
            received,
            truncated,
            dropped_ring,
            dropped_socket,
            sent,
            send_errors,
            ..
        } = self.counts();
        tracing::info!(
            "port {} received {received} packets, {truncated} of them truncated, dropped {dropped_ring} at a full \
             ring and {dropped_socket} at a socket, sent {sent} and failed to send {send_errors}",
            self.shared.name
        );
    }
}

impl std::fmt::Debug for Port {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Port({})", self.shared.name)
    }
}
