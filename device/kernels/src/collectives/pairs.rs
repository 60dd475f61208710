//! Sends and receives.
//!
//! Each ordered pair of ranks has a *channel* of its own, made of several FIFOs. A FIFO is a ring of slots on
//! the receiver, with one signal that counts the slots filled and one, back to the sender, that counts those
//! emptied. Piece `i` of a message takes FIFO `i % fifos`, so the two ends need not have the same number of
//! blocks.
//!
//! Where staging grows, the FIFOs have a second set of wide slots, which a rank allocates for its first *long*
//! message. The sender chooses between the sets, since it may have yet to map the wide one. So a long message starts
//! with a header in each FIFO that tells its choice.

use warpwire_device::prelude::*;

use super::Label;
use super::plan::count_sent;

/// The most transfers in one launch.
pub const BATCH: usize = 16;

/// The slots in a FIFO.
pub const SLOTS: usize = 4;

/// The receiving ends of this rank's channels. The devcomm has two signals for each of their FIFOs, and then one
/// for each rank, by which that says that it has wide slots.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Channels {
    /// `[ranks, fifos, SLOTS, piece_bytes]`.
    pub slots: View<u8>,
    /// `[ranks, fifos, SLOTS, wide_bytes]`, or empty.
    pub wide_slots: View<u8>,
    /// `[ranks, SLOTS, 2]`: the labels of the messages that start in the slots of FIFO 0.
    pub labels: View<u64>,
    /// The FIFOs in each channel: a power of two.
    pub fifos: usize,
    /// The bytes in a slot.
    pub piece_bytes: usize,
    /// The bytes in a wide slot.
    pub wide_bytes: usize,
    /// As in [`Workspace`](super::Workspace).
    pub states: Span<u64>,
}

/// One send or receive.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Transfer {
    /// The message.
    pub data: Span<u8>,
    /// Its elements.
    pub count: u64,
    /// Its [`Label::note`].
    pub tag: u64,
    /// As in [`Label`].
    pub call: u32,
    /// The other end.
    pub peer: u32,
    /// The first of the blocks that run it.
    pub first_block: u32,
    /// How many blocks run it: a power of two, up to the number of FIFOs.
    pub blocks: u16,
    /// Whether this end sends.
    pub sends: bool,
    /// How it passes through the slots.
    pub passage: Passage,
}

/// How a message passes through the slots.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passage {
    /// Through the ordinary slots, with no headers.
    Plain,
    /// After headers. A sender uses the ordinary slots, and a receiver those that the headers name.
    Long,
    /// Sent through the wide slots, after headers.
    Wide,
}

/// Transfers on different channels, in the order of their blocks. Spare ones start past the grid.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Transfers(pub [Transfer; BATCH]);

/// Runs `transfers`, none of which waits for another.
#[kernel(max_threads = 512)]
#[allow(clippy::needless_range_loop, reason = "only constant indices keep an array in registers")]
pub fn transfer(
    block: Block,
    comm: DevComm,
    channels: Channels,
    transfers: Transfers,
) -> Result<()> {
    let mut mine = transfers.0[0];
    for i in 1..BATCH {
        if transfers.0[i].first_block as usize <= block.index() {
            mine = transfers.0[i];
        }
    }
    let (world, gin) = (comm.world(), comm.gin(0)?);
    let (me, peer, sends) = (world.me(), world.peer(mine.peer as usize)?, mine.sends);
    let (sender, receiver) = if sends { (me, peer) } else { (peer, me) };
    let label = Label { sends: mine.count, expects: mine.count, call: mine.call, note: mine.tag };
    let fifos = channels.fifos;
    let headers = if mine.passage == Passage::Plain { 0 } else { fifos };
    let has_wide_slots = || comm.signal(2 * world.size() * fifos + receiver.rank());
    let mut wide = mine.passage == Passage::Wide;

    let mut index = block.index() - mine.first_block as usize;
    if index == 0 && headers > 0 && !sends {
        gin.signal(block, peer, has_wide_slots()?.add(1))?;
    }
    loop {
        let is_header = index < headers;
        let (slots, piece_bytes) = match wide && !is_header {
            true => (channels.wide_slots, channels.wide_bytes),
            false => (channels.slots, channels.piece_bytes),
        };
        let start = index.saturating_sub(headers) * piece_bytes;
        if index > 0 && start >= mine.data.len() {
            break;
        }
        let piece = mine.data.slice(start..mine.data.len().min(start + piece_bytes));
        let fifo = |rank: Peer| rank.rank() * fifos + (index & (fifos - 1));
        let (filled, emptied) =
            (comm.signal(2 * fifo(sender))?, comm.signal(2 * fifo(receiver) + 1)?);
        // The shadow of the signal that an end waits on counts its pieces.
        let awaited = if sends { emptied } else { filled };
        let done = gin.shadow(awaited);
        let credit = if sends { SLOTS as u64 } else { 0 };
        gin.wait_for(block, peer, awaited, done.wrapping_add(1).wrapping_sub(credit))?;
        if block.is_leader() {
            gin.expect(awaited, 1);
        }

        let turn = done as usize % SLOTS;
        let slot = slots.row(fifo(sender) * SLOTS + turn, piece_bytes).slice(..piece.len());
        let label_word = |word| channels.labels.at(2 * (sender.rank() * SLOTS + turn) + word);
        if sends {
            if index == 0 {
                gin.deferred().put_value(block, peer, label_word(0), label.first_word(), ())?;
                if Label::has_tag(label.first_word()) {
                    gin.deferred().put_value(block, peer, label_word(1), label.note, ())?;
                }
            }
            if is_header {
                gin.put_value(block, peer, slot.at(0), u8::from(wide), filled.add(1))?;
                // The label has gone ahead, so a receiver that disagrees says so.
                if wide {
                    gin.wait_for(block, peer, has_wide_slots()?, 1)?;
                }
            } else {
                gin.put(block, peer, slot, piece, filled.add(1))?;
                let crossed = if block.is_leader() && peer != me { piece.len() } else { 0 };
                count_sent(channels.states, block, crossed);
            }
        } else {
            if index == 0 {
                let first = label_word(0).local().load(0);
                let tag = if Label::has_tag(first) { label_word(1).local().load(0) } else { 0 };
                label.check_message(peer, first, tag)?;
            }
            if is_header {
                wide = slot.local().load(0) != 0;
            } else {
                piece.copy_from(block, slot.local());
            }
            gin.signal(block, peer, emptied.add(1))?;
        }
        index += usize::from(mine.blocks);
    }
    if sends { gin.flush(block) } else { Ok(()) }
}
