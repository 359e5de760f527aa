//! Finding, with all ranks together, the best doorbell and the best memory for rings that work.

use std::sync::Arc;
use std::time::Duration;

use genever_kernels::probe::Prober;
use genever_mlx5::Card;
use genever_rdma::{Origin, Site, Traffic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bells::Bells;
use super::fabric::Ground;
use super::probe::Trial;
use super::{Fabric, RingPlace};
use crate::error::{Error, Result};
use crate::group::StepDown;
use crate::memory::Space;
use crate::queue::Way;
use crate::rendezvous::Switchboard;
use crate::settings::{Doorbell, LinkChoice, Settings};
use crate::verbs::Port;

/// A probe takes microseconds. This allows for a busy host and for one retransmission.
const DEADLINE: Duration = Duration::from_secs(5);

/// How a group on `mlx5` uses its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardChoice {
    /// Never [`Doorbell::Auto`]. On host memory `Gpu` means that whoever posts rings the card.
    pub doorbell: Doorbell,
    /// Whether kernels that can do without the doorbell record do so.
    pub recordless: bool,
    /// Where kernels' rings lie.
    pub rings: RingPlace,
}

impl std::fmt::Display for CardChoice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let record = if self.recordless { ", no record" } else { "" };
        write!(
            formatter,
            "mlx5 with the {} doorbell{record} and rings in {}",
            self.doorbell.name(),
            self.rings
        )
    }
}

impl Doorbell {
    /// Its value in `GENEVER_DOORBELL`.
    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, way)| *way == self).map_or("", |(name, _)| name)
    }
}

/// The ranks of a group that is connecting.
pub(crate) struct Meeting<'a> {
    pub switchboard: &'a mut Switchboard,
    pub rank: usize,
    pub aborted: &'a dyn Fn() -> bool,
}

impl Meeting<'_> {
    /// Gives every rank every rank's value, or all an error.
    pub(super) fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        self.switchboard.all_gather(step, mine, self.aborted)
    }

    /// Notes a failure that all ranks have shared. One of the group itself is no reason to try on.
    fn step_down(&self, steps: &mut Vec<StepDown>, from: &str, error: Error) -> Result<()> {
        if self.switchboard.alert().fault().check().is_err() || (self.aborted)() {
            return Err(error);
        }
        steps.push(StepDown::new(from, error));
        Ok(())
    }
}

/// One thing to try.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rung {
    pub doorbell: Doorbell,
    pub rings_on_gpu: bool,
}

/// From the best down. Rings in host memory need the `cpu` doorbell: NCCL's kernels do not order their
/// stores to the host before those to a card.
fn ladder(asked: Doorbell, any_gpu: bool) -> impl Iterator<Item = Rung> {
    let rungs = [
        (Doorbell::BlueFlame, true),
        (Doorbell::Gpu, true),
        (Doorbell::Cpu, true),
        (Doorbell::Cpu, false),
    ];
    let wanted = move |&(doorbell, rings_on_gpu): &(Doorbell, bool)| {
        (rings_on_gpu || any_gpu)
            && (doorbell == asked || asked == Doorbell::Auto && doorbell != Doorbell::BlueFlame)
    };
    rungs.into_iter().filter(wanted).map(|(doorbell, rings_on_gpu)| Rung { doorbell, rings_on_gpu })
}

/// What a rank with a ConnectX tells the others.
#[derive(Serialize, Deserialize)]
struct Offer {
    site: Site,
    on_gpu: bool,
    recordless: bool,
}

/// The group's fabric, or `None` on all ranks if it should try `verbs`. What did not work goes to `steps`.
pub(crate) fn choose(
    mut meeting: Meeting,
    port: &Port,
    space: &Space,
    settings: &Settings,
    steps: &mut Vec<StepDown>,
) -> Result<Option<Fabric>> {
    let _step = genever_telemetry::trace::step(format_args!("probing mlx5"));
    let fabric = climb(&mut meeting, port, space, settings, steps)?;
    match &fabric {
        Some(fabric) => tracing::info!("rank {} uses {}", meeting.rank, fabric.choice()),
        None if settings.link == LinkChoice::Mlx5 => {
            return Err(Error::System(format!(
                "GENEVER_LINK=mlx5, but {}",
                StepDown::list(steps.iter())
            )));
        }
        None => {}
    }
    Ok(fabric)
}

