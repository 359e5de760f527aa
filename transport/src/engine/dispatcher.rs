//! The queues that the CPU executes, of all groups that share an engine.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use genever_telemetry::Counter;
use tracing::Span;

use super::executor::{Executor, PassContext};
use super::idle::IdleCheck;
use super::link::{Destination, Meter, Traffic};
use super::route::Route;
use super::{CopyQueue, Core};
use crate::bootstrap::AbortHandle;
use crate::engine::queue_set::{QueueStates, Rings};
use crate::engine::stream::Connection;
use crate::error::Result;
use crate::queue::QueueShape;
use crate::ranks::{Link, Member};
use crate::window::WindowTable;

/// What the dispatcher knows of a group.
#[derive(Debug)]
pub(crate) struct Routing {
    pub member: Member,
    /// By rank.
    pub destinations: Vec<Destination>,
    /// How many TCP streams share a long transfer.
    pub streams: usize,
    /// How many TCP connections share the transfers between staging windows, the dispatcher's own included.
    pub staging_streams: usize,
    /// `GENEVER_TIMEOUT`.
    pub timeout: std::time::Duration,
    /// By link.
    pub meters: [Meter; Link::ALL.len()],
    /// Rises while streams move bytes of this rank's operations, which shows that a long one is progressing.
    pub activity: Arc<AtomicU64>,
    pub abort: AbortHandle,
    /// The context of log lines about the group.
    pub span: Span,
}

#[derive(Debug, Default)]
pub(super) struct Dispatcher {
    groups: Vec<ServedGroup>,
    /// The number of queues in all sets.
    queues: usize,
    idle: IdleCheck,
    /// Connections that the last pass opened, for their progress threads to adopt.
    pub opened: Vec<Connection>,
}

#[derive(Debug)]
struct ServedGroup {
    /// By peer.
    routes: Vec<Route>,
    /// For the companion queues.
    loopback: Route,
    sets: Vec<Set>,
    routing: Arc<Routing>,
}

#[derive(Debug)]
struct Set {
    /// By context, then by peer.
    main: Vec<Executor>,
    /// In the same order, or empty.
    companions: Vec<Executor>,
    shape: QueueShape,
    states: Arc<QueueStates>,
    /// What each main queue has carried.
    bytes: Arc<[Counter]>,
}

impl Dispatcher {
    pub fn add_group(&mut self, routing: &Arc<Routing>) {
        let routes = routing.destinations.iter().cloned().map(Route::new).collect();
        let loopback = Route::new(routing.destinations[routing.member.rank].loopback());
        self.groups.push(ServedGroup {
            routes,
            loopback,
            sets: Vec::new(),
            routing: routing.clone(),
        });
    }

    pub fn remove_group(&mut self, member: Member) {
        self.groups.retain(|group| group.routing.member != member);
    }

    pub fn add_queues(&mut self, member: Member, rings: Rings, bytes: Arc<[Counter]>) {
        let Rings { states, rings, shape } = rings;
        let served = self.groups.iter_mut().find(|group| group.routing.member == member);
        let Some(group) = served else { return };
        let executor = |(position, ring)| Executor::new(ring, shape.locate(position).1);
        let mut executors: Vec<_> = rings.into_iter().enumerate().map(executor).collect();
        self.queues += executors.len();
        let companions = executors.split_off(shape.main_queues());
        group.sets.push(Set { main: executors, companions, shape, states, bytes });
    }

    pub fn remove_queues(&mut self, states: &Arc<QueueStates>) {
        for ServedGroup { sets, routes, .. } in &mut self.groups {
            for mut set in sets.extract_if(.., |set| Arc::ptr_eq(&set.states, states)) {
                self.queues -= set.shape.queues();
                set.main.iter_mut().for_each(|queue| queue.abandon(routes));
            }
        }
    }

    /// Gives each queue that has work one turn. Returns whether anything moved.
    pub fn poll(
        &mut self,
        core: &Core,
        windows: &WindowTable,
        copy_queue: &mut CopyQueue,
    ) -> Result<bool> {
        let sets = self.groups.iter().flat_map(|group| &group.sets);
        let take_doorbells =
            || sets.fold(false, |is_rung, set| is_rung | set.states.take_doorbell());
        if !self.idle.must_scan(core, self.queues, take_doorbells) {
            return Ok(false);
        }
        let (mut has_work, mut moved, mut kernel_has_news) = (false, false, false);
        for ServedGroup { routes, loopback, sets, routing } in &mut self.groups {
            for Set { main, companions, shape, states, bytes } in sets {
                states.watch_strays();
                let (class, fault, opened) = (shape.class, &states.fault, &mut self.opened);
                let mut pass = PassContext {
                    core,
                    windows,
                    copy_queue,
                    routing,
                    class,
                    fault,
                    opened,
                    traffic: Traffic::default(),
                };
                let mut serve = |queue: &mut Executor,
                                 route: &mut Route,
                                 awaited: Option<&Executor>,
                                 bytes: Option<&Counter>|
                 -> Result<()> {
                    if !queue.has_work() {
                        return Ok(());
                    }
                    has_work = true;
                    if queue.serve(route, awaited, &mut pass)? {
                        let traffic = std::mem::take(&mut pass.traffic);
                        routing.meters[route.to.peer.link as usize].add(traffic);
                        if let Some(bytes) = bytes {
                            bytes.add(traffic.bytes);
                        }
                        moved = true;
                        kernel_has_news |= queue.is_mirrored();
                    }
                    Ok(())
                };
                let width = shape.peers.len();
                for (context, bytes) in main.chunks_mut(width).zip(bytes.chunks(width)) {
                    for ((queue, &peer), bytes) in context.iter_mut().zip(&*shape.peers).zip(bytes)
                    {
                        serve(queue, &mut routes[peer], None, Some(bytes))?;
                    }
                }
                companions
                    .iter_mut()
                    .zip(main.iter())
                    .try_for_each(|(queue, main)| serve(queue, loopback, Some(main), None))?;
            }
        }
        if has_work {
            self.idle.note_work();
        }
        if let Some(launcher) = core.launcher.as_ref().filter(|_| kernel_has_news) {
            launcher.ring();
        }
        Ok(moved)
    }
}
