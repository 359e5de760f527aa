//! The peers' parts that a group has mapped for plain loads and stores.
//!
//! No backend knows these mappings, so queues and their atomics work as they would without them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::share::Mapped;
use crate::bootstrap::Bootstrap;
use crate::socket::{Handle, Hello, Purpose};

/// One peer's part of a window.
pub(crate) struct StoreMapping {
    pub peer: usize,
    pub handle: Handle,
    /// The owner's key.
    pub key: u32,
    /// Where the part starts. It is `None` once the owner has revoked the part.
    pub address: Option<u64>,
    /// It is `None` if the window holds the mapping for the engine. A revoked part stays mapped, since a
    /// kernel that still stores there would otherwise fault.
    pub _memory: Option<Mapped>,
}

/// A group's mappings, by this rank's key of their window. The lock is never held during a call to the driver.
#[derive(Default)]
pub(crate) struct StoreTable(Mutex<HashMap<u32, Vec<StoreMapping>>>);

impl StoreTable {
    /// Returns an empty table, from which peers can revoke their parts. The control thread serves that.
    pub fn new(bootstrap: &Bootstrap) -> Arc<Self> {
        let table = Arc::new(Self::default());
        let theirs = table.clone();
        bootstrap.accept(Purpose::RevokeStores, move |notice| {
            let Hello { from, number, .. } = notice.hello;
            theirs.revoke(from.get() as usize, number.get());
        });
        table
    }

    pub fn contains(&self, key: u32) -> bool {
        self.0.lock().contains_key(&key)
    }

    pub fn insert(&self, key: u32, mappings: Vec<StoreMapping>) {
        self.0.lock().insert(key, mappings);
    }

    /// Takes a window's mappings out. Dropping them unmaps the memory.
    pub fn remove(&self, key: u32) -> Vec<StoreMapping> {
        self.0.lock().remove(&key).unwrap_or_default()
    }

    pub fn address(&self, key: u32, peer: usize) -> Option<u64> {
        self.0.lock().get(&key)?.iter().find(|mapping| mapping.peer == peer)?.address
    }

    fn revoke(&self, peer: usize, owners_key: u32) {
        for mapping in self.0.lock().values_mut().flatten() {
            if (mapping.peer, mapping.key) == (peer, owners_key) {
                mapping.address = None;
            }
        }
    }
}
