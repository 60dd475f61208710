//! A ConnectX in software, behind the function table of libibverbs and libmlx5.
//!
//! It exists to test the code above that table, so it refuses whatever hardware might, and shares no
//! encoder, decoder or offset with that code. Each opened device is a NIC with an address and a
//! task of its own. It reaches the other NICs of this user and machine through Unix sockets.

mod address;
mod bus;
mod completion;
mod control;
mod detour;
mod devx;
mod doorbell;
mod events;
mod memory;
mod nic;
mod options;
mod queue;
mod refusal;
mod requester;
mod responder;
mod table;
mod wire;
mod work;

pub use bus::{CopyEngine, Step};
pub use control::{Nic, with};
pub use devx::ifc::{CONSTANTS, Field, LAYOUTS, Layout};
pub use memory::{Dmabuf, attach, readable};
pub use options::{Fault, Options};
pub use table::api;
