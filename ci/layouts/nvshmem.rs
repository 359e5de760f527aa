//! The assertions about NVSHMEM's types, for `nvshmem.cc` to include.

use std::mem::offset_of;

use genever_gin_abi::ibgda::{self, CompletionQueue, Indices, Key, LocalBuffer, Queue, State};
use genever_gin_abi::nvshmem::{
    self, AmoBytes, AmoTarget, AmoVerb, Bootstrap, Memory, MemoryHandle, RmaBytes, RmaVerb,
    TransportV3, TransportV4, Vector, amo, rma,
};

use super::{equal, since, width};

/// Asserts that each of our constants equals the one that has its name behind `prefix`.
macro_rules! constants {
    ($module:ident, $prefix:literal; $($name:ident),+) => {
        $(equal(concat!($prefix, stringify!($name)), $module::$name);)+
    };
}

fn device_structures() {
    let named = |name| format!("nvshmemi_ibgda_device_{name}_t");
    structure!(CompletionQueue, named("cq");
        version, qp_type, dbrec, cqe, prod_idx, cons_idx, resv_head, ready_head, cqn, ncqes, qpn);
    structure!(Indices, named("qp_management");
        version, post_send_lock, resv_head as "tx_wq.resv_head", ready_head as "tx_wq.ready_head",
        prod_idx as "tx_wq.prod_idx", cons_idx as "tx_wq.cons_idx");
    structure!(Queue, named("qp");
        version, qp_type, qpn, dev_idx, nslots as "ibuf.nslots", buf as "ibuf.buf",
        lkey as "ibuf.lkey", rkey as "ibuf.rkey", nwqes as "tx_wq.nwqes", wqe as "tx_wq.wqe",
        dbrec as "tx_wq.dbrec", bf as "tx_wq.bf", cq as "tx_wq.cq", prod_idx as "tx_wq.prod_idx", mvars);
    structure!(LocalBuffer, named("local_only_mhandle"); version, is_sysmem_scope, start, end, next, lkeys);
    structure!(Key, named("key"); key, next_addr);
    structure!(State, named("state");
        version, num_shared_dcis, num_exclusive_dcis, dci_map_type, ndcts_per_pe, num_qp_groups,
        num_dct_groups, num_rc_per_pe, rc_map_type, num_requests_in_batch, log2_cumem_granularity,
        num_devices_initialized, nic_buf_on_gpumem, support_half_av_seg, may_skip_cst,
        use_async_postsend, constant_lkeys as "constmem.lkeys", constant_rkeys as "constmem.rkeys",
        constant_dcts as "constmem.dcts", qp_group_switches as "globalmem.qp_group_switches",
        cqs as "globalmem.cqs", dcis as "globalmem.dcis", rcs as "globalmem.rcs",
        local_only_mhandle_head as "globalmem.local_only_mhandle_head", dcts as "globalmem.dcts",
        lkeys as "globalmem.lkeys", rkeys as "globalmem.rkeys");
    since("3.5.0", || fields!(State, named("state"); num_default_rc_per_pe), || ());

    equal("NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC", ibgda::QUEUE_TYPE_RC);
    equal("NVSHMEMI_IBGDA_MIN_QP_DEPTH", ibgda::MIN_DEPTH);
    equal("NVSHMEMI_IBGDA_MAX_QP_DEPTH", ibgda::MAX_DEPTH);
    equal("NVSHMEMI_IBGDA_IBUF_SLOT_SIZE", ibgda::FETCH_SLOT_BYTES);
    for (name, value) in ibgda::MAP_TYPES {
        equal(&format!("NVSHMEMI_IBGDA_DEVICE_QP_MAP_TYPE_{}", name.to_uppercase()), value);
    }
    constants!(rma, "NVSHMEMI_OP_"; PUT, P, GET, G);
    constants!(amo, "NVSHMEMI_AMO_"; INC, SET, ADD, AND, OR, XOR, SIGNAL, SIGNAL_SET, SIGNAL_ADD, FETCH,
        FETCH_INC, FETCH_ADD, FETCH_AND, FETCH_OR, FETCH_XOR, SWAP, COMPARE_SWAP);
}

macro_rules! transport {
    ($ours:ty) => {
        structure!($ours, "nvshmem_transport";
            head.api_version as "api_version", head.kind as "type", head.cap as "cap",
            can_reach_peer as "host_ops.can_reach_peer",
            connect_endpoints as "host_ops.connect_endpoints",
            last.add_device_remote_mem_handles as "host_ops.add_device_remote_mem_handles");
        transport!($ours, operations, "host_ops.";
            get_mem_handle, release_mem_handle, finalize, show_info, progress, rma, amo, fence, quiet);
        transport!($ours, body, "";
            boot_handle, state, type_specific_shared_state, cache_handle, device_pci_paths, attr,
            n_devices, atomics_complete_on_quiet, is_successfully_initialized, no_proxy, heap_base,
            log2_cumem_granularity, max_op_len, atomic_host_endian_min_size, index, my_pe, n_pes);
    };
    ($ours:ty, $part:ident, $prefix:literal; $($field:ident),+) => {
        fields!($ours, "nvshmem_transport"; $($part.$field as concat!($prefix, stringify!($field))),+)
    };
}

fn transport_interface() {
    let version_4 = || {
        transport!(TransportV4);
        fields!(TransportV4, "nvshmem_transport"; put_signal as "host_ops.put_signal");
    };
    since("3.5.0", version_4, || {
        transport!(TransportV3);
    });
    fields!(Bootstrap, "bootstrap_handle_t"; version, allgather);
    structure!(RmaVerb, "rma_verb_t"; desc, is_nbi);
    structure!(Memory, "rma_memdesc_t"; ptr, offset, handle);
    structure!(RmaBytes, "rma_bytesdesc_t"; nelems, elembytes);
    structure!(AmoVerb, "amo_verb_t"; desc);
    structure!(AmoTarget, "amo_memdesc_t"; remote_memdesc, retflag, retptr, val, cmp, ret_handle);
    structure!(AmoBytes, "amo_bytesdesc_t"; name_type, elembytes);
    equal("sizeof(nvshmem_mem_handle_t)", size_of::<MemoryHandle>());
    equal("sizeof(std::vector<rma_memdesc_t>)", size_of::<Vector<Memory>>());
    equal("NVSHMEM_TRANSPORT_LIB_CODE_IBGDA", nvshmem::TYPE_IBGDA);
    equal("NVSHMEM_TRANSPORT_ATTR_CONNECTED", nvshmem::ATTRIBUTE_CONNECTED);
    equal("NVSHMEMX_ERROR_INTERNAL", nvshmem::ERROR_INTERNAL);
    for (side, ours) in [("CPU", nvshmem::CPU_CAPABILITIES), ("GPU", nvshmem::GPU_CAPABILITIES)] {
        let all =
            ["WRITE", "READ", "ATOMICS"].map(|it| format!("NVSHMEM_TRANSPORT_CAP_{side}_{it}"));
        equal(&all.join(" | "), ours);
    }
}

pub fn all() {
    device_structures();
    println!("#ifdef HAS_TRANSPORT_HEADER");
    transport_interface();
    println!("#endif");
}
