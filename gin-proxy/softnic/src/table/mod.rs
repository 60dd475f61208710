//! The C functions. Each has the contract of its namesake, and one demand more, since software
//! cannot pin pages: registered memory stays mapped until it is deregistered.
#![allow(unsafe_op_in_unsafe_fn, reason = "each pointer is valid by the C function's contract")]

mod device;
mod direct;
mod domain;
mod post;
mod queue_pair;

use std::ffi::c_int;
use std::sync::Arc;

use warpwire_rdma::sys::{Api, ibv_context};

use super::nic::{Opened, Shared};
use super::refusal::{Refusal, Result};

/// The functions of the software NIC.
pub fn api() -> &'static Api {
    static API: Api = Api {
        ibv_get_device_list: Some(device::list),
        ibv_free_device_list: Some(device::free_list),
        ibv_get_device_name: Some(device::name),
        ibv_open_device: Some(device::open),
        ibv_close_device: Some(device::close),
        ibv_query_device: Some(device::query),
        ibv_query_port: Some(device::query_port),
        _ibv_query_gid_ex: Some(device::query_gid),
        ibv_query_pkey: Some(device::query_partition),
        ibv_get_async_event: Some(device::next_event),
        ibv_ack_async_event: Some(device::acknowledge_event),
        ibv_alloc_pd: Some(domain::allocate),
        ibv_dealloc_pd: Some(domain::free),
        ibv_reg_mr_iova2: Some(domain::register),
        ibv_reg_dmabuf_mr: Some(domain::register_dmabuf),
        ibv_dereg_mr: Some(domain::deregister),
        ibv_create_ah: Some(domain::create_ah),
        ibv_destroy_ah: Some(domain::destroy_ah),
        ibv_create_cq: Some(post::create_cq),
        ibv_destroy_cq: Some(post::destroy_cq),
        ibv_create_qp: Some(queue_pair::create),
        ibv_modify_qp: Some(queue_pair::modify),
        ibv_query_qp: Some(queue_pair::query),
        ibv_destroy_qp: Some(queue_pair::destroy),
        mlx5dv_is_supported: Some(direct::is_supported),
        mlx5dv_open_device: Some(direct::open),
        mlx5dv_create_qp: Some(queue_pair::create_direct),
        mlx5dv_init_obj: Some(direct::expose),
        mlx5dv_devx_obj_create: Some(direct::create),
        mlx5dv_devx_obj_modify: Some(direct::modify),
        mlx5dv_devx_obj_destroy: Some(direct::destroy),
        mlx5dv_devx_umem_reg_ex: Some(direct::register_umem),
        mlx5dv_devx_umem_dereg: Some(direct::deregister_umem),
        mlx5dv_devx_alloc_uar: Some(direct::allocate_uar),
        mlx5dv_devx_free_uar: Some(direct::free_uar),
        mlx5dv_devx_query_eqn: Some(direct::query_eqn),
    };
    &API
}

/// What a caller's pointer leads to: the C structure, and behind it our own part.
#[repr(C)]
struct Handle<C, T> {
    public: C,
    shared: Arc<Shared>,
    own: T,
}

/// A C structure that we hand out, and what we keep behind it.
trait Public: Sized {
    type Own;

    fn hand_out(self, shared: &Arc<Shared>, own: Self::Own) -> *mut Self {
        Box::into_raw(Box::new(Handle { public: self, shared: shared.clone(), own })).cast()
    }
}

/// The NIC of a live handle, and our part of it.
unsafe fn behind<'a, C: Public>(handle: *mut C) -> (&'a Arc<Shared>, &'a C::Own) {
    let handle = handle.cast::<Handle<C, C::Own>>();
    (&(*handle).shared, &(*handle).own)
}

/// Frees a handle, unless its object's destruction was refused.
unsafe fn release<C: Public>(handle: *mut C, destroyed: Result) -> c_int {
    status(destroyed.map(|()| drop(Box::from_raw(handle.cast::<Handle<C, C::Own>>()))))
}

struct OpenedDevice {
    _opened: Opened,
    devx: bool,
}

impl Public for ibv_context {
    type Own = OpenedDevice;
}

/// # Safety
/// The context is open, and ours.
pub(super) unsafe fn shared<'a>(context: *mut ibv_context) -> &'a Arc<Shared> {
    behind(context).0
}

fn status(result: Result) -> c_int {
    result.map_or_else(Refusal::report, |()| 0)
}

fn pointer<T>(result: Result<*mut T>) -> *mut T {
    result.unwrap_or_else(|refusal| {
        refusal.report();
        std::ptr::null_mut()
    })
}
