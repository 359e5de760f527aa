//! A port of a ConnectX HCA: its capabilities, and the paths from it.

use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use genever_rdma::{LinkLayer, Nic, Route};
use genever_verbs::{self as verbs, check};

use crate::command::{Command, Message};
use crate::layout::*;
use crate::library::Library;
use crate::sys::*;
use crate::{Error, Result};

/// The source ports that RoCE v2 allows, for firmware that names none.
const ROCE_PORTS: RangeInclusive<u16> = 0xc000..=0xffff;

/// The capabilities of an HCA.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// The most slots in a queue.
    pub max_depth: usize,
    /// Whether a queue can do without its doorbell record.
    pub recordless: bool,
    /// The size of each half of a BlueFlame register, if the HCA has BlueFlame.
    pub blue_flame_bytes: Option<usize>,
    /// The number of ports in the bond (LAG) among which a queue may choose, or 1 without a bond.
    pub bond_ports: u32,
    /// Whether queue pairs negotiate enhanced connection establishment (ECE). `NCCL_IB_ECE_ENABLE=0` forbids it.
    pub ece: bool,
    pub(crate) source_ports: RangeInclusive<u16>,
}

/// A port of a ConnectX whose driver accepts firmware commands (DEVX).
#[doc(alias = "Card")]
pub struct Hca {
    pub(crate) library: &'static Library,
    pub(crate) nic: Arc<Nic>,
    pub(crate) domain_number: u32,
    pub(crate) event_queue: u32,
    capabilities: Capabilities,
}

/// A route, with the MAC address of its next hop on RoCE.
#[derive(Clone, Debug)]
pub struct Path {
    pub(crate) route: Route,
    pub(crate) mac: Option<[u8; 6]>,
}

impl Hca {
    /// Checks that `nic` is a ConnectX that can execute GIN's queues.
    pub fn open(nic: &Arc<Nic>) -> Result<Arc<Self>> {
        let other = || Error::OtherNic { nic: nic.to_string() };
        // libibverbs lists a ConnectX only if libmlx5 is installed. So without libmlx5, a port that
        // is listed is another kind of NIC.
        let library = Library::get().map_err(|error| {
            if nic.properties().name.starts_with("mlx5") { error } else { other() }
        })?;
        // SAFETY: an open context keeps its device alive.
        if !unsafe { (library.mlx5dv_is_supported)(nic.domain().context().device_ptr()) } {
            return Err(other());
        }
        let capabilities = Capabilities {
            max_depth: 0,
            recordless: false,
            blue_flame_bytes: None,
            bond_ports: 1,
            ece: false,
            source_ports: ROCE_PORTS,
        };
        let mut hca =
            Self { library, nic: nic.clone(), domain_number: 0, event_queue: 0, capabilities };
        hca.read_capabilities()?;

        let mut domain = mlx5dv_pd::default();
        let mut objects = mlx5dv_obj::default();
        objects.pd =
            described { object: nic.domain().as_ptr(), description: (&raw mut domain).cast() };
        // SAFETY: the domain is alive, and its description is writable.
        check("mlx5dv_init_obj", unsafe { (library.mlx5dv_init_obj)(&mut objects, MLX5DV_OBJ_PD) })
            .map_err(|cause| hca.driver_error("reading the protection domain", cause))?;
        hca.domain_number = domain.pdn;

        // SAFETY: the context is open and the output is writable.
        let status =
            unsafe { (library.mlx5dv_devx_query_eqn)(hca.context(), 0, &mut hca.event_queue) };
        check("mlx5dv_devx_query_eqn", status)
            .map_err(|cause| hca.driver_error("finding an event queue", cause))?;
        tracing::info!("{nic} is a ConnectX with {:?}", hca.capabilities);
        Ok(Arc::new(hca))
    }

