//! The numbers that name a choice. The header has them too, with `WARPWIRE_` in front.

/// The transfer adds to a signal.
pub const SIGNAL: u64 = 1;
/// That signal is weak.
pub const WEAK: u64 = 2;
/// The transfer ticks a counter; or the index is a counter's.
pub const COUNTER: u64 = 4;
/// The wait is for one peer.
pub const FROM_PEER: u64 = 8;

/// The team of all ranks.
pub const WORLD: u64 = 0;
/// The direct team.
pub const DIRECT: u64 = 1;
/// The rail.
pub const RAIL: u64 = 2;

/// The group arrives at the barrier.
pub const ARRIVE: u64 = 1;
/// The group waits at the barrier.
pub const WAIT: u64 = 2;

/// A sum is of `f32`s.
pub const FLOAT: u64 = 0;
/// It is of IEEE halves.
pub const HALF: u64 = 1;
/// It is of bfloat16s.
pub const BFLOAT: u64 = 2;

/// A remote atomic adds.
pub const FETCH_ADD: u64 = 0;
/// It stores.
pub const SWAP: u64 = 1;
/// It stores if it finds what it expects.
pub const COMPARE_SWAP: u64 = 2;

/// A comparison holds if the signal is less than the value. The three can be combined, but not all at once.
pub const LESS: u64 = 1;
/// It holds if they are equal.
pub const EQUAL: u64 = 2;
/// It holds if the signal is greater.
pub const GREATER: u64 = 4;
