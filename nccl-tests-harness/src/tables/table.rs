//! The GIN and RMA tables, and the slots that they have in common.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;

use genever_gin_abi::gin::{self, Init, Upkeep};
use genever_gin_abi::nccl::{
    Call, DEVICE_GIN_GDAKI, DEVICE_GIN_PROXY, Deregister, Devices, GetProperties, Listen, Name,
    PTR_DMABUF, PTR_HOST, Properties,
};
use genever_gin_abi::rma;

use super::device::Layout;
use super::{export, ok};

/// A table for one-sided operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// `ncclGinPlugin_v11`.
    V11,
    /// `ncclGinPlugin_v12`.
    V12,
    /// `ncclGinPlugin_v13`.
    V13,
    /// `ncclGinPlugin_v14`, for kernels of this backend version.
    V14(c_int),
    /// `ncclGinPlugin_v15`, for kernels of this backend version.
    V15(c_int),
    /// `ncclRmaPlugin_v14`.
    Rma,
}

/// The slots whose signatures are the same in all of these tables.
#[allow(missing_docs, reason = "the slots are NCCL's")]
pub struct Slots {
    pub name: Name,
    pub init: Init,
    pub devices: Devices,
    pub listen: Listen,
    pub dereg_mr_sym: Deregister,
    pub destroy_context: Call,
    pub close_coll: Call,
    pub close_listen: Call,
    pub upkeep: Upkeep,
}

macro_rules! slots {
    ($table:expr, $closers:expr) => {
        Slots {
            name: $table.name,
            init: $table.init,
            devices: $table.devices,
            listen: $table.listen,
            dereg_mr_sym: $closers.dereg_mr_sym,
            destroy_context: $closers.destroy_context,
            close_coll: $closers.close_coll,
            close_listen: $closers.close_listen,
            upkeep: $table.upkeep,
        }
    };
}

macro_rules! exports {
    ($($function:ident: $type:ty = $symbol:literal;)*) => {$(
        #[doc = concat!("`", $symbol, "`.")]
        pub fn $function() -> &'static $type {
            // SAFETY: NCCL's headers give the symbol this type.
            unsafe { export($symbol) }
        }
    )*};
}

impl Table {
    /// Every GIN table with every device layout that it serves.
    pub const GIN: [Self; 7] =
        [Self::V11, Self::V12, Self::V13, Self::V14(1), Self::V14(2), Self::V15(1), Self::V15(2)];
    /// What the latest releases use.
    pub const LATEST: Self = Self::V15(2);

    exports! {
        v11: gin::TableV11 = "ncclGinPlugin_v11";
        v12: gin::TableV12 = "ncclGinPlugin_v12";
        v13: gin::TableV13 = "ncclGinPlugin_v13";
        v14: gin::TableV14 = "ncclGinPlugin_v14";
        v15: gin::TableV15 = "ncclGinPlugin_v15";
        rma: rma::TableV14 = "ncclRmaPlugin_v14";
    }

    /// The common slots.
    pub fn slots(self) -> Slots {
        match self {
            Self::V11 => slots!(Self::v11(), self.windows()),
            Self::V12 => slots!(Self::v12(), self.windows()),
            Self::V13 => slots!(Self::v13(), self.windows()),
            Self::V14(_) => slots!(Self::v14(), self.windows()),
            Self::V15(_) => slots!(Self::v15(), self.windows()),
            Self::Rma => slots!(Self::rma(), Self::rma()),
        }
    }

    /// A GIN table's slots from `regMrSym` on.
    pub fn windows(self) -> gin::Windows {
        match self {
            Self::V11 => Self::v11().windows,
            Self::V12 => Self::v12().windows,
            Self::V13 => Self::v13().windows,
            Self::V14(_) => Self::v14().windows,
            Self::V15(_) => Self::v15().windows,
            Self::Rma => panic!("the RMA table has no device windows"),
        }
    }

    /// Whether NCCL creates the one context before it closes the listener and registers windows.
    pub fn creates_context_first(self) -> bool {
        matches!(self, Self::V11 | Self::V12)
    }

    pub(super) fn layout(self) -> Layout {
        match self {
            Self::V11 => Layout::NCCL_2_28,
            Self::V12 => Layout::NCCL_2_29_7,
            Self::V13 | Self::V14(1) | Self::V15(1) => Layout::NCCL_2_30_3,
            Self::V14(2) | Self::V15(2) => Layout::NCCL_2_30_7,
            _ => panic!("no kernel uses {self:?}"),
        }
    }

    /// Asks for the devices as NCCL does after `init`, and checks what NCCL relies on.
    pub(super) fn check_devices(self) {
        let Slots { name, devices, .. } = self.slots();
        for device in 0..device_count(name, devices) {
            let gin = DEVICE_GIN_GDAKI;
            let (_, pointers) = match self {
                Self::V11 => check(properties(Self::v11().get_properties, device).base, gin),
                Self::V12 => check(properties(Self::v12().get_properties, device).base, gin),
                Self::V13 => check(properties(Self::v13().get_properties, device).base, gin),
                Self::V14(_) => check(properties(Self::v14().get_properties, device).base, gin),
                Self::V15(_) => check(properties(Self::v15().get_properties, device).base, gin),
                Self::Rma => {
                    check(properties(Self::rma().get_properties, device).base, DEVICE_GIN_PROXY)
                }
            };
            assert_ne!(pointers & PTR_DMABUF, 0, "NCCL would refuse windows of several segments");
        }
    }
}

/// Checks a table's name, and returns its number of devices.
pub(super) fn device_count(name: Name, devices: Devices) -> c_int {
    // SAFETY: a name is a C string.
    assert_eq!(unsafe { CStr::from_ptr(name.0) }, c"Genever");
    let mut count = 0;
    // SAFETY: the output is valid.
    ok(unsafe { devices(&mut count) });
    assert!(count > 0);
    count
}

/// A device's properties. NCCL does not clear the structure first, so neither does this.
pub(super) fn properties<P>(get: GetProperties<P>, device: c_int) -> P {
    let mut properties = MaybeUninit::<P>::uninit();
    // SAFETY: the structure holds only numbers and raw pointers, so any bytes are valid.
    unsafe {
        properties.as_mut_ptr().write_bytes(0xee, 1);
        ok(get(device, properties.as_mut_ptr()));
        properties.assume_init()
    }
}

/// Checks what NCCL requires of any device, and returns `maxRecvs` and `ptrSupport`.
pub(super) fn check<const FUSED: usize>(
    properties: Properties<FUSED>,
    device_type: c_int,
) -> (usize, c_int) {
    // SAFETY: a name is a C string.
    assert!(!unsafe { CStr::from_ptr(properties.name) }.is_empty());
    assert_eq!(properties.device_type, device_type);
    assert!(properties.ptr_support & PTR_HOST != 0 && properties.ptr_support < 8);
    assert!(properties.speed > 0 && properties.max_comms > 0 && properties.max_recvs > 0);
    assert!((1..=1 << 40).contains(&properties.max_p2p_bytes));
    assert_eq!(properties.fused_count, 1, "a fused device disables GIN");
    (properties.max_recvs as usize, properties.ptr_support)
}
