//! Deciding, alike on all ranks, which of a communicator's calls Genever serves, and connecting for them.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use genever_collectives::tuning::{Cache, DataPath, Placement, Reference, Table, calibrate_once};
use genever_collectives::{Communicator, Options};
use genever_transport::{DropIn, Error, Group, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::bootstrap::Bootstrap;
use super::config::Config;
use super::nccl;
use super::service::{Policy, Service};
use super::ticket::{SMALL_SCRATCH_BYTES, Ticket};
use crate::process::process;

/// The starts of the names of those variables on which a calibration's times depend.
const TIMED_VARIABLES: &str = "CUDA_DEVICE_MAX_CONNECTIONS GENEVER_ADDS GENEVER_DOORBELL GENEVER_LINK GENEVER_SMS \
    GENEVER_TCP_STREAMS NCCL_ALGO NCCL_BUFFSIZE NCCL_COLLNET_ NCCL_CROSS_NIC NCCL_IB_ NCCL_MAX_ NCCL_MIN_ NCCL_NET \
    NCCL_NSOCKS_ NCCL_NVLS_ NCCL_P2P_ NCCL_PROTO NCCL_PXN_ NCCL_SHM_ NCCL_SOCKET_ NCCL_TUNER_";

const NO_GAIN: &str = "none was measured faster on such a job";

/// What becomes of a communicator's collectives.
pub struct Decision {
    /// `None` if NCCL keeps them all.
    pub service: Option<Service>,
    /// For the log and `genever top`.
    pub sentence: String,
}

impl Decision {
    fn declined(cause: impl std::fmt::Display) -> Self {
        Self { service: None, sentence: format!("NCCL keeps the collectives, since {cause}") }
    }

    /// Every rank must call this. An error means that NCCL's communicator is out of step with its peers, and cannot
    /// be used.
    pub fn make(nccl: &Bootstrap, rank: usize, ranks: usize, config: Config) -> Result<Self> {
        if config.wants_no_sms {
            return Ok(Self::declined("the communicator's CTA policy is ZERO"));
        }
        // As under NCCL, a kernel waits for a slow rank until the communicator is aborted.
        let mut options = Options::new(std::time::Duration::MAX);
        options.max_blocks = config.max_blocks;
        match (Attempt { nccl, rank, options }).run() {
            Err(error) if !nccl.is_out_of_step() => {
                tracing::warn!("rank {rank} of {ranks} leaves its collectives to NCCL: {error}");
                Ok(Self::declined("Genever's set-up has failed, as its warning says"))
            }
            decided => decided,
        }
    }
}

/// What each rank tells the others before a calibration.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct Offer {
    /// The same for ranks that NCCL takes for one host.
    host: u64,
    /// Whether the rank has a [`Ticket`] for a communicator within a host, and one for several hosts.
    has_ticket: [u8; 2],
}

struct Attempt<'a> {
    nccl: &'a Bootstrap<'a>,
    rank: usize,
    options: Options,
}

