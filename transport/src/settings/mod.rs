//! Variables, read into one typed structure.

mod mapping;
mod nccl;
mod plugins;
mod sources;
mod values;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use genever_kernels::engine::{LIFETIME, LINGER};
pub(crate) use mapping::P2pSetting;
pub use nccl::Carrier;
pub use plugins::NetPlugins;
use serde::{Deserialize, Serialize};
pub use sources::{Assignment, Variables};
use values::{choice, is_wrapping, number, short_time, timeout};

use crate::error::{Error, Result};

/// The most streams to one peer. With the control stream they take all of the engine's command rings.
pub(crate) const MAX_STREAMS: usize = genever_kernels::engine::COMMAND_RINGS - 1;
/// The engine's default number of TCP streams. Their threads, the dispatcher and the thread that launches
/// the engine kernel keep four cores busy.
const ENGINE_STREAMS: usize = 2;
/// The net table's default number of TCP streams, which also keep four cores busy. NCCL's proxy thread
/// drives the first.
const NET_STREAMS: usize = 4;

const PREFIX: &str = "GENEVER_";
const FAILOVER: &str = "GENEVER_FAILOVER";

/// What `GENEVER_LINK` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkChoice {
    /// The best link to each peer.
    Auto,
    /// Peer memory; every rank must be on this host.
    Local,
    /// TCP, to every rank.
    Tcp,
    /// An RDMA NIC, to every rank.
    Verbs,
    /// A ConnectX that executes the queues, to every rank.
    Mlx5,
}

impl LinkChoice {
    /// Every choice, by name.
    pub const NAMES: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("local", Self::Local),
        ("tcp", Self::Tcp),
        ("verbs", Self::Verbs),
        ("mlx5", Self::Mlx5),
    ];
}

/// What `GENEVER_DOORBELL` asks for: who tells a ConnectX of new work requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Doorbell {
    /// The best way that works.
    Auto,
    /// Kernels store to the card's register.
    Gpu,
    /// As `Gpu`, and Genever's own kernels write a lone work request to the register whole.
    BlueFlame,
    /// Kernels tell a CPU thread, which stores to the register.
    Cpu,
}

impl Doorbell {
    /// Every choice, by name.
    pub const NAMES: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("gpu", Self::Gpu),
        ("blueflame", Self::BlueFlame),
        ("cpu", Self::Cpu),
    ];

    /// Its value in `GENEVER_DOORBELL`.
    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, mode)| *mode == self).map_or("", |(name, _)| name)
    }
}

/// What `GENEVER_COLLECTIVES` asks of the preloaded library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropIn {
    /// Serve the calls that were measured faster than NCCL's.
    Auto,
    /// Serve every call that can be served.
    Always,
    /// Pass every call to NCCL.
    Never,
}

impl DropIn {
    /// Every choice, by name.
    pub const NAMES: &[(&str, Self)] =
        &[("auto", Self::Auto), ("always", Self::Always), ("never", Self::Never)];
}

