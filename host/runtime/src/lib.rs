//! The runtime of warpwire: communicators, windows, devcomms and streams, on a GPU or the emulator.
//!
//! This crate is internal: `warpwire` re-exports what is public.

// Each module imports only those before it.
pub mod route;

pub mod settings;

mod caller;

mod deadline;

pub mod identity;

pub mod requirements;

pub mod cuda;

mod device;

pub mod memory;

mod watchdog;

mod status;

mod control;
mod relay;

mod report;

pub mod collective;

mod hold;

mod live;

pub mod queue;

mod network_config;

mod topology;

mod rank;

mod symmetric;

mod inspector;

mod network;

mod stall;

pub mod communicator;

mod loading;

pub mod window;

pub mod devcomm;

pub mod stream;

mod launch;

pub mod foreign;

pub mod library;

pub mod rma;

pub mod suspend;

mod multimem;

pub mod layer;

pub mod lifecycle;