impl Attempt<'_> {
    fn run(self) -> Result<Decision> {
        let (nccl, settings) = (self.nccl, self.nccl.settings);
        nccl.expect_a_call();
        let gpu = nccl.context()?.gpu();
        let supported = gpu.check_support().map_err(Error::from);
        nccl.agree("checking that its driver and GPU are new enough", supported)?;
        if settings.drop_in != DropIn::Auto {
            let service = Service::new(self.join()?, Policy::Always, None);
            let sentence = "the drop-in serves all that it can, by GENEVER_COLLECTIVES".to_owned();
            return Ok(Decision { service: Some(service), sentence });
        }
        let table = Table::in_force(settings.tuning.as_deref());
        nccl.expect_a_call();
        let placement = Placement::of(gpu, table.as_ref().map_or(0, Table::digest), |mine| {
            nccl.all_gather(mine)
        });
        match (table?, placement?, &settings.tuning) {
            (_, None, _) => {
                Ok(Decision::declined("the ranks differ in their GPUs' model or in MPS"))
            }
            (table, Some(placement), Some(path)) => self.follow(&table, path, &placement),
            (_, Some(placement), None) => self.calibrate(&placement),
        }
    }

    fn join(&self) -> Result<Communicator> {
        let (nccl, settings) = (self.nccl, self.nccl.settings);
        nccl.expect_a_call();
        // A rank that cannot reserve its SMs still takes part, to tell the others.
        let reserved = nccl.context()?.gpu().reserve(settings.sms).map_err(Error::from);
        let (all_gather, is_aborted) = (|mine: &[u8]| nccl.all_gather(mine), || nccl.is_aborted());
        let joined = Group::join(self.rank, nccl.space()?, settings, all_gather, &is_aborted)
            .and_then(|group| {
                group.agree("reserving SMs", reserved)?;
                Communicator::with_options(&group, &self.options)
            });
        // The last step of a set-up may fail on some ranks only.
        if nccl.is_out_of_step() { joined } else { nccl.agree("connecting", joined) }
    }

    /// Decides by the user's tuning file.
    fn follow(self, table: &Table, path: &Path, placement: &Placement) -> Result<Decision> {
        let declined = Decision::declined(format_args!("{NO_GAIN}, by {}", path.display()));
        if !table.has_gains(|it| it == placement) {
            return Ok(declined);
        }
        let communicator = self.join()?;
        let route = self.nccl.agree("comparing links", DataPath::of(&communicator))?;
        Ok(table.gains(placement, &route).map_or(declined, |gains| Decision {
            sentence: format!("the drop-in serves {gains}, by {}", path.display()),
            service: Some(Service::new(communicator, Policy::Where(gains), None)),
        }))
    }

    /// Decides by a calibration, of this run or an earlier one.
    fn calibrate(mut self, placement: &Placement) -> Result<Decision> {
        let nccl = self.nccl;
        nccl.expect_a_call();
        let gpu = nccl.query(nccl::device)?;
        let tickets = [false, true].map(|spans_hosts| Ticket::take(gpu, spans_hosts));
        let mine =
            Offer { host: host(), has_ticket: tickets.each_ref().map(|it| it.is_some().into()) };
        let offers = nccl.all_gather(mine.as_bytes())?;
        nccl.expect_a_call();
        let offers =
            <[Offer]>::ref_from_bytes(&offers).map_err(|it| Error::Internal(it.to_string()))?;
        let mut hosts = BTreeMap::<_, usize>::new();
        offers.iter().for_each(|offer| *hosts.entry(offer.host).or_default() += 1);
        let mut sizes = Vec::from_iter(hosts.into_values());
        sizes.sort_unstable();

        let kind = usize::from(sizes.len() > 1);
        let ticket = tickets.into_iter().nth(kind).flatten();
        let ticket = ticket.filter(|_| offers.iter().all(|offer| offer.has_ticket[kind] != 0));
        if ticket.is_none() {
            self.options.max_scratch_bytes = SMALL_SCRATCH_BYTES;
        }
        let scratch_bytes = self.options.max_scratch_bytes.min(nccl.settings.scratch_bytes);
        let cache = Cache::of_user((
            placement,
            sizes,
            scratch_bytes,
            self.options.max_blocks,
            surroundings()?,
        ));
        if nccl.all_gather(&[(self.rank == 0 && cache.rules_out_gains()).into()])?[0] != 0 {
            return Ok(Decision::declined(format_args!("{NO_GAIN}, {}", self.source(&cache))));
        }
        let mut communicator = self.join()?;
        let verdict = calibrate_once(&mut communicator, nccl, placement, &cache)?;
        let source = match verdict.measured_in {
            Some(time) => format!("as measured in {:.2} s", time.as_secs_f64()),
            None => self.source(&cache),
        };
        Ok(match verdict.gains {
            None => Decision::declined(format_args!("{NO_GAIN}, {source}")),
            Some(gains) => Decision {
                sentence: format!("the drop-in serves {gains}, {source}"),
                service: Some(Service::new(communicator, Policy::Where(gains), ticket)),
            },
        })
    }

    fn source(&self, cache: &Cache) -> String {
        if self.rank == 0 {
            format!("as remembered in {cache}")
        } else {
            "as remembered by rank 0".to_owned()
        }
    }
}

/// Identifies the host as NCCL would, except that containers of one machine count as one.
fn host() -> u64 {
    let boot = || std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let mut hasher = DefaultHasher::new();
    std::env::var("NCCL_HOSTID").unwrap_or_else(|_| boot()).hash(&mut hasher);
    hasher.finish()
}

/// NCCL's release, this host's network devices, and the settings. By now NCCL has copied its files of settings into
/// the environment.
fn surroundings() -> Result<impl Hash> {
    let mut version = 0;
    // SAFETY: the output is a local.
    let _ = unsafe { nccl::version(&mut version)? };
    let devices =
        process()?.devices.iter().map(|it| (it.device.name.clone(), it.device.speed_mbps));
    let is_timed =
        |name: &[u8]| TIMED_VARIABLES.split(' ').any(|start| name.starts_with(start.as_bytes()));
    let variables = std::env::vars_os().filter(|(name, _)| is_timed(name.as_encoded_bytes()));
    Ok((version, Vec::from_iter(devices), BTreeMap::from_iter(variables)))
}
