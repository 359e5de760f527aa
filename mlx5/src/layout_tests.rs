//! Compares `layout` with Linux's `mlx5_ifc.h` and `sys` with rdma-core's `mlx5dv.h`, each as a C
//! compiler reads it.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use crate::layout::{Field, OPERATIONS, STRUCTURES, query_qp_in};
use crate::sys::*;

/// The offset and the size of a field or a structure, in bits.
fn probe(name: &str) -> (usize, usize) {
    let program = std::env::var_os("CONNECTX_PROBE")
        .expect("CONNECTX_PROBE names the virtual ConnectX's probe");
    let output = Command::new(program).arg(name).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let line = String::from_utf8(output.stdout).unwrap();
    let mut numbers = line.split_whitespace().skip(1).map(|word| word.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

#[test]
#[ignore = "needs the kernel's header: run ci/test-mlx5"]
fn commands_match_the_kernels_header() {
    const TRANSITIONS: [&str; 3] = ["rst2init_qp_in", "init2rtr_qp_in", "rtr2rts_qp_in"];
    for operation in OPERATIONS {
        let bytes = |end| probe(&format!("{}_{end}", operation.name.to_lowercase())).1 / 8;
        // This answer ends with an extension that comes only when it is asked for.
        let output = match operation.name {
            "QUERY_QP" => probe("query_qp_out.qp_pas_or_qpc_ext_and_pas").0 / 8,
            _ => bytes("out"),
        };
        assert_eq!((operation.input, operation.output), (bytes("in"), output), "{operation:?}");
    }
    for &(structure, start, fields) in STRUCTURES {
        for &(name, Field { offset, bits }) in fields {
            assert_eq!(
                (offset - start, bits),
                probe(&format!("{structure}.{name}")),
                "{structure}.{name}"
            );
        }
        let holders = [&["create_qp_in", "query_qp_out"][..], &TRANSITIONS].concat();
        let within =
            |member: &str| holders.iter().map(|holder| format!("{holder}.{member}")).collect();
        let places: Vec<String> = match structure {
            "cmd_hca_cap" | "cmd_hca_cap_2" | "roce_cap" => {
                vec!["query_hca_cap_out.capability".into()]
            }
            "cqc" => vec!["create_cq_in.cq_context".into()],
            "qpc" => within("qpc"),
            "ads" => within("qpc.primary_address_path"),
            whole => vec![whole.into()],
        };
        for place in places {
            assert_eq!(start, probe(&place).0, "{place}");
        }
    }
    for transition in TRANSITIONS {
        assert_eq!(
            probe(&format!("{transition}.qpn")),
            (query_qp_in::qpn.offset, query_qp_in::qpn.bits)
        );
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev: run ci/test-mlx5"]
fn structures_and_constants_match_the_c_header() {
    macro_rules! offsets {
        ($($name:ident { $($field:ident),* })*) => {
            vec![$($((
                format!("offsetof(struct {}, {})", stringify!($name), stringify!($field)),
                offset_of!($name, $field),
            ),)*)*]
        };
    }
    macro_rules! values {
        ($($name:ident)*) => { [$((stringify!($name).to_owned(), $name as usize)),*] };
    }
    macro_rules! sizes {
        ($($name:ident)*) => { [$((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>())),*] };
    }
    let mut claims = offsets!(
        mlx5dv_obj { ah, pd }
        mlx5dv_pd { pdn, comp_mask }
        mlx5dv_ah { av, comp_mask }
        mlx5_wqe_av { rmac }
        mlx5dv_devx_uar { reg_addr, base_addr, page_id }
        mlx5dv_devx_event_channel { fd }
        mlx5dv_devx_umem { umem_id }
        mlx5dv_devx_umem_in { addr, size, access, pgsz_bitmap, comp_mask, dmabuf_fd }
    );
    claims.extend(sizes!(mlx5dv_pd mlx5dv_ah mlx5dv_devx_umem_in));
    claims.extend(
        values!(MLX5DV_OBJ_AH MLX5DV_OBJ_PD MLX5DV_UAR_ALLOC_TYPE_BF MLX5DV_UAR_ALLOC_TYPE_NC
        MLX5DV_UMEM_MASK_DMABUF IBV_ACCESS_LOCAL_WRITE
        MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA),
    );
    claims.extend([
        ("offsetof(struct mlx5dv_obj, pd.out)".to_owned(), offset_of!(mlx5dv_obj, pd.description)),
        ("4 * MLX5_SND_DBR".to_owned(), crate::SEND_RECORD),
        ("MLX5_CQ_DB_REQ_NOT_SOL".to_owned(), crate::layout::ARM_FOR_ERRORS as usize),
        ("MLX5_CQ_DOORBELL".to_owned(), crate::uar::ARM_OFFSET as usize),
    ]);
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n");
    let mut claim = |expression: &str, value: usize| {
        writeln!(source, r#"_Static_assert(({expression}) == {value}, "Rust has {value}");"#)
            .unwrap();
    };
    claims.iter().for_each(|(expression, value)| claim(expression, *value));
    let dedicated = "MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED";
    let value = MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED;
    writeln!(source, "#ifdef {dedicated}\n_Static_assert({dedicated} == {value}, \"\");\n#endif")
        .unwrap();

    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let compiler = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
}
