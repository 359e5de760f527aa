//! NCCL's variables for RDMA, with NCCL's meanings.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::gid::{Family, GidPolicy};
use crate::hca_list::HcaList;
use crate::retry::RetryPolicy;
use crate::variables::Variables;
use crate::{Error, Result};

pub(crate) const MAX_QUEUE_PAIRS: usize = 128;
pub(crate) const MAX_SERVICE_LEVEL: u8 = 15;
const MAX_RETRIES: u8 = 7;

/// The `NCCL_IB_*` variables, `NCCL_GIN_IB_TC` and `NCCL_CROSS_NIC`.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) disabled: bool,
    pub(crate) ports: HcaList,
    pub(crate) gid: GidPolicy,
    pub(crate) pkey_index: u16,
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) queue_pairs: u8,
    pub(crate) relaxed_ordering: bool,
    pub(crate) ece: bool,
    pub(crate) retry: RetryPolicy,
    pub(crate) merges_nics: bool,
    pub(crate) merges_functions: bool,
    pub(crate) sorts_by_plane: bool,
    pub(crate) sorts_by_pci: bool,
    /// The length of an IPv4 subnet's prefix, if ports are chosen by subnet.
    pub(crate) subnet_prefix: Option<u8>,
    crosses_rails: bool,
    service_level: Option<u8>,
    class: Option<u8>,
    gin_class: Option<u8>,
}

/// What a connection carries, which decides the variable that sets its traffic class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// NCCL's net table.
    Net,
    /// GIN and RMA.
    Gin,
}

/// The priority of a connection's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrafficClass {
    /// On RoCE v2, the IP header's DSCP (upper six bits) and ECN.
    pub class: u8,
    /// The InfiniBand service level, up to 15.
    pub service_level: u8,
}

impl Settings {
    /// Reads the variables through `lookup`, and refuses a value that is malformed or out of range.
    /// An empty value counts as unset.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut variables = Variables::new(&lookup);
        let settings = Self::read(&mut variables);
        variables.flaws.into_iter().next().map_or(Ok(settings), |flaw| Err(flaw.error))
    }

    /// Reads the variables as a job does, which no value stops. Also returns a warning for each value
    /// that [`from_lookup`](Self::from_lookup) would refuse.
    pub fn lenient(lookup: impl Fn(&str) -> Option<String>) -> (Self, Vec<String>) {
        let mut variables = Variables::new(&lookup);
        let settings = Self::read(&mut variables);
        (settings, variables.flaws.iter().map(ToString::to_string).collect())
    }

    fn read(variables: &mut Variables) -> Self {
        // Cluster scripts often ask for more retries than the 3-bit field holds.
        let retries = variables.number("NCCL_IB_RETRY_CNT", 0..=u8::MAX).unwrap_or(MAX_RETRIES);
        if retries > MAX_RETRIES {
            tracing::warn!("NCCL_IB_RETRY_CNT={retries} is more than a NIC can count: using 7");
        }
        // NCCL's manual says that 32 and above mean no timeout, which a NIC encodes as 0.
        let timeout = variables.number("NCCL_IB_TIMEOUT", 0..=i64::MAX).unwrap_or(20);
        let queue_pairs = 1..=MAX_QUEUE_PAIRS as u8;
        let subnet_prefix = variables.number("NCCL_IB_SUBNET_PREFIX_LEN", 1..=32).unwrap_or(24);
        let pause = variables.number("NCCL_IB_MQP_RETRY_SLEEP_MSEC", 0..=u32::MAX).unwrap_or(100);
        Self {
            disabled: variables.switch("NCCL_IB_DISABLE", false),
            ports: hca_list(variables),
            gid: gid_policy(variables),
            pkey_index: variables.number("NCCL_IB_PKEY", 0..=u16::MAX).unwrap_or(0),
            timeout: if timeout < 32 { timeout as u8 } else { 0 },
            retries: retries.min(MAX_RETRIES),
            queue_pairs: variables.number("NCCL_IB_QPS_PER_CONNECTION", queue_pairs).unwrap_or(1),
            relaxed_ordering: variables.number("NCCL_IB_PCI_RELAXED_ORDERING", 0..=2) != Some(0),
            ece: variables.switch("NCCL_IB_ECE_ENABLE", true),
            retry: RetryPolicy {
                count: variables.number("NCCL_IB_MQP_RETRY_CNT", 0..=u32::MAX).unwrap_or(34),
                pause: Duration::from_millis(pause.into()),
                any_error: variables.switch("NCCL_IB_MQP_RETRY_ALL", false),
            },
            merges_nics: variables.switch("NCCL_IB_MERGE_NICS", true),
            merges_functions: variables.switch("NCCL_IB_MERGE_VFS", true),
            sorts_by_plane: variables.switch("NCCL_IB_SORT_MERGE_NICS", true),
            sorts_by_pci: variables.switch("NCCL_IB_DEVICE_PCI_ORDER", true),
            subnet_prefix: variables
                .switch("NCCL_IB_SUBNET_AWARE_ROUTING", false)
                .then_some(subnet_prefix),
            crosses_rails: variables.switch("NCCL_CROSS_NIC", true),
            service_level: variables.byte_or_unset("NCCL_IB_SL", MAX_SERVICE_LEVEL),
            class: variables.byte_or_unset("NCCL_IB_TC", u8::MAX),
            gin_class: variables.byte_or_unset("NCCL_GIN_IB_TC", u8::MAX),
        }
    }

    /// Returns false if `NCCL_CROSS_NIC=0` keeps traffic on its rail.
    pub fn crosses_rails(&self) -> bool {
        self.crosses_rails
    }

    /// Chooses and logs the priority of a communicator's traffic. `communicator` is the
    /// `trafficClass` of its configuration, negative if it has none; the variables override it.
    pub fn traffic_class(&self, traffic: Traffic, communicator: i32) -> Result<TrafficClass> {
        const CONFIGURED: &str = "the communicator's trafficClass";
        let configured = match communicator {
            ..0 => None,
            value => Some(u8::try_from(value).map_err(|_| Error::Setting {
                name: CONFIGURED,
                value: value.to_string(),
                expected: "a number from 0 to 255".into(),
            })?),
        };
        let first = |choices: &[(Option<u8>, &'static str)]| {
            let set = choices.iter().find_map(|&(value, source)| Some((value?, source)));
            set.unwrap_or((0, "the default"))
        };
        let (class, class_source) = first(&[
            (self.gin_class.filter(|_| traffic == Traffic::Gin), "NCCL_GIN_IB_TC"),
            (self.class, "NCCL_IB_TC"),
            (configured, CONFIGURED),
        ]);
        let (service_level, level_source) = first(&[
            (self.service_level, "NCCL_IB_SL"),
            (configured.filter(|&level| level <= MAX_SERVICE_LEVEL), CONFIGURED),
        ]);
        tracing::info!(
            "{traffic:?} traffic: RoCE traffic class {class} (DSCP {}) from {class_source}, \
             service level {service_level} from {level_source}",
            class >> 2
        );
        Ok(TrafficClass { class, service_level })
    }
}

