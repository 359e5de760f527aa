//! One process of a job, and the all-gather that stands in for NCCL's bootstrap network.
//!
//! A rank's standard input is a socket to the test's first process, which relays.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use super::setup::Setup;
use super::{Kind, log, memory};

pub(super) const FIGURE_PREFIX: &str = "FIGURE ";

static INDEX: OnceLock<usize> = OnceLock::new();

/// This process's rank, or 0 outside a job.
pub(super) fn index() -> usize {
    *INDEX.get().unwrap_or(&0)
}

/// Adds a line to the transcript that a failed job prints.
pub(super) fn report(text: &str) {
    let entry = format!("[{}] {text}\n", index());
    // One write keeps the ranks' lines apart. It fails only if nobody is left to read it.
    let _ = io::stderr().write_all(entry.as_bytes());
}

/// This process's part in a job.
pub struct Rank {
    /// This rank.
    pub me: usize,
    /// The number of ranks.
    pub count: usize,
    setup: Setup,
    socket: UnixStream,
}

impl Rank {
    pub(super) fn run(me: usize, count: usize, setup: Setup, scenario: &impl Fn(&Self)) {
        INDEX.set(me).unwrap();
        // Unwinding would run destructors that wait for the other ranks.
        std::panic::set_hook(Box::new(|panic| {
            report(&panic.to_string());
            std::process::exit(101);
        }));
        // SAFETY: this only asks for a signal when the parent ends.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) }, 0);
        if setup.emulated_gpu {
            memory::select_gpu();
        }
        let socket = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let emulated_gpu = setup.emulated_gpu;
        scenario(&Self { me, count, setup, socket });
        let mut warnings = log::take_warnings();
        // An emulated kernel is a thread, which starts late on a busy host.
        warnings.retain(|text| !(emulated_gpu && text.contains("often cannot start")));
        assert_eq!(warnings, [""; 0], "the scenario expects no such warnings");
    }

    /// The rank after this one, in a ring.
    pub fn next(&self) -> usize {
        (self.me + 1) % self.count
    }

    /// The rank before this one, in a ring.
    pub fn previous(&self) -> usize {
        (self.me + self.count - 1) % self.count
    }

    /// The value of `GENEVER_LINK`.
    pub fn link(&self) -> &str {
        &self.setup.link
    }

    /// The kinds of memory that windows can have, starting with that of the queues.
    pub fn kinds(&self) -> &'static [Kind] {
        if self.setup.emulated_gpu { &[Kind::Gpu, Kind::Heap] } else { &[Kind::Heap] }
    }

    /// Returns `rounds`, or fewer where the GPU or the NIC is emulated.
    pub fn scaled(&self, rounds: usize) -> usize {
        let is_slow = self.setup.emulated_gpu || matches!(self.link(), "verbs" | "mlx5");
        if is_slow { rounds.div_ceil(8) } else { rounds }
    }

    /// Has the test print a line, if this is rank 0.
    pub fn announce(&self, text: &str) {
        if self.me == 0 {
            report(&format!("{FIGURE_PREFIX}{} ranks on {}: {text}", self.count, self.link()));
        }
    }

    /// Returns every rank's bytes. The entry of a rank that has ended is empty.
    pub fn all_gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        send(&self.socket, mine).unwrap();
        (0..self.count).map(|_| receive(&self.socket).unwrap()).collect()
    }

    /// Returns every rank's process id.
    pub fn processes(&self) -> Vec<u32> {
        let all = self.all_gather(&std::process::id().to_ne_bytes());
        all.into_iter().map(|bytes| u32::from_ne_bytes(bytes.try_into().unwrap())).collect()
    }

    /// Waits for every rank that has not ended, without the library's help.
    pub fn barrier(&self) {
        self.all_gather(&[1]);
    }

    /// Takes part in barriers until the process of `peer` has ended.
    pub fn outlive(&self, peer: usize) {
        while !self.all_gather(&[1])[peer].is_empty() {}
    }

    /// Ends this process as `kill -9` does.
    pub fn die(&self) -> ! {
        // SAFETY: the signal goes to this process only.
        unsafe { libc::raise(libc::SIGKILL) };
        unreachable!("SIGKILL cannot be ignored")
    }
}

/// Serves all-gathers until every rank has ended.
pub(super) fn relay(sockets: Vec<UnixStream>) {
    loop {
        let messages: Vec<_> = sockets.iter().map(|socket| receive(socket).ok()).collect();
        if messages.iter().all(Option::is_none) {
            return;
        }
        for socket in &sockets {
            // A failed send means that the rank has ended, and the job checks its exit status.
            let _ =
                messages.iter().try_for_each(|bytes| send(socket, bytes.as_deref().unwrap_or(&[])));
        }
    }
}

fn send(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat())
}

fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}
