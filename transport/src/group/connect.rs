//! Connecting a group: joining the tree, and agreeing on the links.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use genever_rdma::{OneSided, RemoteRegion, Traffic};
use parking_lot::Mutex;
use zerocopy::transmute;

use super::link::{self, Link, Peer, StepDown};
use super::{Attachment, Group, Inner, Member};
use crate::engine::{Engine, Routing};
use crate::error::{Error, Fault, Result};
use crate::memory::Space;
use crate::mlx5::{self, Meeting};
use crate::rendezvous::{Arrival, CONNECT, Handle, Listener, Purpose, Switchboard, heed_recalls};
use crate::settings::{LinkChoice, Settings};
use crate::stream::Connection;
use crate::verbs::{Broker, Dialler, Fabric, Sink};

const MAX_RANKS: usize = 65_536;

impl Group {
    /// Connects as `rank` to the ranks whose listeners made `handles`, and waits for all of them.
    /// Gives up when `aborted` returns true.
    pub fn connect(
        listener: Listener,
        handles: &[Handle],
        rank: usize,
        space: &Space,
        settings: &Settings,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        static GROUPS: AtomicU32 = AtomicU32::new(0);
        let ranks = handles.len();
        if ranks > MAX_RANKS {
            return Err(Error::Usage(format!(
                "a group has at most {MAX_RANKS} ranks, not {ranks}"
            )));
        }
        if handles.get(rank) != Some(&listener.handle()) {
            return Err(Error::Usage(format!(
                "the handle of rank {rank} of {ranks} is not this listener's"
            )));
        }
        let member = Member { group: GROUPS.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1, rank };
        // A rank whose engine does not start still joins the tree, to tell the others why.
        let attachment =
            Engine::shared(space, settings).map(|engine| Attachment { engine, member });
        let (dialler, orders) =
            listener.port().map(|port| Dialler::new(port, rank, settings.timeout)).unzip();
        let (adopt, answerer) = (
            attachment.as_ref().ok().map(|attachment| attachment.engine.adopter()),
            dialler.clone(),
        );
        let fault = Arc::new(Fault::default());
        let unmap = attachment.as_ref().ok().map(|attachment| attachment.engine.unmapper(member));
        let heed = unmap.map(|unmap| heed_recalls(fault.clone(), unmap));
        let admit = move |arrival: Arrival| match (arrival.hello.purpose, &adopt, &answerer) {
            (Purpose::Stream, Some(adopt), _) => adopt(Connection::accept(member, arrival)),
            (Purpose::RdmaQueue | Purpose::RdmaPipe, _, Some(dialler)) => dialler.answer(arrival),
            (Purpose::Recall, ..) => heed.as_ref().map_or((), |heed| heed(arrival)),
            _ => {}
        };
        let mut switchboard =
            Switchboard::start(listener, handles, rank, settings.timeout, fault.clone(), admit)?;

        let survey = attachment.and_then(|attachment| {
            Ok((attachment, link::survey(handles, dialler.is_some(), settings, space)?))
        });
        let introduction =
            survey.as_ref().map(|(_, (introduction, _))| *introduction).map_err(Clone::clone);
        let introductions = switchboard.all_gather(CONNECT, introduction, aborted)?;
        let (attachment, (_, links)) = survey?;
        let mut peers = link::peers(handles, &links, &introductions, rank, settings, space)?;

        let (mut card, mut verbs, mut steps) = (None, None, Vec::new());
        let wanted = link::rdma_is_best(&introductions, &mut steps);
        let rdma = dialler.zip(orders).filter(|_| wanted);
        if let Some((dialler, _)) = rdma.as_ref().filter(|_| settings.link != LinkChoice::Verbs) {
            let meeting = Meeting { switchboard: &mut switchboard, rank, aborted };
            card = mlx5::choose(meeting, &dialler.port, space, settings, &mut steps)?;
        }
        if card.is_some() {
            peers.iter_mut().for_each(|peer| *peer = peer.over_mlx5());
        } else if let Some((dialler, orders)) = rdma {
            let adopt = attachment.engine.adopter();
            let adopt = move |peer, pipe| adopt(Ok(Connection::accept_rdma(member, peer, pipe)));
            let broker = Broker::start(&dialler, orders, switchboard.alert(), adopt)?;
            let next = (rank + 1) % ranks;
            match probe(&mut switchboard, dialler, (next, &handles[next]), settings, aborted) {
                Ok((fabric, atomics)) => {
                    peers.iter_mut().for_each(|peer| *peer = peer.over_verbs(atomics));
                    verbs = Some((Arc::new(fabric), broker));
                }
                Err(error) if settings.link == LinkChoice::Auto && fault.check().is_ok() => {
                    steps.push(StepDown::new("RDMA", error));
                }
                Err(error) => return Err(error),
            }
        }
        if steps.iter().any(|step| !step.expected) {
            let taken = match (&card, &verbs) {
                (Some(card), _) => card.choice().to_string(),
                (None, Some(_)) => Link::Verbs.to_string(),
                (None, None) => "TCP between hosts".to_owned(),
            };
            let causes = StepDown::list(steps.iter().filter(|step| !step.expected));
            tracing::warn!("rank {rank} uses {taken}, since {causes}");
        }
        let shares_gpus = |peer: &&Peer| {
            peer.link == Link::Local && peer.rank != rank && introductions[peer.rank].has_gpu()
        };
        let neighbours: Vec<_> = peers.iter().filter(shares_gpus).copied().collect();
        attachment.engine.meet(member, &neighbours, &mut switchboard)?;
        let (fabric, broker) = verbs.unzip();
        let routing = Arc::new(Routing {
            member,
            peers,
            streams: settings.streams(),
            timeout: settings.timeout,
            fabric,
            meters: Default::default(),
            pulse: Arc::default(),
            alert: switchboard.alert(),
        });
        attachment.engine.add_group(&routing);
        let group = Self(Arc::new(Inner {
            routing,
            settings: settings.clone(),
            fault,
            sets: Mutex::default(),
            parting: Default::default(),
            has_logged_traffic: Once::new(),
            switchboard: Mutex::new(switchboard),
            _broker: broker,
            card,
            steps,
            attachment,
        }));
        group.finish_at_exit();
        let memory = if space.context().is_some() { "GPU" } else { "host" };
        let count = |link: Link| {
            format!("{link} to {}", (0..ranks).filter(|&peer| group.link(peer) == link).count())
        };
        let counts: Vec<_> = group.links().map(count).collect();
        tracing::info!(
            "rank {rank} of {ranks} connected on {memory} memory: {}",
            counts.join(", ")
        );
        Ok(group)
    }
}