fn hca_list(variables: &mut Variables) -> HcaList {
    const NAME: &str = "NCCL_IB_HCA";
    let Some(text) = variables.text(NAME) else { return HcaList::default() };
    let (list, is_well_formed) = HcaList::parse(&text);
    if !is_well_formed {
        let reading = "a field counts as the number that it starts with, or else as 0";
        variables.report(NAME, &text, "[^][=]name[:port[:rail[:plane]]],...", reading);
    }
    list
}

fn gid_policy(variables: &mut Variables) -> GidPolicy {
    let family =
        variables.parsed("NCCL_IB_ADDR_FAMILY", "AF_INET or AF_INET6", |text| match text {
            "AF_INET" => Some(Family::V4),
            "AF_INET6" => Some(Family::V6),
            _ => None,
        });
    let expected = "a network of NCCL_IB_ADDR_FAMILY's family, such as 10.1.0.0/16 or fd00::/8";
    let range = variables.parsed("NCCL_IB_ADDR_RANGE", expected, |text| {
        let fits = |address: IpAddr| family.is_none_or(|family| family == Family::of(address));
        text.parse::<IpNet>().ok().filter(|range| fits(range.addr()))
    });
    GidPolicy { index: variables.byte_or_unset("NCCL_IB_GID_INDEX", u8::MAX), family, range }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Settings from space-separated assignments.
    pub fn settings(assignments: &str) -> Result<Settings> {
        Settings::from_lookup(lookup(assignments))
    }

    fn lookup(assignments: &str) -> impl Fn(&str) -> Option<String> {
        |name| {
            let mut pairs = assignments.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        }
    }

    #[test]
    fn defaults_are_nccls() {
        let unset = settings("NCCL_IB_TIMEOUT= NCCL_IB_GID_INDEX=-1").unwrap();
        assert_eq!((unset.timeout, unset.retries, unset.queue_pairs), (20, 7, 1));
        assert_eq!((unset.pkey_index, unset.gid.index), (0, None));
        assert!(!unset.disabled && unset.relaxed_ordering);
    }

    #[test]
    fn numbers_are_read_as_c_reads_them() {
        let read = settings("NCCL_IB_PKEY=0x10 NCCL_IB_TIMEOUT=010 NCCL_IB_RETRY_CNT=13").unwrap();
        assert_eq!((read.pkey_index, read.timeout, read.retries), (16, 8, 7));
    }

    #[test]
    fn a_timeout_beyond_the_field_means_no_deadline() {
        let timeout = |power: u32| settings(&format!("NCCL_IB_TIMEOUT={power}")).unwrap().timeout;
        assert_eq!([31, 32, 60, 1000].map(timeout), [31, 0, 0, 0]);
    }

    #[test]
    fn bad_values_are_refused_by_name_and_only_warned_of_in_a_job() {
        for assignments in [
            "NCCL_IB_HCA=mlx5_0:one",
            "NCCL_IB_HCA=mlx5_0:1:first",
            "NCCL_CROSS_NIC=never",
            "NCCL_IB_DISABLE=yes",
            "NCCL_IB_GID_INDEX=256",
            "NCCL_IB_ADDR_FAMILY=ipv4",
            "NCCL_IB_ADDR_RANGE=10.0.0.0",
            "NCCL_IB_ADDR_RANGE=10.0.0.0/33",
            "NCCL_IB_ADDR_RANGE=fd00::/8 NCCL_IB_ADDR_FAMILY=AF_INET",
            "NCCL_IB_PKEY=65536",
            "NCCL_IB_TIMEOUT=-1",
            "NCCL_IB_RETRY_CNT=-1",
            "NCCL_IB_QPS_PER_CONNECTION=0",
            "NCCL_IB_QPS_PER_CONNECTION=129",
            "NCCL_IB_PCI_RELAXED_ORDERING=3",
            "NCCL_IB_SL=16",
            "NCCL_IB_TC=256",
            "NCCL_GIN_IB_TC=-2",
            "NCCL_IB_SUBNET_PREFIX_LEN=33",
            "NCCL_IB_MQP_RETRY_CNT=many",
        ] {
            let message = settings(assignments).unwrap_err().to_string();
            assert!(message.starts_with(assignments.split(' ').next().unwrap()), "{message}");
            let (_, warnings) = Settings::lenient(lookup(assignments));
            assert!(warnings.len() == 1 && warnings[0].starts_with(&message), "{warnings:?}");
        }
    }

    /// NCCL reads numbers with `strtoll`, and the fields of a list with `atoi`.
    #[test]
    fn a_job_reads_a_malformed_number_as_nccl_does() {
        let assignments = "NCCL_CROSS_NIC=never NCCL_IB_TC=106;x NCCL_IB_TIMEOUT=0x16s \
                           NCCL_IB_HCA=a:1:first,b:1:3rd NCCL_IB_QPS_PER_CONNECTION=129";
        let (read, warnings) = Settings::lenient(lookup(assignments));
        assert_eq!((read.crosses_rails, read.class, read.timeout), (false, Some(106), 22));
        assert_eq!(["a", "b"].map(|name| read.ports.rail(name, 1)), [Some(0), Some(3)]);
        assert_eq!((read.queue_pairs, warnings.len()), (1, 5));
    }

    #[test]
    fn variables_override_the_communicators_traffic_class() {
        let both = "NCCL_IB_TC=106 NCCL_GIN_IB_TC=162";
        for (assignments, traffic, communicator, expected) in [
            ("", Traffic::Net, -1, (0, 0)),
            ("", Traffic::Gin, i32::MIN, (0, 0)),
            ("", Traffic::Net, 3, (3, 3)),
            ("", Traffic::Gin, 104, (104, 0)),
            ("NCCL_IB_SL=5 NCCL_IB_TC=-1", Traffic::Net, 3, (3, 5)),
            ("NCCL_IB_TC=106", Traffic::Gin, 3, (106, 3)),
            (both, Traffic::Net, 3, (106, 3)),
            (both, Traffic::Gin, 3, (162, 3)),
        ] {
            let got = settings(assignments).unwrap().traffic_class(traffic, communicator).unwrap();
            assert_eq!((got.class, got.service_level), expected, "{assignments} {traffic:?}");
        }
        assert!(settings("").unwrap().traffic_class(Traffic::Net, 256).is_err());
    }
}
