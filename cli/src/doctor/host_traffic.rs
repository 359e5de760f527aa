//! Who would carry NCCL's host traffic, and which of NCCL's variables Genever's links would pass over.

use std::time::Duration;

use genever_transport::aside::{self, NetPlugins};
use genever_transport::survey::RdmaPort;
use genever_transport::{Carrier, LinkChoice, Settings, Variables};

use super::finding::{Finding, State};
use super::probe::Probe;

const TOPIC: &str = "host traffic";

/// Returns what a job would be told if Genever steps aside. Where the variables load Genever as a net plugin,
/// the plugin decides, and otherwise `genever run`. This opens the RDMA devices: only a probe calls it.
pub fn notice(settings: &Settings, variables: &Variables) -> Option<String> {
    if NetPlugins::read(variables).lists_genever() {
        aside::when_loaded(settings, variables)
    } else {
        aside::at_launch(settings, variables).as_deref().map(aside::notice)
    }
}

pub fn findings(
    variables: &Variables,
    link: LinkChoice,
    ports: &[RdmaPort],
    limit: Duration,
) -> Vec<Finding> {
    let plugins = NetPlugins::read(variables);
    let decision = match (plugins.conflict(), Probe::Aside.ask::<Option<String>>(limit)) {
        (Some(conflict), _) => State::Failed
            .of(TOPIC, conflict)
            .remedy("start jobs with `genever run --`, or unset NCCL_NET"),
        (None, Err(error)) => State::Note.of(TOPIC, format!("unknown: {error:#}")),
        (None, Ok(Some(notice))) => State::Note.of(TOPIC, notice),
        (None, Ok(None)) => match plugins.other_network() {
            Some(network) => State::Note.of(TOPIC, format!("NCCL_NET gives it to {network}")),
            None => State::Ok.of(TOPIC, "Genever's net table would carry it"),
        },
    };
    let has_connectx = ports.iter().any(|port| port.device.starts_with("mlx5"));
    let (net, queues) = match link {
        LinkChoice::Local => (Carrier::NetOnTcp, None),
        _ if link == LinkChoice::Tcp || ports.is_empty() => {
            (Carrier::NetOnTcp, Some(Carrier::QueuesOnTcp))
        }
        _ if link == LinkChoice::Verbs || !has_connectx => {
            (Carrier::NetOnRdma, Some(Carrier::QueuesOnVerbs))
        }
        _ => (Carrier::NetOnRdma, Some(Carrier::QueuesOnMlx5)),
    };
    let in_use: Vec<_> =
        queues.into_iter().chain((decision.state == State::Ok).then_some(net)).collect();
    let warn = |text| {
        State::Warning
            .of("settings", text)
            .remedy("`genever settings --nccl` says what Genever honours")
    };
    let ignored = Carrier::ignored_settings(&in_use, variables).into_iter().map(warn);
    [decision].into_iter().chain(ignored).collect()
}

/// Returns true if a group has logged `warning` about a variable, which [`findings`] covers.
pub fn covers(warning: &str) -> bool {
    let queues = [Carrier::QueuesOnTcp, Carrier::QueuesOnVerbs, Carrier::QueuesOnMlx5];
    Carrier::ignored_settings(&queues, &Variables::read()).iter().any(|it| warning.starts_with(it))
}