/// All that users can set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// NCCL's variables that have no field, by name, with the values that they count as. Most are for the
    /// RDMA links. `NCCL_HOSTID`, `NCCL_P2P_DISABLE` and `NCCL_P2P_LEVEL` say whose memory is mapped.
    /// `GENEVER_FAILOVER` is here too, if it is `off`.
    pub rdma: BTreeMap<String, String>,
    /// False if `NCCL_NET_GDR_LEVEL` keeps NICs from GPU memory.
    pub gpu_direct: bool,
    /// `GENEVER_LINK`.
    pub link: LinkChoice,
    /// `GENEVER_DOORBELL`.
    pub doorbell: Doorbell,
    /// `GENEVER_MEMORY=host`: ignore the GPUs.
    pub host_memory: bool,
    /// `GENEVER_ADDS=owner`: never use this GPU's atomics on a peer's memory.
    pub owner_adds: bool,
    /// `GENEVER_TCP_STREAMS`, if it is set.
    pub tcp_streams: Option<usize>,
    /// `GENEVER_TIMEOUT`.
    pub timeout: Duration,
    /// `NCCL_SOCKET_IFNAME`.
    pub interfaces: Option<String>,
    /// `NCCL_SOCKET_FAMILY`: whether addresses must be, or must not be, IPv6.
    pub ipv6: Option<bool>,
    /// `GENEVER_COLLECTIVES`.
    pub drop_in: DropIn,
    /// `GENEVER_SCRATCH`.
    pub scratch_bytes: usize,
    /// `GENEVER_SMS`.
    pub sms: usize,
    /// `GENEVER_TUNING`.
    pub tuning: Option<PathBuf>,
    /// `GENEVER_TRACE`.
    pub trace: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rdma: BTreeMap::new(),
            gpu_direct: true,
            link: LinkChoice::Auto,
            doorbell: Doorbell::Auto,
            host_memory: false,
            owner_adds: false,
            tcp_streams: None,
            timeout: Duration::from_secs(120),
            interfaces: None,
            ipv6: None,
            drop_in: DropIn::Auto,
            scratch_bytes: 128 << 20,
            sms: 0,
            tuning: None,
            trace: None,
        }
    }
}

/// How long an engine stays ready after its last work. All of a process's groups share their engine, so
/// this comes from the environment and not from a group's [`Settings`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Linger {
    /// `GENEVER_LINGER`.
    pub thread: Duration,
    /// `GENEVER_KERNEL_LINGER`.
    pub kernel: Duration,
}

impl Linger {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(Variables::read().pairs())
    }

    fn from_variables(variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut linger = Self { thread: Duration::from_millis(50), kernel: LINGER };
        for (name, raw) in variables {
            read(LINGER_VARIABLES, &mut linger, &name, &raw).transpose()?;
        }
        Ok(linger)
    }
}

/// One variable. Its `read` gets a trimmed, unquoted, non-empty value and says what is allowed if
/// that is not.
struct Variable<T = Settings> {
    name: &'static str,
    default: &'static str,
    meaning: &'static str,
    read: fn(&mut T, &str) -> Result<(), String>,
}

const LINGER_VARIABLES: &[Variable<Linger>] = &[
    Variable {
        name: "GENEVER_LINGER",
        default: "50 ms",
        meaning: "While a job's work comes at shorter intervals than this, a thread spins between them to launch \
                  the engine kernel at once. After a longer one it sleeps. Up to 1 min, or 0.",
        read: |linger, value| {
            short_time(value, Duration::from_secs(60)).map(|time| linger.thread = time)
        },
    },
    Variable {
        name: "GENEVER_KERNEL_LINGER",
        default: "300 µs",
        meaning: "How long the engine's kernels stay on their SMs without work, which saves their launch. \
                  `cudaDeviceSynchronize` and `cudaFree` wait this much longer. Up to 250 ms, or 0.",
        read: |linger, value| short_time(value, LIFETIME).map(|time| linger.kernel = time),
    },
];

