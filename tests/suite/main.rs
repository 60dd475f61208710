//! The suite for both machines. It reads no files, so the binary runs anywhere.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `WARPWIRE_DEVICE` | `cpu` or `cuda`. By default, a GPU if there is one. |
//! | `WARPWIRE_TEST_ROUTES` | Some of the names in `routes.rs`. By default, all but the extra ones; for MoE, collectives and the like on the emulator, the main ones. |
//! | `WARPWIRE_TEST_NO_SKIP=1` | A test that needs a GPU and has none fails, rather than say that it was skipped. |
//!
//! Ranks are threads on one device, so a GPU needs `CUDA_DEVICE_MAX_CONNECTIONS=32`.

mod atomics;
mod bulk;
mod chaos;
mod collectives;
mod common;
mod contract;
mod emulator;
mod ffi;
mod gdaki;
mod host;
mod language;
mod low_latency;
mod mapped;
mod moe;
mod multimem;
mod norm;
mod one_sided;
mod placement;
mod plugin;
mod prefill;
mod races;
mod reduce;
mod routes;
mod script;
mod simt;
mod soundness;
mod verbs;
