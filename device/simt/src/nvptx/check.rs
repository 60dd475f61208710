//! The hooks of the emulator's race checker. On a GPU they are nothing.

use crate::event::Event;

/// A flush, as the checker knows it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket(());

/// See [`quiet`].
pub struct Quiet(());

/// Never.
#[inline(always)]
pub const fn is_on() -> bool {
    false
}

/// Does nothing.
#[inline(always)]
pub fn note(_: &Event<'_>) {}

/// Does nothing.
#[inline(always)]
pub fn access(_: &Event<'_>) {}

/// Does nothing.
#[inline(always)]
pub fn begin_flush(_context: u32) -> Ticket {
    Ticket(())
}

/// Does nothing.
#[inline(always)]
pub fn flushed(_: Ticket) {}

/// Does nothing.
#[inline(always)]
pub fn quiet() -> Quiet {
    Quiet(())
}
