//! A lane: the connections that one thread drives, with its staging memory and its mover.

use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::mover::Mover;
use crate::error::Result;
use crate::group::Member;
use crate::stream::{Connection, Staging, Tools};
use crate::threads::Poller;
use crate::window::WindowTable;

#[derive(Debug)]
pub(super) struct Lane {
    pub mover: Mover,
    staging: Staging,
    connections: Slab<Connection>,
    poller: Arc<Poller>,
}

impl Lane {
    pub fn new(mover: Mover, staging: Staging, poller: Arc<Poller>) -> Self {
        Self { mover, staging, connections: Slab::new(), poller }
    }

    pub fn adopt(&mut self, mut connection: Connection) -> Result<()> {
        for (_, earlier) in &mut self.connections {
            if earlier.is_resumed_by(&connection) {
                return earlier.resume(connection);
            }
        }
        let entry = self.connections.vacant_entry();
        connection.watch(&self.poller, entry.key())?;
        entry.insert(connection);
        Ok(())
    }

    /// Gives each connection one turn. Returns whether anything moved or waits for the GPU.
    pub fn poll(&mut self, windows: &WindowTable) -> Result<bool> {
        if self.connections.is_empty() {
            return Ok(self.mover.commit());
        }
        self.poller.collect(|key| self.connections.get_mut(key).map_or((), Connection::signal));
        // Read first: if the GPU finishes during the pass, another pass must follow.
        let mut moved = self.mover.reached() != self.mover.ticket();
        let mut tools = Tools { mover: &mut self.mover, staging: &mut self.staging, windows };
        for (_, connection) in &mut self.connections {
            moved |= connection.poll(&mut tools)?;
        }
        self.remove(Connection::is_finished)?;
        Ok(self.mover.commit() || moved)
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
        while self.connections.iter_mut().any(owes) && Instant::now() < due {
            self.poll(windows)?;
        }
        Ok(())
    }

    /// Closes a group's connections.
    pub fn close(&mut self, member: Member) -> Result<()> {
        self.remove(|connection| connection.member() == member)
    }

    fn remove(&mut self, unwanted: impl Fn(&mut Connection) -> bool) -> Result<()> {
        let pick =
            |(key, connection): (usize, &mut Connection)| unwanted(connection).then_some(key);
        while let Some(key) = self.connections.iter_mut().find_map(pick) {
            self.mover.wait(self.mover.ticket())?;
            self.connections.remove(key).dispose(&self.poller, &mut self.staging);
        }
        Ok(())
    }
}