const VARIABLES: &[Variable] = &[
    Variable {
        name: "GENEVER_LINK",
        default: "`auto`",
        meaning: "`auto` takes `local` if all ranks are on one host, else `mlx5` if all have a working \
                  ConnectX, else `verbs` if all have a working RDMA port, else `local` within hosts and \
                  `tcp` between them. `local`, `tcp`, `verbs` or `mlx5` takes that link to every rank, and fails if it cannot. All ranks must agree.",
        read: |settings, value| choice(value, LinkChoice::NAMES).map(|link| settings.link = link),
    },
    Variable {
        name: "GENEVER_DOORBELL",
        default: "`auto`",
        meaning: "Who rings the ConnectX on `mlx5`. `gpu`: kernels. `blueflame`: kernels, and Genever's own \
                  write a lone work request to the register whole. `cpu`: a thread, for hosts whose GPU \
                  cannot map the register. `auto`: `gpu` if it works, else `cpu`. All ranks must agree.",
        read: |settings, value| choice(value, Doorbell::NAMES).map(|way| settings.doorbell = way),
    },
    Variable {
        name: "GENEVER_MEMORY",
        default: "`auto`",
        meaning: "`auto` puts queues in GPU memory if there is a GPU. `host` puts them in host memory, for \
                  programs whose CPU threads play the kernels.",
        read: |settings, value| {
            choice(value, &[("auto", false), ("host", true)])
                .map(|host| settings.host_memory = host)
        },
    },
    Variable {
        name: "GENEVER_ADDS",
        default: "`auto`",
        meaning: "Who adds to a signal. `auto`: on `local` the sender's GPU if it has native atomics on the \
                  peer's (NVLink, or the same GPU), on `verbs` the NIC if all have atomics, else the owner. `owner`: always the owner, \
                  and the collectives then store to no peer directly.",
        read: |settings, value| {
            choice(value, &[("auto", false), ("owner", true)])
                .map(|owner| settings.owner_adds = owner)
        },
    },
    Variable {
        name: FAILOVER,
        default: "`auto`",
        meaning: "`auto`: on RDMA, traffic [leaves a port that fails](failover.md), and a rank's spare ports share long transfers. \
                  `off`: a rank keeps to its port, and the job fails when the NIC's retries run out. One rank's `off` holds for its group.",
        read: |settings, value| {
            if choice(value, &[("auto", false), ("off", true)])? {
                settings.rdma.insert(FAILOVER.to_owned(), "off".to_owned());
            }
            Ok(())
        },
    },
    Variable {
        name: "GENEVER_TCP_STREAMS",
        default: "2 for the engine, 4 for the net table and the collectives",
        meaning: "TCP connections, 1 to 7, among which a long transfer or a backlog to one peer is shared. Each has a thread, \
                  and the defaults keep to four busy cores beside the application's. \
                  If this is unset and a rank may use fewer than 5 cores, the last two take one fewer than those, and at least 1. \
                  For the collectives, the ranks of one machine divide its cores. \
                  By default there is also one for each [path](paths.md) that shares the traffic.",
        read: |settings, value| {
            number(value, 1..=MAX_STREAMS).map(|count| settings.tcp_streams = Some(count))
        },
    },
    Variable {
        name: "GENEVER_TIMEOUT",
        default: "120 s",
        meaning: "How long to wait for a rank that does not arrive or a host that does not answer. Seconds, \
                  or a number with `ms`, `s`, `min` or `h`.",
        read: |settings, value| timeout(value).map(|timeout| settings.timeout = timeout),
    },
    Variable {
        name: "GENEVER_COLLECTIVES",
        default: "`auto`",
        meaning: "Which NCCL collectives the preloaded library serves. `auto`: those that it measures to be faster \
                  on this kind of job. `always`: all that it can. `never`: none. All ranks must agree.",
        read: |settings, value| choice(value, DropIn::NAMES).map(|mode| settings.drop_in = mode),
    },
    Variable {
        name: "GENEVER_SCRATCH",
        default: "128 MiB",
        meaning: "The memory through which one communicator's collectives pass, whatever their size: 64K to 4G. \
                  The least of the ranks' values counts.",
        read: |settings, value| {
            let bytes = parse_size::Config::new().with_binary().parse_size(value).ok();
            let bytes = bytes.filter(|bytes| (64 << 10..=4 << 30).contains(bytes));
            settings.scratch_bytes = bytes.ok_or("a size from 64K to 4G, such as 32M")? as usize;
            Ok(())
        },
    },
    Variable {
        name: "GENEVER_SMS",
        default: "0",
        meaning: "How many SMs to reserve for the engine and the collective kernels, in a green context. The \
                  driver rounds up, to a multiple of 8 on Hopper. 0 reserves none.",
        read: |settings, value| number(value, 0..=1024).map(|sms| settings.sms = sms),
    },
    Variable {
        name: "GENEVER_TUNING",
        default: "none",
        meaning: "A file from `genever tune`, which in place of a calibration tells `GENEVER_COLLECTIVES=auto` where Genever is faster on \
                  this cluster. All ranks must have the same.",
        read: |settings, value| {
            settings.tuning = Some(value.into());
            Ok(())
        },
    },
    Variable {
        name: "GENEVER_TRACE",
        default: "none",
        meaning: "A file for a timeline that Perfetto opens. `%p` in its name becomes the process id and `%h` \
                  the host name. A rank that finds the file in use adds both to the name.",
        read: |settings, value| {
            settings.trace = Some(value.into());
            Ok(())
        },
    },
    Variable {
        name: "NCCL_SOCKET_IFNAME",
        default: "the best one",
        meaning: "Prefixes of the interfaces to use, separated by commas. A leading `^` excludes them and a \
                  leading `=` asks for exact names. By default [the best](#choosing-the-interface) interface that is up is used, \
                  and the others are further TCP [paths](paths.md).",
        read: |settings, value| {
            settings.interfaces = Some(value.to_owned());
            Ok(())
        },
    },
    Variable {
        name: "NCCL_NET_GDR_LEVEL",
        default: "NCCL's",
        meaning: "`LOC` or `0` keeps NICs from GPU memory, so that `verbs` stages it.",
        read: |settings, value| {
            settings.gpu_direct = value != "0" && !value.eq_ignore_ascii_case("LOC");
            Ok(())
        },
    },
    Variable {
        name: "NCCL_SOCKET_FAMILY",
        default: "IPv4, else IPv6",
        meaning: "`AF_INET` or `AF_INET6`.",
        read: |settings, value| {
            choice(value, &[("AF_INET", false), ("AF_INET6", true)])
                .map(|ipv6| settings.ipv6 = Some(ipv6))
        },
    },
];

