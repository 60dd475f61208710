//! The contract that every route keeps. Nothing here needs a peer's memory to be mapped, and nothing
//! relies on more than the contract promises.

mod barriers;
mod bounds;
mod collectives;
mod deadlines;
mod faults;
mod flushes;
mod groups;
mod model;
mod notifications;
mod ordering;
mod queues;
mod remote;
mod sessions;
mod signals;
mod sizes;
mod teams;
