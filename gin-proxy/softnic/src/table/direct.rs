//! The functions of libmlx5.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use warpwire_rdma::sys::*;

use super::{Public, behind, device, domain, pointer, release, status};
use crate::devx::{EQN, Object, Umem};
use crate::doorbell::Uar;
use crate::memory::{PAGE, Place, check_access};
use crate::nic::{Shared, State};
use crate::refusal::{Result, refusal, require};

/// `mlx5dv_devx_obj`, which has nothing public.
#[repr(C)]
struct Opaque;

impl Public for Opaque {
    type Own = Object;
}

impl Public for mlx5dv_devx_umem {
    type Own = ();
}

impl Public for mlx5dv_devx_uar {
    type Own = ();
}

pub(super) extern "C" fn is_supported(device: *mut ibv_device) -> bool {
    device::index_of(device).is_some()
}

pub(super) unsafe extern "C" fn open(
    device: *mut ibv_device,
    attributes: *mut mlx5dv_context_attr,
) -> *mut ibv_context {
    let mlx5dv_context_attr { flags, comp_mask } = attributes.as_ref().copied().unwrap_or_default();
    if flags & !MLX5DV_CONTEXT_FLAGS_DEVX != 0 || comp_mask != 0 {
        return pointer(Err(refusal!(EINVAL, "the flags are {flags:#x}, the mask {comp_mask:#x}")));
    }
    pointer(device::open_with(device, flags != 0))
}

pub(super) unsafe extern "C" fn expose(objects: *mut mlx5dv_obj, kinds: u64) -> c_int {
    let (pd, ah) = (u64::from(MLX5DV_OBJ_PD), u64::from(MLX5DV_OBJ_AH));
    if kinds & !(pd | ah) != 0 {
        return refusal!(EOPNOTSUPP, "only a PD or an address handle can be exposed").report();
    }
    let objects = &*objects;
    if kinds & pd != 0 {
        objects.pd.out.write(mlx5dv_pd { pdn: *behind(objects.pd.in_).1, comp_mask: 0 });
    }
    if kinds & ah != 0 {
        let av = std::ptr::from_ref(behind(objects.ah.in_).1).cast_mut();
        objects.ah.out.write(mlx5dv_ah { av, comp_mask: 0 });
    }
    0
}

/// A call that needs a context that was opened for DEVX.
unsafe fn devx<T>(
    context: *mut ibv_context,
    call: impl FnOnce(&Arc<Shared>, &mut State) -> Result<T>,
) -> Result<T> {
    let (shared, own) = behind(context);
    shared.call(|state| {
        require!(EOPNOTSUPP: own.devx, "the device was not opened with MLX5DV_CONTEXT_FLAGS_DEVX");
        call(shared, state)
    })
}

unsafe fn mailboxes<'a>(
    (input, input_bytes): (*const c_void, usize),
    (output, output_bytes): (*mut c_void, usize),
) -> (&'a [u8], &'a mut [u8]) {
    let input = std::slice::from_raw_parts(input.cast(), input_bytes);
    (input, std::slice::from_raw_parts_mut(output.cast(), output_bytes))
}

pub(super) unsafe extern "C" fn create(
    context: *mut ibv_context,
    input: *const c_void,
    input_bytes: usize,
    output: *mut c_void,
    output_bytes: usize,
) -> *mut mlx5dv_devx_obj {
    let (input, output) = mailboxes((input, input_bytes), (output, output_bytes));
    pointer(devx(context, |shared, state| {
        Ok(Opaque.hand_out(shared, state.create_object(input, output)?).cast())
    }))
}

pub(super) unsafe extern "C" fn modify(
    object: *mut mlx5dv_devx_obj,
    input: *const c_void,
    input_bytes: usize,
    output: *mut c_void,
    output_bytes: usize,
) -> c_int {
    let (input, output) = mailboxes((input, input_bytes), (output, output_bytes));
    let (shared, &object) = behind(object.cast::<Opaque>());
    status(shared.call(|state| state.modify_object(object, input, output)))
}

pub(super) unsafe extern "C" fn destroy(handle: *mut mlx5dv_devx_obj) -> c_int {
    let (shared, &object) = behind(handle.cast::<Opaque>());
    release(handle.cast::<Opaque>(), shared.call(|state| state.destroy_object(object)))
}

pub(super) unsafe extern "C" fn register_umem(
    context: *mut ibv_context,
    asked: *mut mlx5dv_devx_umem_in,
) -> *mut mlx5dv_devx_umem {
    let mlx5dv_devx_umem_in { addr, size, access, pgsz_bitmap, comp_mask, dmabuf_fd } = *asked;
    let place = domain::locate(context, |options| match u32::try_from(comp_mask) {
        Ok(0) => Place::at_address(options, addr as u64, size as u64),
        // The address is then an offset.
        Ok(MLX5DV_UMEM_MASK_DMABUF) => {
            Place::in_dmabuf(options, dmabuf_fd, addr as u64, size as u64)
        }
        _ => Err(refusal!(EOPNOTSUPP, "comp_mask is {comp_mask:#x}")),
    });
    pointer(devx(context, |shared, state| {
        let place = place?;
        check_access(access)?;
        require!(pgsz_bitmap & PAGE != 0, "pgsz_bitmap {pgsz_bitmap:#x} lacks pages of {PAGE}");
        require!(place.address % PAGE == 0, "a umem at {:#x} is not page-aligned", place.address);
        let umem_id = state.number()?;
        state.umems.insert(umem_id, Umem { place, flags: access });
        Ok(mlx5dv_devx_umem { umem_id }.hand_out(shared, ()))
    }))
}

pub(super) unsafe extern "C" fn deregister_umem(umem: *mut mlx5dv_devx_umem) -> c_int {
    release(umem, behind(umem).0.call(|state| state.destroy_umem((*umem).umem_id)))
}

pub(super) unsafe extern "C" fn allocate_uar(
    context: *mut ibv_context,
    kind: u32,
) -> *mut mlx5dv_devx_uar {
    pointer(devx(context, |shared, state| {
        let dedicated = kind == UAR_DEDICATED && !state.options.no_dedicated_uar;
        let known = dedicated || matches!(kind, UAR_BLUEFLAME | UAR_SHARED);
        require!(EOPNOTSUPP: known, "there are no UARs of kind {kind:#x}");
        let (page_id, uar) = (state.number()?, Arc::new(Uar::new()?));
        let (reg_addr, base_addr) = (uar.register().as_ptr().cast(), uar.base().cast());
        state.uars.insert(page_id, uar);
        state.dedicated_uars.extend(dedicated.then_some(page_id));
        let uar = mlx5dv_devx_uar { reg_addr, base_addr, page_id, mmap_off: 0, comp_mask: 0 };
        Ok(uar.hand_out(shared, ()))
    }))
}

pub(super) unsafe extern "C" fn free_uar(handle: *mut mlx5dv_devx_uar) {
    let page = (*handle).page_id;
    behind(handle).0.change(|state| {
        state.dedicated_uars.remove(&page);
        if state.uars.remove(&page).is_some_and(|uar| Arc::strong_count(&uar) > 1) {
            state.log.error(format!("UAR {page:#x} was freed before its QP"));
        }
    });
    release(handle, Ok(()));
}

pub(super) unsafe extern "C" fn query_eqn(
    context: *mut ibv_context,
    vector: u32,
    eqn: *mut u32,
) -> c_int {
    status(devx(context, |_, _| {
        require!(vector == 0, "there is no completion vector {vector}");
        eqn.write(EQN);
        Ok(())
    }))
}
