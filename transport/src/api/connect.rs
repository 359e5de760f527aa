//! Connecting a group: exchanging handles, joining the bootstrap tree, and starting a backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use genever_telemetry::{trace, watch_group};

use super::Group;
use super::group::Parts;
use super::select::{Facts, Selection, Survey, select};
use super::teardown::{self, Teardown};
use crate::bootstrap::{Bootstrap, CONNECT, Setup};
use crate::error::{Error, Result};
use crate::memory::Space;
use crate::ranks::{Link, Member, Ranks};
use crate::settings::Settings;
use crate::socket::{Handle, Listener};
use crate::topology::choose_device;
use crate::window::{PeerAccess, StoreTable, WindowRegistry};

const MAX_RANKS: usize = 65_536;

/// Starts to listen on this rank's device, and returns the listener with every rank's handle.
pub(super) fn exchange_handles(
    space: &Space,
    settings: &Settings,
    all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
) -> Result<(Listener, Vec<Handle>)> {
    let gpu = space.context().map(|context| context.gpu());
    let listener = choose_device(settings, gpu, None).and_then(|device| Listener::new(&device));
    // A rank that cannot listen still takes part, so that the others do not wait for it.
    let mine = listener.as_ref().map_or([0; _], |listener| listener.handle().to_bytes());
    let all = all_gather(&mine)?;
    let listener = listener?;
    let read = |(rank, bytes): (usize, &[u8])| {
        if bytes.iter().all(|&byte| byte == 0) {
            return Err(Error::Remote(format!("rank {rank} could not start to listen")));
        }
        Handle::from_bytes(bytes)
    };
    let handles = all.chunks(mine.len()).enumerate().map(read).collect::<Result<Vec<_>>>()?;
    Ok((listener, handles))
}

pub(super) fn connect(
    listener: Listener,
    handles: &[Handle],
    rank: usize,
    space: &Space,
    settings: &Settings,
    aborted: &dyn Fn() -> bool,
) -> Result<Group> {
    static GROUPS: AtomicU32 = AtomicU32::new(0);
    let ranks = handles.len();
    if ranks > MAX_RANKS {
        return Err(Error::Usage(format!("a group has at most {MAX_RANKS} ranks, not {ranks}")));
    }
    if handles.get(rank) != Some(&listener.handle()) {
        return Err(Error::Usage(format!(
            "the handle of rank {rank} of {ranks} is not this listener's"
        )));
    }
    let member = Member { group: GROUPS.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1, rank };
    let span = tracing::info_span!("group", communicator = member.group, rank);
    let _entered = span.enter();
    // The timeline starts first, so that it is written out after the group's exit hooks have run.
    let timeline = settings.trace.as_deref().map_or(Ok(()), trace::start).map_err(Error::Usage);
    let port = listener.port().cloned();
    let mut bootstrap = Bootstrap::start(listener, handles, rank, settings.timeout, span.clone())?;
    let mut setup = Setup { bootstrap: &mut bootstrap, rank, aborted, span: &span };

    // A rank that has failed so far still takes the first step, to tell the others why.
    let windows = timeline.and_then(|()| WindowRegistry::shared(space));
    let survey = windows.and_then(|windows| {
        Ok((windows, Survey::take(rank, handles, port.as_ref(), settings, space)?))
    });
    let mine = survey.as_ref().map(|(_, survey)| survey.introduction.clone()).map_err(Clone::clone);
    let introductions = setup.all_gather(CONNECT, mine)?;
    let (windows, survey) = survey?;
    let facts = Facts { member, handles, survey, introductions, port, settings };
    let locations = facts.locations();
    let access = PeerAccess::new(facts.host_peers(&locations), settings.p2p());
    let Selection { peers, backend, card_choice, fallbacks } =
        select(&mut setup, &facts, &access, &windows)?;
    let stores = StoreTable::new(&bootstrap);

    let watch = watch_group(member.group, rank, peers.iter().map(|peer| peer.link).collect());
    let group = Group(Arc::new(Parts {
        ranks: Ranks::new(member, peers, bootstrap),
        locations,
        rails_meet: facts.rails_meet() || backend.port().is_none(),
        backend,
        windows,
        access,
        stores,
        teardown: Teardown::default(),
        settings: settings.clone(),
        card_choice,
        fallbacks,
        span: span.clone(),
        _watch: watch,
    }));
    teardown::finish_at_exit(&group);
    group.links().for_each(Link::warn_of_ignored_settings);
    let memory = if space.context().is_some() { "GPU" } else { "host" };
    let count = |link: Link| {
        format!("{link} to {}", (0..ranks).filter(|&peer| group.link(peer) == link).count())
    };
    let counts: Vec<_> = group.links().map(count).collect();
    tracing::info!("rank {rank} of {ranks} connected on {memory} memory: {}", counts.join(", "));
    Ok(group)
}
