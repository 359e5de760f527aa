//! The card's UARs (user access regions), which hold its doorbell registers, mapped for those who post.

use std::sync::Arc;

use genever_kernels::MappedRegister;
use genever_mlx5::{Hca, Uar, UarKind};

use crate::error::{Error, Result};
use crate::memory::{Buffer, Space};
use crate::queue::DoorbellMode;

/// How many UARs of one kind a group has. A card has few, and any number of queues can share one.
const REGISTERS: usize = 4;
/// Each BlueFlame lock word has a cache line of its own.
const STATE_BYTES: usize = 128;

/// A few UARs, mapped for one doorbell mode and for the posters of one memory space.
pub(super) struct UarPool {
    pub mode: DoorbellMode,
    pub space: Space,
    /// For BlueFlame, the size of half a register.
    pub half_bytes: usize,
    all: Vec<MappedUar>,
    _states: Option<Buffer>,
}

pub(super) struct MappedUar {
    /// Dropped first, so that the GPU loses the page before the process does.
    _mapping: Option<MappedRegister>,
    pub register: Arc<Uar>,
    /// The address at which posters find the doorbell register. The doorbell proxy does not use it.
    pub address: u64,
    /// For BlueFlame: the address of the lock word by which writers take turns.
    pub state: u64,
}

pub(super) fn allocate(card: &Arc<Hca>, kind: UarKind) -> Result<Vec<Arc<Uar>>> {
    (0..REGISTERS).map(|_| Ok(Uar::new(card, kind)?)).collect()
}

impl UarPool {
    /// Maps `registers` for any mode but BlueFlame.
    pub fn plain(registers: &[Arc<Uar>], mode: DoorbellMode, space: &Space) -> Result<Arc<Self>> {
        Self::new(registers, mode, space, 0)
    }

    /// BlueFlame has registers of its own: whoever stored to one without taking turns would spoil
    /// another's work request.
    pub fn blue_flame(card: &Arc<Hca>, space: &Space) -> Result<Arc<Self>> {
        let half_bytes = card.capabilities().blue_flame_bytes.filter(|&bytes| bytes >= 64);
        let half_bytes = half_bytes
            .ok_or_else(|| Error::System(format!("{card} has no BlueFlame registers")))?;
        Self::new(&allocate(card, UarKind::BlueFlame)?, DoorbellMode::BlueFlame, space, half_bytes)
    }

    fn new(
        registers: &[Arc<Uar>],
        mode: DoorbellMode,
        space: &Space,
        half_bytes: usize,
    ) -> Result<Arc<Self>> {
        let states = (mode == DoorbellMode::BlueFlame)
            .then(|| space.allocate_private(REGISTERS * STATE_BYTES));
        let states = states.transpose()?;
        let uar = |(index, register): (usize, &Arc<Uar>)| {
            let host = if mode == DoorbellMode::Recordless {
                register.recordless_address()
            } else {
                register.address()
            };
            let length = (2 * half_bytes).max(size_of::<u64>());
            let gpu = space.context().filter(|_| mode != DoorbellMode::Assisted);
            // SAFETY: the result keeps the UAR for longer than the mapping.
            let mapping = gpu.map(|context| unsafe { MappedRegister::new(context, host, length) });
            let mapping = mapping.transpose().map_err(|error| {
                Error::Cuda(format!(
                    "the GPU cannot map the doorbell register: {error} \
                     (load the nvidia module with NVreg_RegistryDwords=\"PeerMappingOverride=1;\")"
                ))
            })?;
            Ok(MappedUar {
                address: mapping.as_ref().map_or(host, MappedRegister::address),
                _mapping: mapping,
                register: register.clone(),
                state: states
                    .as_ref()
                    .map_or(0, |states| states.address() + (index * STATE_BYTES) as u64),
            })
        };
        let all = registers.iter().enumerate().map(uar).collect::<Result<_>>()?;
        Ok(Arc::new(Self { mode, space: space.clone(), half_bytes, all, _states: states }))
    }

    /// Returns the UAR of the queue at `position` in its set.
    pub fn of(&self, position: usize) -> &MappedUar {
        &self.all[position % self.all.len()]
    }
}
