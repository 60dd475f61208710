//! libibverbs and libmlx5, as one table of functions that is filled at run time.
//!
//! The software NIC fills the same table, so nothing above it knows which it has.

#[allow(
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    reason = "generated"
)]
mod bindings;

use std::io;

pub use bindings::{warpwire_api as Api, *};
use libloading::Library;

/// `ibv_port_attr::link_layer` of a RoCE port. The header's enum has no name for bindgen to find.
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
/// In `ibv_port_attr::flags`: even an InfiniBand port needs a global route header.
pub const IBV_QPF_GRH_REQUIRED: u8 = 1;
/// A UAR with BlueFlame, of which only the doorbell is used.
pub const UAR_BLUEFLAME: u32 = 0;
/// The uncached UAR that a whole context shares.
pub const UAR_SHARED: u32 = 1;
/// An uncached UAR of one's own. It is newer than the headers.
pub const UAR_DEDICATED: u32 = 1 << 31;

/// A queue pair whose writes can land in any order. Its reads and atomics still follow all that was posted before them, and
/// its completions keep their order. Both ends need it. It is newer than the headers.
pub const MLX5DV_QP_CREATE_OOO_DP: u32 = 1 << 7;

/// `entry!(api, ibv_open_device)`: that function, or an error that says that the library lacks it.
#[macro_export]
macro_rules! entry {
    ($api:expr, $name:ident) => {
        $api.$name.ok_or_else(|| $crate::sys::lacks(stringify!($name)))
    };
}

#[doc(hidden)]
pub fn lacks(name: &str) -> io::Error {
    let message = format!("the library has no {name}; rdma-core 44 or later has");
    io::Error::new(io::ErrorKind::Unsupported, message)
}

/// Loads a library for good, and copies the functions that it has into `$api`.
macro_rules! fill {
    ($api:ident, $path:expr, $($name:ident)*) => {{
        // SAFETY: the user named this library, and its initialisers are trusted like the rest of it.
        let library = unsafe { Library::new($path) }.map_err(|cause| unloadable($path, &cause))?;
        // SAFETY: each field has the type of the C function of its name, which is never unloaded.
        $($api.$name = unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol);)*
        std::mem::forget(library);
    }};
}

fn unloadable(path: &str, error: &libloading::Error) -> io::Error {
    let cause = std::error::Error::source(error).map_or(error.to_string(), ToString::to_string);
    io::Error::new(io::ErrorKind::NotFound, format!("cannot load {path}: {cause}"))
}

impl Api {
    /// The verbs of the libibverbs at `path`.
    pub fn verbs(path: &str) -> io::Result<Self> {
        let mut api = Self::default();
        fill!(api, path,
            ibv_get_device_list ibv_free_device_list ibv_get_device_name ibv_open_device
            ibv_close_device ibv_query_device ibv_query_port _ibv_query_gid_ex ibv_alloc_pd
            ibv_dealloc_pd ibv_reg_mr_iova2 ibv_reg_dmabuf_mr ibv_dereg_mr ibv_create_cq
            ibv_destroy_cq ibv_create_qp ibv_modify_qp ibv_destroy_qp ibv_create_ah ibv_destroy_ah
            ibv_query_qp ibv_query_pkey ibv_get_async_event ibv_ack_async_event
        );
        Ok(api)
    }

    /// Adds the direct verbs and DEVX of the libmlx5 at `path`.
    pub fn with_mlx5(self, path: &str) -> io::Result<Self> {
        let mut api = self;
        fill!(api, path,
            mlx5dv_is_supported mlx5dv_open_device mlx5dv_init_obj mlx5dv_create_qp
            mlx5dv_devx_obj_create mlx5dv_devx_obj_modify mlx5dv_devx_obj_destroy
            mlx5dv_devx_umem_reg_ex mlx5dv_devx_umem_dereg mlx5dv_devx_alloc_uar
            mlx5dv_devx_free_uar mlx5dv_devx_query_eqn
        );
        Ok(api)
    }
}
