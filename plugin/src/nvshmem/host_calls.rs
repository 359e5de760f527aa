//! The operations of NVSHMEM's host calls and of its proxy thread. One queue to each peer carries them all.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genever_gin_abi::nvshmem::{AmoBytes, AmoTarget, AmoVerb, Memory, RmaBytes, RmaVerb, amo, rma};
use genever_transport::{
    Atomic, Buffer, Error, Group, MemoryKind, Place, Poster, QueueOptions, Result, Ticket, Width,
    Window,
};
use parking_lot::Mutex;

use super::regions::Regions;
use crate::edge::{input, inputs, unsigned};

/// The widest element of `nvshmem_p`.
const ELEMENT_BYTES: usize = 16;
/// How many of those can be in flight.
const ELEMENT_SLOTS: usize = 256;
/// The proxy thread spins for this long after an operation, and then sleeps for [`IDLE_SLEEP`] in each round.
const LINGER: Duration = Duration::from_millis(50);
const IDLE_SLEEP: Duration = Duration::from_micros(200);

pub struct HostCalls {
    poster: Poster,
    pub regions: Regions,
    elements: Mutex<Elements>,
    rank: usize,
    was_called: AtomicBool,
    last_call: Mutex<Instant>,
}

/// Registered copies of the elements that are passed by value.
struct Elements {
    /// Dropped before its memory.
    window: Window,
    memory: Buffer,
    /// By slot: the put that last read it.
    puts: [Option<Ticket>; ELEMENT_SLOTS],
    next: usize,
}

impl HostCalls {
    /// Every rank must call this.
    pub fn new(group: &Group, depth: usize) -> Result<Self> {
        let poster = Poster::new(group, &QueueOptions { depth, ..QueueOptions::default() })?;
        let length = ELEMENT_SLOTS * ELEMENT_BYTES;
        let elements = group.space().allocate_pinned(length).and_then(|memory| {
            // SAFETY: the memory is dropped after the window.
            let window =
                unsafe { group.register_local(memory.address(), length as u64, MemoryKind::Host)? };
            Ok(Elements { window, memory, puts: [None; _], next: 0 })
        });
        Ok(Self {
            poster,
            regions: Regions::new(),
            elements: Mutex::new(group.agree("preparing NVSHMEM's host calls", elements)?),
            rank: group.rank(),
            was_called: AtomicBool::new(false),
            last_call: Mutex::new(Instant::now()),
        })
    }

    /// # Safety
    /// The handle is null or valid.
    unsafe fn place(&self, owner: usize, end: &Memory) -> Result<Place> {
        // SAFETY: passed on to the caller.
        self.regions.place(unsafe { input(end.handle, "memory handle")? }, owner, end.ptr)
    }

    /// # Safety
    /// The handles are null or valid, and the CPU can read the source of [`rma::P`].
    pub unsafe fn rma(
        &self,
        peer: usize,
        verb: RmaVerb,
        (remote, local): (&Memory, &Memory),
        bytes: RmaBytes,
    ) -> Result<()> {
        self.was_called.store(true, Ordering::Relaxed);
        let length = bytes.nelems.saturating_mul(unsigned(bytes.elembytes, "element size")?);
        // SAFETY: passed on to the caller.
        let (remote, local) = unsafe {
            let remote = self.place(peer, remote)?;
            if verb.desc == rma::P {
                return self.put_element(
                    peer,
                    remote,
                    inputs(local.ptr as *const u8, length, "element")?,
                );
            }
            (remote, self.place(self.rank, local)?)
        };
        let transfer = (local, remote, length as u64);
        let ticket = match verb.desc {
            rma::PUT => self.poster.put(0, peer, transfer, None)?,
            rma::GET | rma::G => self.poster.get(0, peer, transfer)?,
            other => return Err(Error::Usage(format!("{other} is not a known RMA operation"))),
        };
        if verb.is_nbi == 0 { self.poster.wait(ticket) } else { Ok(()) }
    }

    fn put_element(&self, peer: usize, remote: Place, element: &[u8]) -> Result<()> {
        let length = element.len();
        if length > ELEMENT_BYTES {
            return Err(Error::Usage(format!(
                "an element has at most {ELEMENT_BYTES} bytes, not {length}"
            )));
        }
        let Elements { window, memory, puts, next } = &mut *self.elements.lock();
        let (put, offset) = (&mut puts[*next], *next * ELEMENT_BYTES);
        if let Some(earlier) = *put {
            self.poster.wait(earlier)?;
        }
        memory.write(offset, element)?;
        *put = Some(self.poster.put(
            0,
            peer,
            (window.at(offset as u64), remote, length as u64),
            None,
        )?);
        *next = (*next + 1) % ELEMENT_SLOTS;
        Ok(())
    }

    /// An old value has landed once [`HostCalls::quiet`] has returned.
    ///
    /// # Safety
    /// The handles are null or valid.
    pub unsafe fn amo(
        &self,
        peer: usize,
        verb: AmoVerb,
        target: &AmoTarget,
        bytes: AmoBytes,
    ) -> Result<()> {
        self.was_called.store(true, Ordering::Relaxed);
        let atomic = atomic(verb.desc, bytes.elembytes, target)?;
        let result =
            Memory { ptr: target.retptr, handle: target.ret_handle, ..target.remote_memdesc };
        // SAFETY: passed on to the caller.
        let (word, result) = unsafe {
            let result = (verb.desc >= amo::FETCH).then(|| self.place(self.rank, &result));
            (self.place(peer, &target.remote_memdesc)?, result.transpose()?)
        };
        self.poster.atomic(0, peer, word, atomic, result).map(drop)
    }

    pub fn quiet(&self, peer: usize) -> Result<()> {
        self.was_called.store(true, Ordering::Relaxed);
        self.poster.wait(self.poster.flush(0, peer)?)
    }

    pub fn check(&self) -> Result<()> {
        self.poster.queues().check()
    }

    /// Slows the proxy thread's loop down while it has no work, since the engine needs the core more.
    pub fn rest(&self) {
        let mut last_call = self.last_call.lock();
        if self.was_called.swap(false, Ordering::Relaxed) {
            *last_call = Instant::now();
        } else if last_call.elapsed() > LINGER {
            std::thread::sleep(IDLE_SLEEP);
        } else {
            std::thread::yield_now();
        }
    }
}

fn atomic(
    operation: c_int,
    bytes: c_int,
    &AmoTarget { val, cmp, .. }: &AmoTarget,
) -> Result<Atomic> {
    let width = match bytes {
        4 => Width::U32,
        8 => Width::U64,
        _ => return Err(Error::Usage(format!("an atomic has 4 or 8 bytes, not {bytes}"))),
    };
    Ok(match operation {
        amo::INC | amo::FETCH_INC => Atomic::add(width, 1),
        amo::ADD | amo::SIGNAL_ADD | amo::FETCH_ADD => Atomic::add(width, val),
        amo::SET | amo::SIGNAL | amo::SIGNAL_SET | amo::SWAP => Atomic::swap(width, val),
        amo::AND | amo::FETCH_AND => Atomic::and(width, val),
        amo::OR | amo::FETCH_OR => Atomic::or(width, val),
        amo::XOR | amo::FETCH_XOR => Atomic::xor(width, val),
        amo::FETCH => Atomic::fetch(width),
        amo::COMPARE_SWAP => Atomic::compare_swap(width, cmp, val),
        other => return Err(Error::Usage(format!("{other} is not a known atomic operation"))),
    })
}
