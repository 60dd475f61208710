//! The layouts and constants of `nccl.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use warpwire::{DType, ReduceOp, Result};
use warpwire_bootstrap::ensure;
use warpwire_capi_common::pointers::below;

/// `NCCL_VERSION_CODE` of the header that this library follows.
pub(crate) const VERSION: c_int = 23203;
/// `NCCL_CONFIG_UNDEF_INT`.
pub(crate) const UNDEFINED: c_int = c_int::MIN;
const MAGIC: c_uint = 0xcafe_beef;

/// `ncclComm_t`, `ncclWindow_t` and the other handles.
pub(crate) type Handle = *mut ();
/// `cudaStream_t`.
pub(crate) type RawStream = *mut c_void;

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Id(pub(crate) [u8; 128]);

/// The types, by their `ncclDataType_t`.
pub(crate) fn dtype(number: c_int) -> Result<DType> {
    use DType::*;
    const ALL: [DType; 12] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, E4m3, E5m2];
    Ok(ALL[below("datatype", number, ALL.len())?])
}

/// The reductions that are built in, by their `ncclRedOp_t`.
pub(crate) const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];

/// The start of each struct that later versions lengthen.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Header {
    pub(crate) size: usize,
    magic: c_uint,
    pub(crate) version: c_uint,
}

/// A struct that starts with a [`Header`], and for which any bytes are valid.
pub(crate) trait Versioned: Sized {
    /// The macro that C initialises it with.
    const INITIALIZER: &str;
    /// The values of fields that an older caller does not have.
    fn unset() -> Self;

    /// Reads as much as the caller's version has. A null pointer gives `None`.
    unsafe fn read(given: *const Self) -> Result<Option<Self>> {
        let Some(&Header { size, magic, .. }) = given.cast::<Header>().as_ref() else {
            return Ok(None);
        };
        ensure!(
            magic == MAGIC && size >= size_of::<Header>(),
            "the struct was not initialised with {}",
            Self::INITIALIZER
        );
        let mut all = Self::unset();
        given
            .cast::<u8>()
            .copy_to_nonoverlapping((&raw mut all).cast(), size.min(size_of::<Self>()));
        Ok(Some(all))
    }
}

/// `ncclConfig_t`, up to the last field that has an effect.
#[repr(C)]
pub(crate) struct Config {
    pub(crate) header: Header,
    pub(crate) blocking: c_int,
    _cluster_size_and_min_ctas: [c_int; 2],
    pub(crate) max_ctas: c_int,
    pub(crate) net_name: *const c_char,
    _split_share: c_int,
    pub(crate) traffic_class: c_int,
    _name: *const c_char,
    _collnet: c_int,
    pub(crate) cta_policy: c_int,
    _shrink_share_to_graph_usage: [c_int; 5],
    pub(crate) rma_contexts: c_int,
    _p2p_peers_to_launch_order: [c_int; 3],
    pub(crate) rma_signals: c_int,
}

impl Versioned for Config {
    const INITIALIZER: &str = "NCCL_CONFIG_INITIALIZER";

    fn unset() -> Self {
        Self {
            header: Header::default(),
            blocking: UNDEFINED,
            _cluster_size_and_min_ctas: [UNDEFINED; 2],
            max_ctas: UNDEFINED,
            net_name: std::ptr::null(),
            _split_share: UNDEFINED,
            traffic_class: UNDEFINED,
            _name: std::ptr::null(),
            _collnet: UNDEFINED,
            cta_policy: UNDEFINED,
            _shrink_share_to_graph_usage: [UNDEFINED; 5],
            rma_contexts: UNDEFINED,
            _p2p_peers_to_launch_order: [UNDEFINED; 3],
            rma_signals: UNDEFINED,
        }
    }
}

/// `ncclCollConfig_t`.
#[repr(C)]
pub(crate) struct CallConfig {
    _header: Header,
    _extensions: usize,
    _ctas: [c_int; 4],
    pub(crate) algorithms: *const c_char,
    pub(crate) forces_algorithms: c_int,
    _cta_policy: c_int,
    _profiler_tag: u64,
    pub(crate) launch_event: *mut c_void,
}

impl Versioned for CallConfig {
    const INITIALIZER: &str = "NCCL_COLLCONFIG_INITIALIZER";

    fn unset() -> Self {
        // SAFETY: all fields are numbers and pointers.
        unsafe { std::mem::zeroed() }
    }
}

/// `ncclEncryptionConfig_t`, without its key.
#[repr(C)]
#[derive(Default)]
pub(crate) struct EncryptionConfig {
    _header: Header,
    pub(crate) mode: c_int,
}

impl Versioned for EncryptionConfig {
    const INITIALIZER: &str = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";

    fn unset() -> Self {
        Self::default()
    }
}

/// `ncclCommProperties_t`, up to the last field that is not zero.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Properties {
    pub(crate) header: Header,
    pub(crate) rank: c_int,
    pub(crate) ranks: c_int,
    pub(crate) cuda_device: c_int,
    pub(crate) nvml_device: c_int,
    pub(crate) device_api_and_multimem: [u8; 4],
    pub(crate) gin_type: c_int,
    pub(crate) lsa_teams: c_int,
    pub(crate) host_rma: [u8; 4],
    pub(crate) railed_gin_type: [c_int; 2],
    pub(crate) hash: u64,
}

impl Versioned for Properties {
    const INITIALIZER: &str = "NCCL_COMM_PROPERTIES_INITIALIZER";

    fn unset() -> Self {
        Self::default()
    }
}

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
pub(crate) struct WaitDescriptor {
    pub(crate) count: c_int,
    pub(crate) peer: c_int,
    pub(crate) signal: c_int,
    pub(crate) context: c_int,
}

/// `ncclTeam_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Team {
    pub(crate) ranks: c_int,
    pub(crate) rank: c_int,
    pub(crate) stride: c_int,
}
