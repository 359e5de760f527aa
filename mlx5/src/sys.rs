//! The part of `<infiniband/mlx5dv.h>` that we use, under its C names.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

pub const MLX5DV_OBJ_AH: u64 = 1 << 5;
pub const MLX5DV_OBJ_PD: u64 = 1 << 6;
pub const MLX5DV_UAR_ALLOC_TYPE_BF: u32 = 0;
pub const MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;
/// From rdma-core 46. Earlier releases refuse it.
pub const MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED: u32 = 1 << 31;
pub const MLX5DV_UMEM_MASK_DMABUF: u64 = 1;
pub const MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA: u32 = 1;
pub const IBV_ACCESS_LOCAL_WRITE: u32 = 1;

/// A verbs object, and the structure that `mlx5dv_init_obj` fills in for it. The C names are `in`
/// and `out`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct described {
    pub object: *mut c_void,
    pub description: *mut c_void,
}

/// Only the pairs that the call's mask names are read.
#[repr(C)]
#[derive(Default)]
pub struct mlx5dv_obj {
    _queues_and_memory: [described; 5],
    pub ah: described,
    pub pd: described,
}

#[repr(C)]
#[derive(Default)]
pub struct mlx5dv_pd {
    pub pdn: u32,
    pub comp_mask: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct mlx5dv_ah {
    pub av: *const mlx5_wqe_av,
    pub comp_mask: u64,
}

#[repr(C)]
pub struct mlx5_wqe_av {
    _keys_and_lid: [u8; 20],
    pub rmac: [u8; 6],
}

#[repr(C)]
pub struct mlx5dv_devx_uar {
    pub reg_addr: *mut c_void,
    pub base_addr: *mut c_void,
    pub page_id: u32,
}

#[repr(C)]
pub struct mlx5dv_devx_event_channel {
    pub fd: c_int,
}

#[repr(C)]
pub struct mlx5dv_devx_umem {
    pub umem_id: u32,
}

#[repr(C)]
pub struct mlx5dv_devx_umem_in {
    pub addr: *mut c_void,
    pub size: usize,
    pub access: u32,
    pub pgsz_bitmap: u64,
    pub comp_mask: u64,
    pub dmabuf_fd: c_int,
}