impl Settings {
    /// Reads the process's environment and NCCL's configuration files.
    pub fn from_environment() -> Result<Self> {
        let variables = Variables::read();
        variables.complaints().iter().for_each(|text| tracing::warn!("{text}"));
        Self::from_variables(variables.pairs())
    }

    /// Reads `(name, value)` pairs. An empty value means the default. An unknown `GENEVER_` name is
    /// logged, and a bad value of a known one is an error. No value of NCCL's variables is: each counts as
    /// what NCCL makes of it.
    pub fn from_variables(variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let variables: Vec<_> = variables.into_iter().collect();
        Linger::from_variables(variables.clone())?;
        let mut settings = Self::default();
        for (name, raw) in &variables {
            let effective = nccl::effective_value(name, raw, &variables);
            let value = effective.as_ref().unwrap_or(raw);
            let tables = [VARIABLES, mapping::VARIABLES];
            match tables.iter().find_map(|table| read(table, &mut settings, name, value)) {
                Some(result) => result?,
                None if effective.is_some() || name.starts_with("NCCL_IB_") => {
                    settings.rdma.insert(name.clone(), value.trim_matches(is_wrapping).to_owned());
                }
                None if rows().any(|[known, ..]| known == name) => {}
                None => misspelling(name).iter().for_each(|text| tracing::warn!("{text}")),
            }
        }
        Ok(settings)
    }

    /// Returns false if `GENEVER_FAILOVER=off` keeps each rank to one RDMA port.
    pub(crate) fn fails_over(&self) -> bool {
        !self.rdma.contains_key(FAILOVER)
    }

    /// Returns true if the net table takes any port at the first sign of trouble.
    pub(crate) fn moves_net_early(&self) -> bool {
        self.rdma.get("NCCL_IB_RESILIENCY_PORT_FAILOVER").is_some_and(|value| value != "0")
    }

    /// The number of TCP streams over which the engine stripes transfers to one peer.
    pub(crate) fn streams(&self) -> usize {
        self.tcp_streams.unwrap_or(ENGINE_STREAMS)
    }

