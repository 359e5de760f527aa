//! The command's end: it asks all processes at once, and waits a bounded time for them.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketAddrUnix};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Answer, DETAILS, SUMMARY, is_same_user, new_socket, poll_until, prefix};
use crate::identity::pid_namespace;
use crate::snapshot::{Process, VERSION};
use crate::status;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// Processes that are asked at once, each through a descriptor.
const BATCH: usize = 128;
/// The longest answer: over twice that of a rank that has talked to 65,535 others.
const MAX_ANSWER_BYTES: usize = 32 << 20;
const NO_ANSWER: &str = "it does not answer; it may be stopped";

/// This user's processes that use Genever, in this network namespace.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Those that answered, by job and rank.
    pub processes: Vec<Process>,
    /// The others.
    pub silent: Vec<Silent>,
}

/// A process that gave no usable answer.
#[derive(Clone, Debug, Serialize)]
pub struct Silent {
    /// The process id, in the process's own PID namespace.
    pub pid: u32,
    /// What was wrong.
    pub reason: String,
}

/// What the processes have said, with each answer read as a `P`.
pub struct Answers<P> {
    pub processes: Vec<P>,
    pub silent: Vec<status::Silent>,
}

/// A process, as its socket's name gives it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    pid: u32,
    /// It is 0 if the process does not know it, or is of a release that does not name it.
    namespace: u64,
}

impl Owner {
    /// Reads what follows the prefix in a name.
    fn parse(rest: &str) -> Option<Self> {
        let (pid, rest) = rest.split_once('-')?;
        let namespace = rest.split_once('-').and_then(|(namespace, _)| namespace.parse().ok());
        Some(Self { pid: pid.parse().ok()?, namespace: namespace.unwrap_or(0) })
    }

    /// Whether `/proc` shows it as this user's. In another PID namespace its id means nothing here, so any of
    /// this user's processes in that namespace stands for it.
    fn is_ours(self) -> bool {
        let user = rustix::process::geteuid().as_raw();
        let is_users = |process: &str| {
            std::fs::metadata(format!("/proc/{process}")).is_ok_and(|folder| folder.uid() == user)
        };
        if [0, pid_namespace("self")].contains(&self.namespace) {
            return is_users(&self.pid.to_string());
        }
        let folders = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut processes = folders.filter_map(|folder| folder.file_name().into_string().ok());
        processes.any(|process| pid_namespace(&process) == self.namespace && is_users(&process))
    }
}

struct Query {
    owner: Owner,
    socket: OwnedFd,
    answer: Vec<u8>,
}

/// Works like [`status::survey`](crate::status::survey), but keeps only the fields that a
/// [`snapshot`](crate::snapshot) has.
pub fn survey(detailed: bool, wanted: impl Fn(u32) -> bool) -> io::Result<Survey> {
    let Answers::<Process> { mut processes, silent } = ask_all(detailed, wanted)?;
    processes.sort_by(|a, b| (&a.job, a.rank, a.pid).cmp(&(&b.job, b.rank, b.pid)));
    let silent = silent.into_iter().map(|it| Silent { pid: it.pid, reason: it.reason }).collect();
    Ok(Survey { processes, silent })
}

/// Asks the processes whose id is `wanted`, and returns their answers in no particular order.
pub fn ask_all<P: DeserializeOwned>(
    detailed: bool,
    wanted: impl Fn(u32) -> bool,
) -> io::Result<Answers<P>> {
    let table = std::fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let prefix = prefix();
    // A connection that a listener has accepted is listed under its name too.
    let listeners: BTreeSet<(Owner, &str)> = (table.lines())
        .filter_map(|line| {
            let name = line.split_whitespace().nth(7)?.strip_prefix('@')?;
            Some((Owner::parse(name.strip_prefix(&prefix)?)?, name))
        })
        .filter(|(owner, _)| wanted(owner.pid))
        .collect();
    let mut answers = Answers { processes: Vec::new(), silent: Vec::new() };
    for batch in Vec::from_iter(listeners).chunks(BATCH) {
        let mut queries = Vec::new();
        for &(owner, name) in batch {
            let socket = new_socket()?;
            match ask(&socket, name, detailed) {
                Ok(()) => queries.push(Query { owner, socket, answer: Vec::new() }),
                // The listener's backlog is full, so its owner cannot be read from the socket and
                // is looked up in /proc.
                Err(Errno::AGAIN) if owner.is_ours() => {
                    answers.add(owner, Err(NO_ANSWER.to_owned()))
                }
                // The process has just ended, or belongs to another user.
                Err(_) => {}
            }
        }
        answers.collect(queries);
    }
    Ok(answers)
}

fn ask(socket: &OwnedFd, name: &str, detailed: bool) -> Result<(), Errno> {
    rustix::net::connect(socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    if !is_same_user(socket) {
        return Err(Errno::ACCESS);
    }
    let request = if detailed { DETAILS } else { SUMMARY };
    rustix::net::send(socket, &[request], SendFlags::NOSIGNAL).map(drop)
}

impl<P: DeserializeOwned> Answers<P> {
    fn add(&mut self, Owner { pid, namespace }: Owner, answer: Result<P, String>) {
        match answer {
            Ok(process) => self.processes.push(process),
            Err(reason) => {
                self.silent.push(status::Silent { pid, pid_namespace: namespace, reason })
            }
        }
    }

    fn collect(&mut self, mut queries: Vec<Query>) {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let mut room = vec![0; 256 << 10];
        while !queries.is_empty() && Instant::now() < deadline {
            let mut sockets: Vec<_> =
                queries.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN)).collect();
            poll_until(&mut sockets, deadline);
            queries.retain_mut(|Query { owner, socket, answer }| {
                match rustix::io::read(socket, &mut room[..]) {
                    Err(Errno::AGAIN) => return true,
                    // The process has closed its last communicator meanwhile.
                    Ok(0) | Err(_) => return false,
                    Ok(length) => answer.extend(&room[..length]),
                }
                if answer.len() > MAX_ANSWER_BYTES {
                    self.add(*owner, Err("its answer is too long".to_owned()));
                } else if answer.ends_with(b"\n") {
                    self.add(*owner, decode(answer));
                } else {
                    return true;
                }
                false
            });
        }
        queries.iter().for_each(|query| self.add(query.owner, Err(NO_ANSWER.to_owned())));
    }
}

fn decode<P: DeserializeOwned>(line: &[u8]) -> Result<P, String> {
    let garbled = |error| format!("its answer cannot be read: {error}");
    let Answer::<IgnoredAny> { version, .. } = serde_json::from_slice(line).map_err(garbled)?;
    if version != VERSION {
        return Err(format!(
            "it reports in format {version} and this command reads {VERSION}: use the genever of its release"
        ));
    }
    Ok(serde_json::from_slice::<Answer<P>>(line).map_err(garbled)?.process)
}
