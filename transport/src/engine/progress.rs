//! A progress thread's connections, with its staging memory and its copy queue.

use std::sync::Arc;
use std::time::Instant;

use crossbeam_queue::SegQueue;
use parking_lot::Mutex;
use slab::Slab;

use super::CopyQueue;
use super::stream::{Connection, Resources, Staging};
use crate::error::Result;
use crate::ranks::Member;
use crate::runtime::{Interest, Poller, Subscription};
use crate::window::WindowTable;

/// One of the engine's threads. Number 0 is the dispatcher, and the others are the stream threads.
#[derive(Debug)]
pub(super) struct ProgressThread {
    pub connections: Mutex<Connections>,
    pub poller: Arc<Poller>,
    arrivals: Arc<SegQueue<Connection>>,
}

impl ProgressThread {
    pub fn new(copy_queue: CopyQueue, staging: Staging, poller: Arc<Poller>) -> Self {
        let arrivals = Arc::<SegQueue<_>>::default();
        let connections = Connections {
            copy_queue,
            staging,
            open: Slab::new(),
            arrivals: arrivals.clone(),
            poller: poller.clone(),
        };
        Self { connections: Mutex::new(connections), poller, arrivals }
    }

    /// Gives the thread a connection that a peer has opened. This takes no lock, since the thread may hold
    /// its own while it waits for the GPU.
    pub fn hand_over(&self, connection: Connection) {
        self.arrivals.push(connection);
        self.poller.wake();
    }
}

#[derive(Debug)]
pub(super) struct Connections {
    pub copy_queue: CopyQueue,
    staging: Staging,
    open: Slab<Connection>,
    arrivals: Arc<SegQueue<Connection>>,
    poller: Arc<Poller>,
}

impl Connections {
    pub fn adopt(&mut self, mut connection: Connection) -> Result<()> {
        for (_, earlier) in &mut self.open {
            if earlier.is_resumed_by(&connection) {
                return earlier.resume(connection);
            }
        }
        let entry = self.open.vacant_entry();
        connection.subscribe(Subscription::new(&self.poller, entry.key(), Interest::Changes))?;
        entry.insert(connection);
        Ok(())
    }

    #[cold]
    fn adopt_arrivals(&mut self) {
        while let Some(connection) = self.arrivals.pop() {
            // The peer sees the connection close.
            if let Err(error) = self.adopt(connection) {
                tracing::warn!("a peer's connection is lost: {error}");
            }
        }
    }

    /// Gives each connection one turn. Returns whether anything moved or waits for the GPU.
    pub fn poll(&mut self, windows: &WindowTable) -> Result<bool> {
        if !self.arrivals.is_empty() {
            self.adopt_arrivals();
        }
        if self.open.is_empty() {
            return Ok(self.copy_queue.commit());
        }
        self.poller.collect(|key| self.open.get_mut(key).map_or((), Connection::signal));
        // This is read first, so that another pass follows if the GPU finishes during this one.
        let mut moved = self.copy_queue.reached() != self.copy_queue.ticket();
        let mut resources =
            Resources { copy_queue: &mut self.copy_queue, staging: &mut self.staging, windows };
        for (_, connection) in &mut self.open {
            moved |= connection.poll(&mut resources)?;
        }
        self.remove(Connection::is_finished)?;
        Ok(self.copy_queue.commit() || moved)
    }

    /// Acknowledges what has been applied for a group: its sender may be waiting for that, though this
    /// rank has all that it needs.
    pub fn acknowledge(
        &mut self,
        member: Member,
        windows: &WindowTable,
        due: Instant,
    ) -> Result<()> {
        let owes = |(_, connection): (_, &mut Connection)| {
            connection.member() == member && connection.owes_reply()
        };
        while self.open.iter_mut().any(owes) && Instant::now() < due {
            self.poll(windows)?;
        }
        Ok(())
    }

    /// Closes a group's connections.
    pub fn close(&mut self, member: Member) -> Result<()> {
        self.adopt_arrivals();
        self.remove(|connection| connection.member() == member)
    }

    fn remove(&mut self, unwanted: impl Fn(&mut Connection) -> bool) -> Result<()> {
        let pick =
            |(key, connection): (usize, &mut Connection)| unwanted(connection).then_some(key);
        while let Some(key) = self.open.iter_mut().find_map(pick) {
            self.copy_queue.wait(self.copy_queue.ticket())?;
            self.open.remove(key).dispose(&mut self.staging);
        }
        Ok(())
    }
}