    /// The number of the engine's stream threads. With the dispatcher they can drive as many connections as the
    /// net table has, which staging windows use: their transfers need no thread that launches kernels.
    pub(crate) fn stream_threads(&self) -> usize {
        self.streams().max(self.net_streams(usize::MAX) - 1)
    }

    /// The net table's number of streams, for a rank with `cores`. The application spins on one core, and a thread
    /// that has no core to itself costs more than it carries.
    pub(crate) fn net_streams(&self, cores: usize) -> usize {
        self.tcp_streams.unwrap_or(cores.saturating_sub(1).clamp(1, NET_STREAMS))
    }

    /// The reference table of all variables, in Markdown.
    pub fn reference() -> String {
        let mut table = "| Variable | Default | Meaning |\n|---|---|---|\n".to_owned();
        for [name, default, meaning] in rows() {
            let _ = writeln!(table, "| `{name}` | {default} | {meaning} |");
        }
        table
    }

    /// The table of what Genever does with NCCL's variables for sockets, InfiniBand and GIN, in Markdown.
    pub fn nccl_reference() -> String {
        nccl::reference()
    }
}

/// Reads a variable, if `table` has it.
fn read<T>(table: &[Variable<T>], into: &mut T, name: &str, raw: &str) -> Option<Result<()>> {
    let variable = table.iter().find(|variable| variable.name == name)?;
    let value = raw.trim_matches(is_wrapping);
    let result = if value.is_empty() { Ok(()) } else { (variable.read)(into, value) };
    let refuse = |allowed| Error::Usage(format!("{name}={raw:?} is not valid: it takes {allowed}"));
    Some(result.map_err(refuse))
}

/// The name, default and meaning of every variable, Genever's own first.
fn rows() -> impl Iterator<Item = [&'static str; 3]> {
    fn row<T>(variable: &Variable<T>) -> [&'static str; 3] {
        [variable.name, variable.default, variable.meaning]
    }
    let (own, foreign) =
        VARIABLES.split_at(VARIABLES.partition_point(|it| it.name.starts_with(PREFIX)));
    let own = own.iter().map(row).chain(LINGER_VARIABLES.iter().map(row));
    own.chain(foreign.iter().chain(mapping::VARIABLES).map(row))
}

