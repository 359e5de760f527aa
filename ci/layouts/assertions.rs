//! Prints what `gin-abi` declares as C++ assertions about NCCL's types, for `probe.cc` to include.
//! With the argument `nvshmem`, it prints those about NVSHMEM's.

use std::mem::offset_of;

use genever_gin_abi::device::{self, Context, QueueV0, QueueV1, Table, Window};
use genever_gin_abi::mlx5::{
    self, AtomicSegment, Completion, ControlSegment, DataSegment, RemoteSegment, WaitSegment,
    opcode,
};

const QUEUE: &str = "doca_gpu_dev_verbs_qp";
const CONTEXT: &str = "ncclGinGdakiGPUContext";

fn width<S, F>(_field: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Asserts each field's offset and width. NCCL's name for it follows `as`, or is the same as ours.
macro_rules! fields {
    ($ours:ty, $theirs:expr; $($($field:ident).+ $(as $name:expr)?),+) => {$({
        let name = [stringify!($($field).+) $(, $name)?].last().unwrap().to_owned();
        let (offset, width) = (offset_of!($ours, $($field).+), width(|it: &$ours| &it.$($field).+));
        println!("FIELD({}, {name}, {offset}, {width})", $theirs);
    })+};
}

/// As `fields`, and asserts the structure's size too.
macro_rules! structure {
    ($ours:ty, $theirs:expr; $($fields:tt)+) => {{
        equal(&format!("sizeof({})", $theirs), size_of::<$ours>());
        fields!($ours, $theirs; $($fields)+);
    }};
}

// This comes behind the macros that it uses.
mod nvshmem;

fn equal(theirs: &str, ours: impl std::fmt::Display) {
    println!("static_assert(({theirs}) == {ours});");
}

/// Chooses assertions by the release of the headers.
fn since(release: &str, from_then: impl FnOnce(), before: impl FnOnce()) {
    println!("#if SINCE({})", release.replace('.', ", "));
    from_then();
    println!("#else");
    before();
    println!("#endif");
}

macro_rules! queue {
    ($ours:ty) => {{
        structure!($ours, QUEUE;
            head.sq_rsvd_index as "sq_rsvd_index", head.sq_ready_index as "sq_ready_index",
            head.sq_wqe_pi as "sq_wqe_pi", head.sq_num as "sq_num",
            head.sq_num_shift8 as "sq_num_shift8", sq_lock, sq_wqe_num, sq_wqe_mask,
            rings.sq_wqe_daddr as "sq_wqe_daddr", rings.sq_dbrec as "sq_dbrec",
            rings.sq_db as "sq_db", rings.cq_sq.cqe_daddr as "cq_sq.cqe_daddr",
            nic_handler, mem_type);
        let first = offset_of!($ours, sq_num_shift8_be);
        let words = width(|it: &$ours| &it.sq_num_shift8_be) / 4;
        println!("FIELD({QUEUE}, sq_num_shift8_be, {first}, 4)");
        for count in 1..words {
            println!("FIELD({QUEUE}, sq_num_shift8_be_{count}ds, {}, 4)", first + 4 * count);
        }
    }};
}

fn queues() {
    const COMPLETIONS: &str = "doca_gpu_dev_verbs_cq";
    since("2.30.3", || queue!(QueueV1), || queue!(QueueV0));
    fields!(device::CompletionQueue, COMPLETIONS;
        cqe_daddr, cq_num, cqe_num, dbrec, cqe_ci, cqe_mask, cqe_size, cqe_rsvd, mem_type);
    let ring_type = || {
        fields!(device::CompletionQueue, COMPLETIONS; cq_type);
        equal("DOCA_GPUNETIO_VERBS_CQ_64B", 0);
    };
    since("2.31.2", ring_type, || ());
    equal("DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB", device::HANDLER_GPU_DOORBELL);
    equal("DOCA_GPUNETIO_VERBS_MEM_TYPE_GPU", device::MEMORY_GPU);
    equal("DOCA_GPUNETIO_VERBS_MKEY_SWAPPED", 1);
}

fn contexts() {
    structure!(Window, "ncclGinGdakiMemHandle"; rkeys, lkey);
    structure!(Table, "Table"; buffer, rkeys, lkey);
    since("2.29.7", || fields!(Table, "Table"; offset), || ());
    fields!(Context, CONTEXT; gdqp, companion_gdqp, counters_table, signals_table, sink_buffer_lkey);
    since(
        "2.30.7",
        || structure!(Context, CONTEXT; last_issued_get, last_visible_get),
        || equal(&format!("sizeof({CONTEXT})"), device::CONTEXT_V1_BYTES),
    );
    since("2.32.3", || fields!(Context, CONTEXT; use_mcst), || ());
}

fn requests_and_completions() {
    let named = |name| format!("doca_gpunetio_ib_mlx5_{name}");
    structure!(ControlSegment, named("wqe_ctrl_seg");
        queue_and_segments as "qpn_ds", flags as "fm_ce_se", immediate as "imm");
    // The headers have one big-endian word for these three.
    let first_word = format!("offsetof({}, opmod_idx_opcode)", named("wqe_ctrl_seg"));
    equal(&first_word, offset_of!(ControlSegment, modifier));
    equal(
        &format!("{first_word} + 2 - DOCA_GPUNETIO_VERBS_WQE_IDX_SHIFT / 8"),
        offset_of!(ControlSegment, index),
    );
    equal(&format!("{first_word} + 3"), offset_of!(ControlSegment, opcode));
    structure!(RemoteSegment, named("wqe_raddr_seg"); address as "raddr", key as "rkey");
    structure!(DataSegment, named("wqe_data_seg");
        length as "byte_count", key as "lkey", address as "addr");
    structure!(AtomicSegment, named("wqe_atomic_seg"); addend as "swap_add", compare);
    structure!(WaitSegment, "WaitSegment"; index as "max_index", queue as "qpn_cqn");
    structure!(Completion, named("cqe64");
        opcode_and_queue as "sop_drop_qpn", wqe_counter, signature, op_own);
    structure!(Completion, named("err_cqe_ex");
        syndrome, opcode_and_queue as "s_wqe_opcode_qpn", wqe_counter, op_own);

    equal("sizeof(doca_gpu_dev_verbs_wqe)", mlx5::SLOT_BYTES);
    equal("DOCA_GPUNETIO_VERBS_CQE_SIZE", mlx5::SLOT_BYTES);
    equal("DOCA_GPUNETIO_VERBS_MAX_TRANSFER_SIZE", mlx5::MAX_TRANSFER);
    equal("DOCA_GPUNETIO_IB_MLX5_INLINE_SEG", mlx5::INLINE);
    equal(
        "DOCA_GPUNETIO_IB_MLX5_CQE_INVALID << DOCA_GPUNETIO_VERBS_MLX5_CQE_OPCODE_SHIFT \
         | DOCA_GPUNETIO_IB_MLX5_CQE_OWNER_MASK",
        mlx5::CQE_EMPTY,
    );
    for (name, ours) in [
        ("OPCODE_NOP", opcode::NOP),
        ("OPCODE_RDMA_WRITE", opcode::RDMA_WRITE),
        ("OPCODE_WAIT", opcode::WAIT),
        ("OPCODE_RDMA_READ", opcode::RDMA_READ),
        ("OPCODE_ATOMIC_FA", opcode::ATOMIC_FA),
        ("OPCODE_DUMP", opcode::DUMP),
        ("WQE_CTRL_CQ_UPDATE", mlx5::COMPLETION_WANTED),
        ("CQE_REQ", mlx5::CQE_SUCCESS),
        ("CQE_REQ_ERR", mlx5::CQE_ERROR),
    ] {
        equal(&format!("DOCA_GPUNETIO_IB_MLX5_{name}"), ours);
    }
}

fn main() {
    if std::env::args().nth(1).is_some_and(|it| it == "nvshmem") {
        return nvshmem::all();
    }
    queues();
    contexts();
    requests_and_completions();
}
