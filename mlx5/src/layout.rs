//! The firmware's commands: where each field lies, in bits from the start of a command or an answer.
//!
//! Names are those of Linux's `mlx5_ifc.h`. Each module names the structure whose fields it lists,
//! and how far into the message that structure starts. Every command and answer begins as those of
//! `NOP` do.

/// A big-endian field. One of up to 32 bits lies within a word; a longer one is whole bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub offset: usize,
    pub bits: usize,
}

/// A command, with the lengths of its input and its output in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    pub name: &'static str,
    pub code: u16,
    pub input: usize,
    pub output: usize,
}

macro_rules! operations {
    ($($name:ident = $code:literal, $input:literal -> $output:literal;)*) => {
        $(pub(crate) const $name: Operation =
            Operation { name: stringify!($name), code: $code, input: $input, output: $output };)*
        #[cfg(test)]
        pub(crate) const OPERATIONS: &[Operation] = &[$($name),*];
    };
}

operations! {
    QUERY_HCA_CAP = 0x100, 0x10 -> 0x1010;
    CREATE_CQ = 0x400, 0x110 -> 0x10;
    CREATE_QP = 0x500, 0x110 -> 0x10;
    RST2INIT_QP = 0x502, 0x110 -> 0x10;
    INIT2RTR_QP = 0x503, 0x110 -> 0x10;
    RTR2RTS_QP = 0x504, 0x110 -> 0x10;
    QUERY_QP = 0x50b, 0x10 -> 0x110;
}

macro_rules! structures {
    ($($structure:ident at $start:literal { $($field:ident: $offset:literal, $bits:literal;)* })*) => {
        $(#[allow(non_upper_case_globals)]
        pub(crate) mod $structure {
            use super::Field;
            $(pub const $field: Field = Field { offset: $start + $offset, bits: $bits };)*
        })*
        /// Each structure with its start and its fields.
        #[cfg(test)]
        pub(crate) const STRUCTURES: &[(&str, usize, &[(&str, Field)])] =
            &[$((stringify!($structure), $start, &[$((stringify!($field), $structure::$field)),*])),*];
    };
}

structures! {
    nop_in at 0 {
        opcode: 0, 16;
        op_mod: 0x30, 16;
    }
    nop_out at 0 {
        status: 0, 8;
        syndrome: 0x20, 32;
    }
    cmd_hca_cap at 0x80 {
        hca_cap_2: 0x20, 1;
        log_max_qp_sz: 0x88, 8;
        ece_support: 0xa3, 1;
        log_max_cq_sz: 0xc8, 8;
        rc: 0x23f, 1;
        bf: 0x260, 1;
        log_bf_reg_size: 0x26b, 5;
        lag_tx_port_affinity: 0x278, 1;
        num_lag_ports: 0x27c, 4;
    }
    cmd_hca_cap_2 at 0x80 {
        send_dbr_mode_no_dbr_ext: 0x2e1, 1;
    }
    roce_cap at 0x80 {
        r_roce_max_src_udp_port: 0xc0, 16;
        r_roce_min_src_udp_port: 0xd0, 16;
    }
    create_cq_in at 0 {
        cq_umem_offset: 0x280, 64;
        cq_umem_id: 0x2c0, 32;
        cq_umem_valid: 0x2e0, 1;
    }
    cqc at 0x80 {
        dbr_umem_valid: 0x6, 1;
        oi: 0xe, 1;
        dbr_umem_id: 0x20, 32;
        log_cq_size: 0x63, 5;
        uar_page: 0x68, 24;
        c_eqn_or_apu_element: 0xa0, 32;
        dbr_addr: 0x1c0, 64;
    }
    create_cq_out at 0 {
        cqn: 0x48, 24;
    }
    create_qp_in at 0 {
        ece: 0xa0, 32;
        wq_umem_offset: 0x800, 64;
        wq_umem_id: 0x840, 32;
        wq_umem_valid: 0x860, 1;
    }
    create_qp_out at 0 {
        qpn: 0x48, 24;
        ece: 0x60, 32;
    }
    query_qp_in at 0 {
        qpn: 0x48, 24;
    }
    init2rtr_qp_in at 0 {
        opt_param_mask: 0x80, 32;
        ece: 0xa0, 32;
    }
    init2rtr_qp_out at 0 {
        ece: 0x60, 32;
    }
    qpc at 0xc0 {
        state: 0, 4;
        lag_tx_port_affinity: 0x4, 4;
        pm_state: 0x13, 2;
        pd: 0x28, 24;
        mtu: 0x40, 3;
        log_msg_max: 0x43, 5;
        log_sq_size: 0x51, 4;
        uar_page: 0x68, 24;
        send_dbr_mode: 0x80, 2;
        remote_qpn: 0xa8, 24;
        log_ack_req_freq: 0x380, 4;
        log_sra_max: 0x388, 3;
        retry_count: 0x38d, 3;
        rnr_retry: 0x390, 3;
        cqn_snd: 0x3e8, 24;
        log_rra_max: 0x488, 3;
        atomic_mode: 0x48c, 4;
        rre: 0x490, 1;
        rwe: 0x491, 1;
        rae: 0x492, 1;
        min_rnr_nak: 0x4a3, 5;
        dbr_addr: 0x500, 64;
        rq_type: 0x565, 3;
        dbr_umem_valid: 0x683, 1;
        dbr_umem_id: 0x720, 32;
    }
    ads at 0x180 {
        pkey_index: 0x10, 16;
        grh: 0x28, 1;
        rlid: 0x30, 16;
        ack_timeout: 0x40, 5;
        src_addr_index: 0x48, 8;
        hop_limit: 0x58, 8;
        rgid_rip: 0x80, 128;
        dscp: 0x10a, 6;
        udp_sport: 0x110, 16;
        eth_prio: 0x121, 3;
        sl: 0x124, 4;
        vhca_port_num: 0x128, 8;
        rmac_47_32: 0x130, 16;
        rmac_31_0: 0x140, 32;
    }
}

/// Which capabilities `QUERY_HCA_CAP` returns. The low bit asks for the current ones.
pub(crate) const GENERAL_CAPABILITIES: u16 = 1;
pub(crate) const ROCE_CAPABILITIES: u16 = 0x4 << 1 | 1;
pub(crate) const MORE_CAPABILITIES: u16 = 0x20 << 1 | 1;

pub(crate) const STATE_READY_TO_SEND: u32 = 3;
pub(crate) const PATH_MIGRATED: u32 = 3;
pub(crate) const NO_RECEIVE_QUEUE: u32 = 3;
/// The bit of `opt_param_mask` without which the firmware ignores `rae` (remote atomic enable).
pub(crate) const CHANGES_ATOMIC_ACCESS: u32 = 1 << 2;
/// Atomics as InfiniBand defines them, on 8 bytes.
pub(crate) const STANDARD_ATOMICS: u32 = 1;
/// The `ece` of a new queue pair that makes the firmware name the ECE options that it offers.
pub(crate) const ECE_VERSION_1: u32 = 1 << 28;

/// The events of a completion queue: a completion while it is armed, and its own failure.
pub(crate) const COMPLETION_EVENTS: [u16; 2] = [0x00, 0x04];
/// The events of a queue pair: a catastrophic error, and a peer's invalid request or access violation.
pub(crate) const QUEUE_PAIR_EVENTS: [u16; 3] = [0x05, 0x10, 0x11];
/// Arms a completion queue for solicited completions, which in a send queue are the errors.
pub(crate) const ARM_FOR_ERRORS: u32 = 1 << 24;