/// Returns a warning for an unknown variable, if its name seems to be meant for Genever.
fn misspelling(name: &str) -> Option<String> {
    let typed = name.trim_matches(is_wrapping).to_ascii_uppercase();
    let ours: Vec<_> =
        rows().map(|[name, ..]| name).filter(|name| name.starts_with(PREFIX)).collect();
    let distance = |known: &&&str| strsim::damerau_levenshtein(&typed, known);
    let nearest = ours.iter().min_by_key(distance).filter(|known| distance(known) <= 2);
    let subject = typed.strip_prefix("NCCL_").unwrap_or(&typed).strip_prefix(PREFIX);
    // As in GENEVER_STREAMS, or GENEVER_TIMEOUT_SECONDS.
    let related = subject.filter(|subject| subject.len() > 2).and_then(|subject| {
        ours.iter()
            .find(|known| known.contains(subject) || subject.contains(&known[PREFIX.len()..]))
    });
    let advice = match nearest.or(related) {
        Some(meant) => format!("did you mean {meant}?"),
        None => subject.map(|_| format!("the settings are {}", ours.join(", ")))?,
    };
    Some(format!("{name} is not a setting and is ignored; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables([(name.to_owned(), value.to_owned())])
    }

    #[test]
    fn values_mean_what_people_type() {
        for value in
            ["tcp", "TCP", " tcp ", "\"tcp\"", "'Tcp'", "tcp\r", "\u{201c}tcp\u{201d}", "\u{a0}tcp"]
        {
            assert_eq!(read("GENEVER_LINK", value).unwrap().link, LinkChoice::Tcp, "{value:?}");
        }
        for (value, millis) in [
            ("90", 90_000),
            ("1.5 s", 1500),
            ("500MS", 500),
            ("2min", 120_000),
            ("2 Minutes", 120_000),
        ] {
            assert_eq!(read("GENEVER_TIMEOUT", value).unwrap().timeout.as_millis(), millis);
        }
    }

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for value in ["4M", "4m", "4MiB", "4 MB", "4mib", "'4096K'", "4194304", "4.0M", "4Mi"] {
            assert_eq!(read("GENEVER_SCRATCH", value).unwrap().scratch_bytes, 4 << 20, "{value}");
        }
        for value in ["4", "5G", "-4M", "1,5G", "M", "4 M 4", "0x400000"] {
            let message = read("GENEVER_SCRATCH", value).unwrap_err().to_string();
            assert!(message.ends_with("a size from 64K to 4G, such as 32M"), "{value}");
        }
    }

    #[test]
    fn the_net_table_has_streams_for_its_cores_unless_told() {
        let cores = [1, 2, 3, 4, 5, 64];
        assert_eq!(cores.map(|it| Settings::default().net_streams(it)), [1, 1, 2, 3, 4, 4]);
        let told = read("GENEVER_TCP_STREAMS", "6").unwrap();
        assert_eq!(cores.map(|it| told.net_streams(it)), [6; 6]);
    }

    #[test]
    fn a_misspelt_name_gets_the_nearest() {
        for (name, meant) in [
            ("GENEVER_TIMOEUT", "GENEVER_TIMEOUT"),
            ("GENEVER_TIMEOUT_SECONDS", "GENEVER_TIMEOUT"),
            ("genever_link", "GENEVER_LINK"),
            ("GENVER_LINK", "GENEVER_LINK"),
            ("NCCL_GENEVER_LINK", "GENEVER_LINK"),
            ("GENEVER_STREAMS", "GENEVER_TCP_STREAMS"),
        ] {
            let expected = format!("{name} is not a setting and is ignored; did you mean {meant}?");
            assert_eq!(misspelling(name), Some(expected));
        }
        assert!(misspelling("GENEVER_COLOUR").unwrap().contains("the settings are GENEVER_LINK, "));
        assert_eq!(["PATH", "GENERATOR", "NCCL_DEBUG"].map(misspelling), [None, None, None]);
    }

    #[test]
    fn an_empty_value_is_the_default() {
        for [name, ..] in rows() {
            assert_eq!(read(name, " \"\" ").unwrap(), Settings::default());
        }
    }

    #[test]
    fn a_time_to_linger_needs_its_unit() {
        let linger = |value: &str| {
            Linger::from_variables([("GENEVER_KERNEL_LINGER".to_owned(), value.to_owned())])
        };
        for (value, micros) in
            [("0", 0), ("0ms", 0), ("500us", 500), ("300 µs", 300), ("'2.5 MS'", 2500), ("", 300)]
        {
            assert_eq!(linger(value).unwrap().kernel.as_micros(), micros, "{value}");
        }
        for value in ["0.1", "300", "251ms", "-1us", "long"] {
            let message = read("GENEVER_KERNEL_LINGER", value).unwrap_err().to_string();
            assert!(message.contains("up to 250ms with its unit"), "{message}");
        }
    }

    #[test]
    fn a_bad_value_is_named_with_what_is_allowed() {
        let message = |name, value| read(name, value).unwrap_err().to_string();
        assert!(
            message("GENEVER_LINK", "udp")
                .starts_with("GENEVER_LINK=\"udp\" is not valid: it takes one of auto, local")
        );
        assert!(message("GENEVER_TCP_STREAMS", "0").ends_with("from 1 to 7"));
        for value in ["0", "-1", "soon", "inf", "1e30", "5 days"] {
            assert!(message("GENEVER_TIMEOUT", value).contains("such as 120"), "{value}");
        }
    }
}
