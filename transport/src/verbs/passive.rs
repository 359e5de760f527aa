//! The ends of the connections that peers have made for their one-sided operations, and adding to the signals that
//! those reach.
//!
//! A NIC's adds are atomic only against its own. So when a peer's path has failed and its adds come over a stream,
//! they must still be made by this rank's NIC, through a connection to itself, for as long as other peers can add
//! through that NIC. If the NIC cannot do that, the other peers' ends are halted first. The same
//! holds for all other atomics on a 64-bit word, which always come over a stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::{ConnectOptions, Handshake, Nic, OneSided, RemoteRegion};
use parking_lot::Mutex;

use super::{Halt, Progress};
use crate::error::{Error, Result};

/// How long the NIC may take to connect to itself, and to add.
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(1);

enum End {
    /// With its port, and whether that is the rank's own. Peers add only through that one.
    Running(Box<OneSided>, Arc<Nic>, bool),
    /// It stays, since the peer may ask again.
    Stopped(Progress),
}

impl End {
    fn takes_adds(&self) -> bool {
        matches!(self, Self::Running(_, _, true))
    }

    fn halt(&mut self) -> Progress {
        let progress = match std::mem::replace(self, Self::Stopped(Progress::Unknown)) {
            Self::Running(end, ..) => end.halt().map_or_else(unknown, Progress::Halted),
            Self::Stopped(progress) => progress,
        };
        *self = Self::Stopped(progress);
        progress
    }
}

fn unknown(error: genever_rdma::Error) -> Progress {
    tracing::info!("the progress of an RDMA connection is unknown: {error}");
    Progress::Unknown
}

#[derive(Default)]
struct Ends {
    /// By number.
    all: Vec<End>,
    /// Both ends of the NIC's connection to itself.
    loopback: Option<(OneSided, OneSided)>,
}

impl Ends {
    /// Halts the ends through which peers add. Those find their connections silent, and move.
    fn halt_adds(&mut self) {
        self.all.iter_mut().filter(|end| end.takes_adds()).for_each(|end| _ = end.halt());
    }
}

/// A group's passive ends.
pub(crate) struct PassiveEnds {
    /// The rank's own port.
    nic: Arc<Nic>,
    ends: Mutex<Ends>,
}

impl PassiveEnds {
    pub(super) fn new(nic: Arc<Nic>) -> Self {
        Self { nic, ends: Mutex::default() }
    }

    /// Keeps an end on `nic`, and returns its number. The peer must not use it before it is told that.
    pub(super) fn keep(&self, end: OneSided, nic: &Arc<Nic>) -> u32 {
        let all = &mut self.ends.lock().all;
        all.push(End::Running(Box::new(end), nic.clone(), Arc::ptr_eq(nic, &self.nic)));
        all.len() as u32 - 1
    }

    pub(super) fn close(&self) {
        *self.ends.lock() = Ends::default();
    }

    /// Answers a peer's request to halt an end. Returns `None` if that has to wait.
    pub(super) fn halt(&self, number: u32, when: Halt) -> Option<Progress> {
        let mut ends = self.ends.try_lock()?;
        let Some(end) = ends.all.get_mut(number as usize) else { return Some(Progress::Unknown) };
        if let (End::Running(running, nic, _), Halt::IfAt(sequence)) = (&end, when)
            && nic.fault().is_none()
        {
            let progress = running.receive_sequence().map_or_else(unknown, Progress::Running);
            if progress != Progress::Running(sequence) {
                return Some(progress);
            }
        }
        Some(end.halt())
    }

    /// Adds to a word of this rank's that peers' NICs can reach. `directly` makes the add without the NIC, and
    /// returns once it has taken effect. It is called only while no peer can add through the NIC.
    pub fn add(
        &self,
        word: (&RemoteRegion, u64),
        addend: u64,
        directly: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut ends = self.ends.lock();
        if ends.all.iter().any(End::takes_adds) {
            if self.nic.fault().is_none() && self.add_by_loopback(&mut ends, word, addend)? {
                return Ok(());
            }
            ends.halt_adds();
        }
        directly()
    }

    /// As [`PassiveEnds::add`], for any change to the word. It returns the old value, as `directly` must.
    ///
    /// The NIC fetches the word, and then adds the difference to its new value. The lock keeps other changes
    /// out, and the peers' adds that land in between count as later ones, since they fetch nothing. A
    /// compare-and-swap would not do: if its reply were lost, nothing could tell whether it has swapped.
    pub fn update(
        &self,
        word: (&RemoteRegion, u64),
        change: impl FnOnce(u64) -> u64,
        directly: impl FnOnce() -> Result<u64>,
    ) -> Result<u64> {
        let mut ends = self.ends.lock();
        if ends.all.iter().any(End::takes_adds) {
            if let Some(old) = self.fetch_by_loopback(&mut ends, word) {
                let difference = change(old).wrapping_sub(old);
                if difference == 0 || self.add_by_loopback(&mut ends, word, difference)? {
                    return Ok(old);
                }
            }
            ends.halt_adds();
        }
        directly()
    }

    fn fetch_by_loopback(&self, ends: &mut Ends, word: (&RemoteRegion, u64)) -> Option<u64> {
        if self.nic.fault().is_some() || !self.add_by_loopback(ends, word, 0).ok()? {
            return None;
        }
        // The connection is kept only if the add's reply has come.
        ends.loopback.as_ref().map(|(active, _)| active.fetched())
    }

    /// Returns true if the add has taken effect, and false if it never will.
    fn add_by_loopback(
        &self,
        ends: &mut Ends,
        word: (&RemoteRegion, u64),
        addend: u64,
    ) -> Result<bool> {
        let connected = ends.loopback.take().map_or_else(|| self.connect_loopback(), Ok);
        let connected = connected.inspect_err(|error| tracing::info!("no loopback: {error}"));
        let Ok((mut active, passive)) = connected else { return Ok(false) };
        let Ok(Some(ticket)) = active.fetch_add(word, addend) else { return Ok(false) };
        let start = Instant::now();
        while active.flush().and_then(|()| active.poll()).is_ok_and(|done| done < ticket)
            && start.elapsed() < LOOPBACK_TIMEOUT
            && self.nic.fault().is_none()
        {
            std::thread::yield_now();
        }
        if active.is_idle() {
            ends.loopback = Some((active, passive));
            return Ok(true);
        }
        let landed = passive.halt().and_then(|sequence| active.landed(sequence));
        let within = |error| Error::from(error).within("a signal may have been lost");
        Ok(landed.map_err(within)?.ticket >= ticket)
    }

    fn connect_loopback(&self) -> genever_rdma::Result<(OneSided, OneSided)> {
        let options = ConnectOptions { deadline: LOOPBACK_TIMEOUT, ..ConnectOptions::default() };
        let mut dialler = Handshake::dial(&self.nic, options)?;
        let mut listener = Handshake::answer(&self.nic, options, dialler.address())?;
        dialler.meet(listener.address())?;
        let (mut active, mut passive) = (None, None);
        loop {
            active = if active.is_none() { dialler.poll()? } else { active };
            passive = if passive.is_none() { listener.poll()? } else { passive };
            match (active, passive) {
                (Some(active), Some(passive)) => return Ok((active, passive)),
                unfinished => (active, passive) = unfinished,
            }
            std::thread::yield_now();
        }
    }
}

impl std::fmt::Debug for PassiveEnds {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "PassiveEnds({})", self.nic)
    }
}
