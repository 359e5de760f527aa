//! The queues that the CPU executes, of all groups that share an engine.

use std::sync::Arc;

use super::executor::{Executor, Turn};
use super::route::Route;
use super::{Core, Mover};
use crate::error::Result;
use crate::group::{Link, Member, Meter, Peer, Traffic};
use crate::queue::{QueueStates, Rings};
use crate::stream::Connection;
use crate::window::WindowTable;

#[derive(Debug, Default)]
pub(super) struct Dispatcher {
    groups: Vec<Served>,
    /// Connections that the last pass opened, for their lanes to adopt.
    pub opened: Vec<Connection>,
}

#[derive(Debug)]
struct Served {
    member: Member,
    /// By peer.
    routes: Vec<Route>,
    /// For the companion queues.
    loopback: Route,
    sets: Vec<Set>,
    meters: Arc<[Meter; Link::ALL.len()]>,
}

#[derive(Debug)]
struct Set {
    /// By context, then by peer.
    main: Vec<Executor>,
    /// In the same order, or empty.
    companions: Vec<Executor>,
    states: Arc<QueueStates>,
}

impl Dispatcher {
    pub fn add_group(
        &mut self,
        member: Member,
        peers: &[Peer],
        streams: usize,
        meters: Arc<[Meter; Link::ALL.len()]>,
    ) {
        let routes = peers.iter().map(|&peer| Route::new(member, peer, streams)).collect();
        let loopback = Route::new(member, peers[member.rank].loopback(), 1);
        self.groups.push(Served { member, routes, loopback, sets: Vec::new(), meters });
    }

    pub fn remove_group(&mut self, member: Member) {
        self.groups.retain(|group| group.member != member);
    }

    pub fn add_queues(&mut self, member: Member, Rings { states, rings, main }: Rings) {
        let Some(group) = self.groups.iter_mut().find(|group| group.member == member) else {
            return;
        };
        let ranks = group.routes.len();
        let mut executors: Vec<_> = rings
            .into_iter()
            .enumerate()
            .map(|(place, ring)| Executor::new(ring, place % main / ranks))
            .collect();
        let companions = executors.split_off(main);
        group.sets.push(Set { main: executors, companions, states });
    }

    pub fn remove_queues(&mut self, states: &Arc<QueueStates>) {
        self.groups
            .iter_mut()
            .for_each(|group| group.sets.retain(|set| !Arc::ptr_eq(&set.states, states)));
    }

    /// Gives each queue that has work one turn. Returns whether anything moved.
    pub fn poll(&mut self, core: &Core, windows: &WindowTable, mover: &mut Mover) -> Result<bool> {
        let (mut moved, mut kernel_has_news) = (false, false);
        for Served { routes, loopback, sets, meters, .. } in &mut self.groups {
            for Set { main, companions, states } in sets {
                let mut serve = |queue: &mut Executor,
                                 route: &mut Route,
                                 awaited: Option<&Executor>|
                 -> Result<()> {
                    let (fault, opened, traffic) =
                        (&states.fault, &mut self.opened, Traffic::default());
                    let mut turn =
                        Turn { core, windows, mover, route, awaited, fault, opened, traffic };
                    if queue.serve(&mut turn)? {
                        meters[turn.route.peer.link as usize].add(turn.traffic);
                        moved = true;
                        kernel_has_news |= queue.is_mirrored();
                    }
                    Ok(())
                };
                for context in main.chunks_mut(routes.len()) {
                    for (queue, route) in context.iter_mut().zip(routes.iter_mut()) {
                        if queue.has_work() {
                            serve(queue, route, None)?;
                        }
                    }
                }
                for (queue, main) in companions.iter_mut().zip(main.iter()) {
                    if queue.has_work() {
                        serve(queue, loopback, Some(main))?;
                    }
                }
            }
        }
        if let Some(keeper) = core.keeper.as_ref().filter(|_| kernel_has_news) {
            keeper.ring();
        }
        Ok(moved)
    }
}
