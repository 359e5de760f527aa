//! The card's doorbell registers, as those who post reach them.

use std::sync::Arc;

use genever_kernels::MappedRegister;
use genever_mlx5::{Card, Register, RegisterKind};

use crate::error::{Error, Result};
use crate::memory::{Buffer, Space};
use crate::queue::Way;

/// Registers of one kind for a group. A card has few, and any number of queues can share one.
const REGISTERS: usize = 4;
/// The words by which BlueFlame writers take turns have a cache line each.
const STATE_BYTES: usize = 128;

/// A few registers, ready to be rung in one way from one space.
pub(super) struct Bells {
    pub way: Way,
    pub space: Space,
    /// For BlueFlame, the size of half a register.
    pub half_bytes: usize,
    all: Vec<Bell>,
    _states: Option<Buffer>,
}

pub(super) struct Bell {
    /// First, so that the GPU loses the page before the process does.
    _mapping: Option<MappedRegister>,
    pub register: Arc<Register>,
    /// Where those who post find the register, unless they are assisted.
    pub address: u64,
    /// For BlueFlame, the word by which they take turns.
    pub state: u64,
}

pub(super) fn allocate(card: &Arc<Card>, kind: RegisterKind) -> Result<Vec<Arc<Register>>> {
    (0..REGISTERS).map(|_| Ok(Register::new(card, kind)?)).collect()
}

impl Bells {
    /// For any way but BlueFlame.
    pub fn plain(registers: &[Arc<Register>], way: Way, space: &Space) -> Result<Arc<Self>> {
        Self::new(registers, way, space, 0)
    }

    /// BlueFlame has registers of its own: whoever stored to one without taking turns would spoil
    /// another's work request.
    pub fn blue_flame(card: &Arc<Card>, space: &Space) -> Result<Arc<Self>> {
        let half_bytes = card.capabilities().blue_flame_bytes.filter(|&bytes| bytes >= 64);
        let half_bytes = half_bytes
            .ok_or_else(|| Error::System(format!("{card} has no BlueFlame registers")))?;
        Self::new(&allocate(card, RegisterKind::BlueFlame)?, Way::BlueFlame, space, half_bytes)
    }

    fn new(
        registers: &[Arc<Register>],
        way: Way,
        space: &Space,
        half_bytes: usize,
    ) -> Result<Arc<Self>> {
        let states =
            (way == Way::BlueFlame).then(|| space.allocate_private(REGISTERS * STATE_BYTES));
        let states = states.transpose()?;
        let bell = |(index, register): (usize, &Arc<Register>)| {
            let host = if way == Way::Recordless {
                register.recordless_address()
            } else {
                register.address()
            };
            let length = (2 * half_bytes).max(size_of::<u64>());
            let gpu = space.context().filter(|_| way != Way::Assisted);
            // SAFETY: the bell keeps the register for longer than the mapping.
            let mapping = gpu.map(|context| unsafe { MappedRegister::new(context, host, length) });
            let mapping = mapping.transpose().map_err(|error| {
                Error::Cuda(format!(
                    "the GPU cannot map the doorbell register: {error} \
                     (load the nvidia module with NVreg_RegistryDwords=\"PeerMappingOverride=1;\")"
                ))
            })?;
            Ok(Bell {
                address: mapping.as_ref().map_or(host, MappedRegister::address),
                _mapping: mapping,
                register: register.clone(),
                state: states
                    .as_ref()
                    .map_or(0, |states| states.address() + (index * STATE_BYTES) as u64),
            })
        };
        let all = registers.iter().enumerate().map(bell).collect::<Result<_>>()?;
        Ok(Arc::new(Self { way, space: space.clone(), half_bytes, all, _states: states }))
    }

    /// The bell of the queue at `place` in its set.
    pub fn of(&self, place: usize) -> &Bell {
        &self.all[place % self.all.len()]
    }
}
