//! Tests through the public API. All but one need devices, which `ci/test-rdma` provides:
//! `data_path` runs on both Soft-RoCE and the stand-in, and the other modules on what they name.

mod data_path;
mod old_release;
mod soft_roce;
mod stand_in;
mod support;

#[test]
fn disabling_rdma_finds_nothing_and_says_why() {
    let found = genever_rdma::discover(&support::settings("NCCL_IB_DISABLE=1"));
    assert!(found.nics.is_empty());
    assert_eq!(found.left_out, ["NCCL_IB_DISABLE is set"]);
}
