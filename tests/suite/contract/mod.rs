//! The contract that every route keeps. Nothing here needs a peer's memory to be mapped, and nothing
//! relies on more than the contract promises.

mod barriers;
mod bounds;
mod collectives;
mod deadlines;
mod faults;
mod groups;
mod ordering;
mod signals;
mod sizes;
mod teams;