fn climb(
    meeting: &mut Meeting,
    port: &Port,
    space: &Space,
    settings: &Settings,
    steps: &mut Vec<StepDown>,
) -> Result<Option<Fabric>> {
    let opened = open(port, space, settings);
    let offer = |opened: &Option<Opened>| {
        opened.as_ref().map(|Opened { card, origin, .. }| Offer {
            site: origin.site.clone(),
            on_gpu: space.context().is_some(),
            recordless: card.capabilities().recordless
                && settings.rdma.get("NCCL_GDAKI_USE_RELIABLE_DB").is_none_or(|value| value != "0"),
        })
    };
    let offers = match meeting
        .share("opening the ConnectX", opened.as_ref().map(offer).map_err(Clone::clone))
    {
        Ok(offers) => offers,
        Err(error) => return meeting.step_down(steps, "mlx5", error).map(|()| None),
    };
    let lacking = offers.iter().position(Option::is_none);
    let (None, Some(Opened { card, origin, trial })) = (lacking, opened?) else {
        let cause = format!("the RDMA port of rank {} is not a ConnectX", lacking.unwrap_or(0));
        steps.push(StepDown {
            expected: offers.iter().all(Option::is_none),
            ..StepDown::new("mlx5", cause)
        });
        return Ok(None);
    };
    let any_gpu = offers.iter().flatten().any(|offer| offer.on_gpu);
    let recordless = offers.iter().flatten().all(|offer| offer.recordless);
    let sites = offers.into_iter().flatten().map(|offer| offer.site).collect();
    let ground = Ground {
        card,
        port,
        space,
        origin,
        sites,
        rank: meeting.rank,
        alert: meeting.switchboard.alert(),
    };

    for rung in ladder(settings.doorbell, any_gpu) {
        match try_rung(meeting, &ground, &trial, rung) {
            Ok(mut fabric) => {
                if recordless && rung.doorbell != Doorbell::Cpu {
                    let bells = Bells::plain(&fabric.registers, Way::Recordless, space);
                    match trial.run(meeting, &fabric, bells.as_ref().map_err(Clone::clone)) {
                        Ok(_) => fabric.recordless = bells.ok(),
                        Err(error) => {
                            meeting.step_down(steps, "the doorbell without a record", error)?
                        }
                    }
                }
                return Ok(Some(fabric));
            }
            Err(error) if rung.rings_on_gpu => {
                meeting.step_down(
                    steps,
                    &format!("mlx5 with the {} doorbell", rung.doorbell.name()),
                    error,
                )?;
            }
            Err(error) => meeting.step_down(steps, "mlx5 with rings in host memory", error)?,
        }
    }
    Ok(None)
}

struct Opened {
    card: Arc<Card>,
    origin: Origin,
    trial: Trial,
}

/// `None` if the port is no ConnectX.
fn open(port: &Port, space: &Space, settings: &Settings) -> Result<Option<Opened>> {
    let card = match Card::open(&port.nic) {
        Err(genever_mlx5::Error::OtherNic { .. }) => return Ok(None),
        card => card?,
    };
    if settings.owner_adds {
        return Err(Error::Usage(
            "GENEVER_ADDS=owner is set, and on mlx5 only the cards can add".to_owned(),
        ));
    }
    if space.context().is_some() && !port.gpu_direct {
        return Err(Error::Usage("NCCL_NET_GDR_LEVEL keeps the card from GPU memory".to_owned()));
    }
    let trial = Trial {
        prober: space.context().map(Prober::new).transpose()?,
        class: port.traffic_class(Traffic::Gin, -1)?,
        // It gives up before the other ranks do, so that they learn the cause.
        deadline: DEADLINE.min(settings.timeout / 2),
    };
    Ok(Some(Opened { card, origin: port.nic.origin()?, trial }))
}

fn try_rung(meeting: &mut Meeting, ground: &Ground, trial: &Trial, rung: Rung) -> Result<Fabric> {
    let fabric = Fabric::new(ground, rung);
    meeting.share("preparing the doorbell", fabric.as_ref().map(drop).map_err(Clone::clone))?;
    let mut fabric = fabric?;
    fabric.ring_place = trial.run(meeting, &fabric, Ok(&fabric.common))?;
    if rung.doorbell == Doorbell::BlueFlame {
        // Only kernels use BlueFlame. A rank without any still takes its part in the probe.
        let bells = match ground.space.context() {
            Some(_) => Bells::blue_flame(&ground.card, ground.space),
            None => Ok(fabric.common.clone()),
        };
        trial.run(meeting, &fabric, bells.as_ref().map_err(Clone::clone))?;
        fabric.blue_flame = bells.ok();
    }
    Ok(fabric)
}