/// Has every rank send data to the next, which tries each NIC as both ends. Also returns whether
/// signals may use the NICs' atomics: all adds on a rank's memory must be of one kind.
fn probe(
    switchboard: &mut Switchboard,
    dialler: Dialler,
    (next, handle): (usize, &Handle),
    settings: &Settings,
    aborted: &dyn Fn() -> bool,
) -> Result<(Fabric, bool)> {
    let is_over = || aborted() || switchboard.is_doomed();
    let attempt = || -> Result<(Sink, bool)> {
        let pending =
            dialler.dial::<OneSided>(*handle, dialler.port.traffic_class(Traffic::Gin, -1)?);
        let start = std::time::Instant::now();
        while !is_over() && start.elapsed() < settings.timeout.mul_f32(0.9) {
            if let Some(end) = pending.poll() {
                let end =
                    end.map_err(|error| error.within(format_args!("connecting to rank {next}")))?;
                return Ok((Sink::new(&dialler.port)?, end.has_atomics() && !settings.owner_adds));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Err(Error::Remote(format!("rank {next}, at {}, did not answer", handle.address())))
    };
    let mine = attempt();
    let report = mine.as_ref().map_err(Clone::clone).map(
        |(sink, atomics)| -> ([u8; size_of::<RemoteRegion>()], bool) {
            (transmute!(sink.region.remote()), *atomics)
        },
    );
    let reports = switchboard.all_gather("probing RDMA", report, aborted)?;
    let atomics = reports.iter().all(|&(_, atomics)| atomics);
    if !atomics {
        tracing::info!("{}: signals are added by their owners, not by the NICs", dialler.port.nic);
    }
    let sinks = reports.into_iter().map(|(sink, _)| transmute!(sink)).collect();
    Ok((Fabric { dialler, sink: mine?.0, sinks }, atomics))
}
