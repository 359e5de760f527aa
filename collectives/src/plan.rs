//! All that a runner needs for one call.

use genever_transport::{Buffer, Group, Result, Window};
use zerocopy::IntoBytes;

use crate::Call;
use crate::geometry::{Geometry, Scratch};
use crate::schedule::{Program, Schedule};

/// The address at which this rank can store to each rank's part of a window, or 0.
#[derive(Debug)]
pub struct Mapping {
    pub addresses: Vec<u64>,
    /// A copy for kernels.
    table: Buffer,
}

impl Mapping {
    /// Maps the parts of this host's ranks if `is_wanted`, which must be the same on all ranks. Every rank
    /// must call this.
    pub fn new(group: &Group, window: &Window, is_wanted: bool) -> Result<Self> {
        if is_wanted {
            group.map_window(window)?;
        }
        let address = |peer| group.store_address(window, peer).unwrap_or(0);
        let addresses: Vec<_> = (0..group.ranks()).map(address).collect();
        let table = group.space().allocate_private(addresses.as_bytes().len())?;
        table.write(0, addresses.as_bytes())?;
        Ok(Self { addresses, table })
    }

    pub fn has(&self, rank: u32) -> bool {
        self.addresses[rank as usize] != 0
    }

    pub fn table_address(&self) -> u64 {
        self.table.address()
    }
}

/// The input, the output or the scratch memory of a call.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    /// Where part 0 is. In a buffer that holds only this rank's part, that lies before the buffer.
    pub base: u64,
    pub window: Option<InWindow<'a>>,
}

#[derive(Clone, Copy)]
pub struct InWindow<'a> {
    pub window: &'a Window,
    /// The offset of `base` in the window. It wraps around if `base` lies before the window.
    pub offset: u64,
    pub mapping: &'a Mapping,
}

pub struct Plan<'a> {
    pub call: &'a Call,
    pub schedule: Schedule,
    pub program: &'a Program,
    pub geometry: Geometry,
    pub scratch: Scratch,
    /// The input, the output and the main window of scratch memory.
    pub regions: [Region<'a>; 3],
    /// The window of the queue slots.
    pub queue_region: Region<'a>,
}
