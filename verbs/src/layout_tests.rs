//! Compares `sys` with what a C compiler makes of the real header, and with rdma-sys.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use crate::sys::{self, *};

fn size_of_field<S, F>(_: fn(&S) -> *const F) -> usize {
    size_of::<F>()
}

/// For each field, a C expression for its offset and one for its size, with Rust's values.
macro_rules! fields {
    ($module:ident: $($name:ident { $($($field:ident).+),* })*) => {
        vec![$($({
            let (name, field) = (stringify!($name), stringify!($($field).+));
            #[allow(unused_unsafe)]
            // SAFETY: the closure is never called; only its type is used.
            let size = size_of_field(|it: &$module::$name| unsafe { &raw const it.$($field).+ });
            [
                (format!("offsetof(struct {name}, {field})"), offset_of!($module::$name, $($field).+)),
                (format!("sizeof(((struct {name} *)0)->{field})"), size),
            ]
        },)*)*].concat()
    };
}

macro_rules! sizes {
    ($module:ident: $($name:ident)*) => {
        vec![$((format!("sizeof(struct {})", stringify!($name)), size_of::<$module::$name>())),*]
    };
}

/// Everything that has the same name in C, in `sys` and in rdma-sys.
macro_rules! common_layout {
    ($module:ident) => {
        [
            sizes!($module: ibv_device ibv_context ibv_context_ops ibv_device_attr ibv_gid_entry
                ibv_async_event ibv_mr ibv_qp_cap ibv_qp_init_attr ibv_global_route ibv_ah_attr
                ibv_qp_attr ibv_sge ibv_send_wr ibv_recv_wr ibv_wc),
            fields!($module:
                ibv_device { transport_type, name, ibdev_path }
                ibv_context { device, ops, async_fd, abi_compat }
                ibv_context_ops { poll_cq, post_send, post_recv }
                ibv_device_attr {
                    node_guid, sys_image_guid, max_qp, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap,
                    phys_port_cnt
                }
                ibv_port_attr {
                    state, active_mtu, gid_tbl_len, max_msg_sz, lid, active_width, active_speed,
                    link_layer, flags, port_cap_flags2
                }
                ibv_gid_entry { gid, gid_type }
                ibv_async_event { element, element.port_num, event_type }
                ibv_mr { lkey, rkey }
                ibv_qp { qp_num }
                ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
                ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type }
                ibv_global_route { dgid, sgid_index, hop_limit, traffic_class }
                ibv_ah_attr { grh, dlid, sl, is_global, port_num }
                ibv_qp_attr {
                    qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr,
                    pkey_index, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout,
                    retry_cnt, rnr_retry
                }
                ibv_sge { addr, length, lkey }
                ibv_send_wr {
                    wr_id, next, sg_list, num_sge, opcode, send_flags, wr, wr.rdma.remote_addr,
                    wr.rdma.rkey, wr.atomic.remote_addr, wr.atomic.compare_add, wr.atomic.swap,
                    wr.atomic.rkey
                }
                ibv_recv_wr { wr_id, next, sg_list, num_sge }
                ibv_wc { wr_id, status, vendor_err, byte_len, qp_num, wc_flags }
            ),
        ]
        .concat()
    };
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev: run ci/test-rdma"]
fn layouts_and_constants_match_the_c_header() {
    let mut claims = common_layout!(sys);
    claims.extend(fields!(sys: ibv_send_wr { imm_data } ibv_wc { imm_data }));
    claims.extend(fields!(sys: ibv_ece { vendor_id, options, comp_mask }));
    claims.extend(sizes!(sys: ibv_ece));
    claims.extend(CONSTANTS.iter().map(|&(name, value)| (name.to_owned(), value)));
    // The extended context grows at its front, so its fields are measured from its end.
    for (field, offset) in [
        ("query_port", offset_of!(verbs_context, query_port)),
        ("sz", offset_of!(verbs_context, sz)),
        ("context", offset_of!(verbs_context, context)),
    ] {
        let from_end =
            format!("sizeof(struct verbs_context) - offsetof(struct verbs_context, {field})");
        claims.push((from_end, size_of::<verbs_context>() - offset));
    }
    // Older headers end just where `active_speed_ex` begins.
    let port_size = "sizeof(struct ibv_port_attr)";
    let (older, newer) = (offset_of!(ibv_port_attr, active_speed_ex), size_of::<ibv_port_attr>());
    claims.push((format!("{port_size} == {older} || {port_size} == {newer}"), 1));

    let mut probe = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    for (expression, value) in claims {
        writeln!(probe, r#"_Static_assert(({expression}) == {value}, "Rust has {value}");"#)
            .unwrap();
    }
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&source, probe).unwrap();
    let compiler = Command::new("cc").arg("-fsyntax-only").arg(source.path()).output().unwrap();
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
}

#[test]
#[cfg(feature = "check-rdma-sys")]
fn layouts_match_rdma_sys() {
    for (ours, theirs) in common_layout!(sys).into_iter().zip(common_layout!(rdma_sys)) {
        assert_eq!(ours, theirs);
    }
    assert_eq!(
        [offset_of!(ibv_send_wr, imm_data), offset_of!(ibv_wc, imm_data)],
        [
            offset_of!(rdma_sys::ibv_send_wr, imm_data_invalidated_rkey_union),
            offset_of!(rdma_sys::ibv_wc, imm_data_invalidated_rkey_union),
        ]
    );
}