    fn read_capabilities(&mut self) -> Result<()> {
        let general = self.query(GENERAL_CAPABILITIES).map_err(|error| match error {
            Error::Driver { nic, action, cause, .. } => {
                let advice =
                    "DEVX needs a ConnectX-5 or later, and a Linux driver and firmware that allow it";
                Error::Driver { nic, action, cause, advice }
            }
            error => error,
        })?;
        let has = |field| general.get(field) != 0;
        if !has(cmd_hca_cap::rc) {
            return Err(self.unsupported("it has no reliable connections".into()));
        }
        // Linux reports atomics only if the HCA's are of 8 bytes and in the host's byte order.
        if !self.nic.properties().atomics {
            return Err(self.unsupported(
                "it has no 64-bit atomics in the host's byte order, which signals need".into(),
            ));
        }
        let slots =
            general.get(cmd_hca_cap::log_max_qp_sz).min(general.get(cmd_hca_cap::log_max_cq_sz));
        self.capabilities.max_depth = 1 << slots.min(15);
        self.capabilities.ece = has(cmd_hca_cap::ece_support) && self.nic.uses_ece();
        self.capabilities.blue_flame_bytes =
            has(cmd_hca_cap::bf).then(|| (1 << general.get(cmd_hca_cap::log_bf_reg_size)) / 2);
        if self.nic.properties().link_layer == LinkLayer::Ethernet {
            let roce = self.query(ROCE_CAPABILITIES)?;
            let ports = roce.get(roce_cap::r_roce_min_src_udp_port) as u16
                ..=roce.get(roce_cap::r_roce_max_src_udp_port) as u16;
            if !ports.is_empty() && *ports.end() != 0 {
                self.capabilities.source_ports = ports;
            }
            if has(cmd_hca_cap::lag_tx_port_affinity) {
                self.capabilities.bond_ports = general.get(cmd_hca_cap::num_lag_ports).max(1);
            }
        }
        if has(cmd_hca_cap::hca_cap_2) {
            self.capabilities.recordless =
                self.query(MORE_CAPABILITIES)?.get(cmd_hca_cap_2::send_dbr_mode_no_dbr_ext) != 0;
        }
        Ok(())
    }

    fn query(&self, kind: u16) -> Result<Message> {
        Command::new(QUERY_HCA_CAP).set(nop_in::op_mod, kind).execute(self)
    }

    /// The HCA's capabilities.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Resolves a route into a path. On RoCE, Linux looks up the next hop's MAC address, which can
    /// take seconds.
    pub fn path(&self, route: Route) -> Result<Path> {
        self.path_before(route, None, &|| false)
    }

    /// As [`path`](Self::path), but no retry starts after `deadline`, or once `must_stop` has returned true.
    pub fn path_before(
        &self,
        route: Route,
        deadline: Option<Instant>,
        must_stop: &dyn Fn() -> bool,
    ) -> Result<Path> {
        if route.link_layer == LinkLayer::Infiniband {
            return Ok(Path { route, mac: None });
        }
        let handle = route.resolve_before(&self.nic, deadline, must_stop)?;
        let mut address = mlx5dv_ah::default();
        let mut objects = mlx5dv_obj::default();
        objects.ah = described { object: handle.as_ptr(), description: (&raw mut address).cast() };
        // SAFETY: the handle is alive, and its description is writable.
        check("mlx5dv_init_obj", unsafe {
            (self.library.mlx5dv_init_obj)(&mut objects, MLX5DV_OBJ_AH)
        })
        .map_err(|cause| self.driver_error("reading an address handle", cause))?;
        // SAFETY: the vector, if there is one, lives as long as the handle.
        let vector = unsafe { address.av.as_ref() };
        let vector =
            vector.ok_or_else(|| self.unsupported("an address handle has no address".into()))?;
        Ok(Path { route, mac: Some(vector.rmac) })
    }

    pub(crate) fn context(&self) -> *mut c_void {
        self.nic.domain().context().as_ptr()
    }

    pub(crate) fn unsupported(&self, problem: String) -> Error {
        Error::Unsupported { nic: self.nic.to_string(), problem }
    }

    pub(crate) fn driver_error(&self, action: &'static str, cause: verbs::Error) -> Error {
        Error::Driver { nic: self.nic.to_string(), action, cause, advice: "dmesg may say more" }
    }
}

impl std::fmt::Display for Hca {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.nic.fmt(formatter)
    }
}
