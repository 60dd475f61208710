//! The kernels of the examples and tests. They are all here because only a package's library is
//! compiled to PTX.
#![no_std]

#[path = "../../examples/all_to_all/kernel.rs"]
pub mod all_to_all;
#[path = "../../examples/chaos/kernel.rs"]
pub mod chaos;
#[path = "../../examples/embedding/kernel.rs"]
pub mod embedding;
#[path = "../../examples/gather_matmul/kernel.rs"]
pub mod gather_matmul;
#[path = "../../examples/ring/kernel.rs"]
pub mod ring;
#[path = "../../examples/ring_attention/kernel.rs"]
pub mod ring_attention;
#[path = "../../examples/rms_norm/kernel.rs"]
pub mod rms_norm;
#[path = "../../examples/work_stealing/kernel.rs"]
pub mod work_stealing;

pub mod atomics;
pub mod barriers;
pub mod bulk;
pub mod codegen;
pub mod emulator;
pub mod experts;
pub mod faults;
pub mod language;
pub mod low_latency;
pub mod mapped;
pub mod multimem;
pub mod ordering;
pub mod queues;
pub mod reduce;
pub mod remote;
pub mod script;
pub mod signals;
pub mod simt;
pub mod soundness;
pub mod support;
pub mod teams;
pub mod transfers;
pub mod uneven;
