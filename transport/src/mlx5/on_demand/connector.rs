//! A group's task on the RDMA thread: it asks peers for their queue pairs, and answers them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::Span;

use super::Set;
use super::peer::End;
use crate::error::{Error, Result};
use crate::mlx5::Mlx5Backend;
use crate::ranks::Ranks;
use crate::runtime::{Interest, RDMA, Task, TaskHandle};
use crate::socket::{Accepted, Calls, DialTarget, Handle, Purpose};

/// The open sets by their numbers. The task uses one only while it holds the lock, so a set is never dropped
/// on the RDMA thread.
type Sets = Arc<Mutex<BTreeMap<u64, Arc<Set>>>>;

#[derive(Serialize, Deserialize)]
struct Request {
    set: u64,
    caller: End,
}

/// The called rank's queue pairs, which are connected.
type Reply = Result<End>;

enum Job {
    Ask { set: u64, peer: usize },
    Answer(Accepted),
}

pub(in crate::mlx5) struct Connector {
    sets: Sets,
    next_number: u64,
    jobs: Sender<Job>,
    task: TaskHandle,
}

impl Connector {
    fn start(ranks: &Ranks) -> Result<Self> {
        let task = TaskHandle::new(RDMA, ranks.abort.fault().clone(), Span::current())?;
        let (sets, (jobs, new_jobs), bootstrap) = (Sets::default(), channel(), ranks.bootstrap());
        task.start(RunJobs {
            new_jobs,
            calls: Calls::new(task.waker().subscription(Interest::Changes), bootstrap.timeout()),
            sets: sets.clone(),
            rank: ranks.member.rank,
            handles: ranks.peers.iter().map(|peer| peer.handle).collect(),
        });
        let (answers, waker) = (jobs.clone(), task.waker());
        bootstrap.accept(Purpose::QueuePairs, move |accepted| {
            // If the task has ended, the caller sees the connection close.
            let _ = answers.send(Job::Answer(accepted));
            waker.wake();
        });
        Ok(Self { sets, next_number: 0, jobs, task })
    }

    /// Starts to answer for `set`, and returns its number. Every rank must call this.
    pub(super) fn add_set(ranks: &Ranks, set: &Arc<Set>) -> Result<u64> {
        let mut running = set.backend.connector.lock();
        let connector = match &mut *running {
            Some(connector) => connector,
            None => {
                // A rank that went on after this failure would number its sets unlike the others.
                let started = Self::start(ranks).inspect_err(|error| {
                    ranks.abort.raise(format!("rank {}: {error}", ranks.member.rank));
                });
                running.insert(started?)
            }
        };
        connector.next_number += 1;
        connector.sets.lock().insert(connector.next_number, set.clone());
        Ok(connector.next_number)
    }

    /// When this returns, the RDMA thread makes and connects nothing more for the set.
    pub(super) fn remove_set(backend: &Mlx5Backend, number: u64) {
        if let Some(connector) = &*backend.connector.lock() {
            connector.sets.lock().remove(&number);
        }
    }

    /// Has a set's queue pairs to `peer` connected. A failure is the whole group's.
    pub(super) fn ask(backend: &Mlx5Backend, set: u64, peer: usize) {
        if let Some(connector) = &*backend.connector.lock() {
            // If the task has ended, the group's fault says why.
            let _ = connector.jobs.send(Job::Ask { set, peer });
            connector.task.waker().wake();
        }
    }
}

struct RunJobs {
    new_jobs: Receiver<Job>,
    /// By set and peer.
    calls: Calls<(u64, usize)>,
    sets: Sets,
    rank: usize,
    /// By rank.
    handles: Vec<Handle>,
}

impl Task for RunJobs {
    fn run(&mut self, _: Instant) -> Result<Option<Instant>> {
        let sets = self.sets.lock();
        for job in self.new_jobs.try_iter() {
            match job {
                Job::Answer(accepted) => self.calls.admit(accepted),
                Job::Ask { set: number, peer } => {
                    let Some(set) = sets.get(&number) else { continue };
                    let request =
                        Request { set: number, caller: set.toward(peer)?.end(&set.backend) };
                    let (handle, from) = (self.handles[peer], self.rank);
                    let target =
                        DialTarget { handle, purpose: Purpose::QueuePairs, from, number: 0 };
                    self.calls.call((number, peer), target, &encode(&request));
                }
            }
        }
        self.calls.serve(|from, request| encode(&answer(&sets, from, request)));
        for ((number, peer), reply) in self.calls.advance() {
            if let Some(set) = sets.get(&number)
                && let Err(error) = finish(set, peer, reply)
            {
                let rank = self.rank;
                let cause = format!("rank {rank} cannot connect to rank {peer} (mlx5): {error}");
                set.backend.abort.raise(cause);
            }
        }
        Ok(self.calls.due(Instant::now()))
    }
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages serialise")
}

fn garbled(error: postcard::Error) -> Error {
    Error::Internal(format!("a message about queue pairs is garbled: {error}"))
}

/// Connects this rank's queue pairs to those of the caller `from`.
fn answer(sets: &BTreeMap<u64, Arc<Set>>, from: usize, request: &[u8]) -> Reply {
    let Request { set, caller } = postcard::from_bytes(request).map_err(garbled)?;
    let set = sets.get(&set).ok_or_else(|| Error::Remote("the context is destroyed".to_owned()))?;
    let queues = set.toward(from)?;
    queues.connect(&set.backend, &caller)?;
    Ok(queues.end(&set.backend))
}

/// Connects to the queue pairs that `peer` has named, and rings for what waits.
fn finish(set: &Set, peer: usize, reply: io::Result<Vec<u8>>) -> Result<()> {
    let reply = reply.map_err(|error| Error::Remote(error.to_string()))?;
    let reply: Reply = postcard::from_bytes(&reply).map_err(garbled)?;
    let called = reply.map_err(|error| error.within("the peer reports"))?;
    let queues = set.toward(peer)?;
    queues.connect(&set.backend, &called)?;
    queues.release();
    Ok(())
}
