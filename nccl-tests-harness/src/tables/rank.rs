//! One process of a job, and the all-gather that stands in for NCCL's bootstrap network.
//!
//! A rank's standard input is a socket to the test's first process, which relays.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use super::setup::Setup;
use super::{Kind, log, memory};

pub(super) const ANNOUNCEMENT: &str = "FIGURE ";

static INDEX: OnceLock<usize> = OnceLock::new();

/// This process's rank, or 0 outside a job.
pub(super) fn index() -> usize {
    *INDEX.get().unwrap_or(&0)
}

/// Adds a line to the transcript that a failed job prints.
pub(super) fn report(text: &str) {
    let line = format!("[{}] {text}\n", index());
    // One write keeps the ranks' lines apart. It fails only if nobody is left to read it.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// This process's part in a job.
pub struct Rank {
    /// This rank.
    pub me: usize,
    /// The number of ranks.
    pub count: usize,
    setup: Setup,
    line: UnixStream,
}

impl Rank {
    pub(super) fn play(me: usize, count: usize, setup: Setup, scenario: &impl Fn(&Self)) {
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
        let line = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let emulated_gpu = setup.emulated_gpu;
        scenario(&Self { me, count, setup, line });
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

    /// `rounds`, or fewer where the GPU or the NIC is emulated.
    pub fn scaled(&self, rounds: usize) -> usize {
        let is_slow = self.setup.emulated_gpu || matches!(self.link(), "verbs" | "mlx5");
        if is_slow { rounds.div_ceil(8) } else { rounds }
    }

    /// Has the test print a line, if this is rank 0.
    pub fn announce(&self, text: &str) {
        if self.me == 0 {
            report(&format!("{ANNOUNCEMENT}{} ranks on {}: {text}", self.count, self.link()));
        }
    }

    /// Every rank's bytes. Those of a rank that has ended are empty.
    pub fn all_gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        send(&self.line, mine).unwrap();
        (0..self.count).map(|_| receive(&self.line).unwrap()).collect()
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
pub(super) fn relay(lines: Vec<UnixStream>) {
    loop {
        let messages: Vec<_> = lines.iter().map(|line| receive(line).ok()).collect();
        if messages.iter().all(Option::is_none) {
            return;
        }
        for line in &lines {
            // How a rank ended is judged by its exit status.
            let _ =
                messages.iter().try_for_each(|bytes| send(line, bytes.as_deref().unwrap_or(&[])));
        }
    }
}

fn send(mut line: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    line.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat())
}

fn receive(mut line: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    line.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    line.read_exact(&mut bytes)?;
    Ok(bytes)
}
