//! The sizes that all ranks share, and how each algorithm lays a call out in them.

use warpwire_kernels::collectives::{BankLayout, MailShape, Message, Plan, Ranks, VECTOR_BYTES};

use super::call::Operation;
use crate::placement::Placement;

/// Staging is laid out in multiples of this.
pub(super) const LINE: usize = 128;
/// How many vectors a block of `flagged` can receive: 32 KiB of shared memory.
const FLAGGED_VECTORS: usize = 2048;
/// A longer message would gain from being striped and pipelined, which `short` does not do.
const MOST_BOX_BYTES: usize = (64 << 10) + LINE;
/// The most blocks of `short`, each of which takes a rail.
const MOST_RAILS: usize = 8;
/// The loops of `staged` repay their setting up from this piece on, if a block has this much of all ranks in all.
const LARGE_PIECE_BYTES: usize = 32 << 10;
const LARGE_BLOCK_BYTES: usize = 1 << 20;

/// What differs between direct peers and a network, whose transfers are fast only when large.
pub(super) struct Defaults {
    pub(super) sms: usize,
    pub(super) staging_bytes: usize,
    /// Unless the caller sets `sms`, staging has few enough rows that their pieces are at least this large.
    piece_bytes: usize,
}

impl Defaults {
    pub(super) fn of(networked: bool) -> Self {
        match networked {
            false => Self { sms: 32, staging_bytes: 64 << 20, piece_bytes: 4 << 10 },
            true => Self { sms: 16, staging_bytes: 128 << 20, piece_bytes: 256 << 10 },
        }
    }
}

/// What a [`Geometry`] is made from.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) networked: bool,
    pub(super) threads: usize,
    /// The most blocks that every rank can run, and whether the caller has set that.
    pub(super) sms: usize,
    pub(super) sms_are_set: bool,
    pub(super) staging_bytes: usize,
    /// The program has many groups, each of which should start small.
    pub(super) grows: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Geometry {
    pub(super) ranks: usize,
    pub(super) placement: Placement,
    pub(super) networked: bool,
    pub(super) threads: usize,
    /// The most blocks of a call.
    pub(super) sms: usize,
    /// Staging has this many rows, each of two banks that hold two pieces of `piece_bytes` for each rank.
    ///
    /// Among direct peers block `b` always has row `b`, since a peer may be a call ahead. Across a network a call's
    /// opening shows that all have finished the last, so each call divides the staging as it likes.
    pub(super) rows: usize,
    pub(super) piece_bytes: usize,
    /// The staging that the collectives have for each rank. Sends and receives have as much again.
    pub(super) for_each_rank: usize,
    /// The largest piece of `flagged`: a power of two, or zero if that kernel cannot be used.
    pub(super) flagged_bytes: usize,
    /// The most blocks of `short`, or zero without a network, and their mail.
    pub(super) rails: usize,
    pub(super) mail: MailShape,
    /// The most cells that one of its messages has.
    pub(super) cells: usize,
}

pub(super) fn whole_lines(bytes: usize) -> usize {
    (bytes / LINE).max(1) * LINE
}

impl Geometry {
    pub(super) fn new(placement: Placement, room: &Room) -> Self {
        let (ranks, hosts, Room { networked, threads, sms, .. }) =
            (placement.ranks(), placement.count() as u32, *room);
        let for_each_rank = room.staging_bytes / 2 / ranks;
        let least_piece_bytes =
            if room.sms_are_set { LINE } else { Defaults::of(networked).piece_bytes };
        let rows = (for_each_rank / (4 * least_piece_bytes)).clamp(1, sms);

        let rails = if networked { placement.narrowest.min(sms).min(MOST_RAILS) } else { 0 };
        let (messages, widest) = (Message::all(hosts).count() as u32, placement.widest as u32);
        let posted = |box_bytes| if widest > 1 { box_bytes } else { LINE as u32 };
        let boxes = MailShape {
            post_bytes: u32::from(widest > 1),
            box_bytes: 1,
            messages,
            widest,
            first_signal: 0,
        };
        let mail_bytes = room.staging_bytes / if room.grows { 128 } else { 8 };
        let box_bytes =
            whole_lines(mail_bytes / rails.max(1) / boxes.row_bytes()).min(MOST_BOX_BYTES) as u32;
        Self {
            ranks,
            networked,
            threads,
            sms: if networked { sms } else { rows },
            rows,
            piece_bytes: whole_lines(for_each_rank / (4 * rows)),
            for_each_rank,
            flagged_bytes: match (FLAGGED_VECTORS / ranks).checked_ilog2() {
                Some(log) if !networked => VECTOR_BYTES << log,
                _ => 0,
            },
            rails,
            mail: MailShape { post_bytes: posted(box_bytes), box_bytes, ..boxes },
            cells: Message::all(hosts)
                .fold(1, |most, message| most.max(message.cells(hosts) as usize)),
            placement,
        }
    }

    /// The bytes in a bank of a flat call with pieces of `piece_bytes`.
    pub(super) fn flat_bank_bytes(&self, piece_bytes: usize) -> usize {
        2 * self.ranks * piece_bytes
    }

    /// The bytes of staging for the collectives.
    pub(super) fn staging_bytes(&self) -> usize {
        2 * self.rows * self.flat_bank_bytes(self.piece_bytes)
    }

    /// Whether a plan that has its pieces is worth the loops of `staged`.
    pub(super) fn is_large(&self, plan: &Plan) -> bool {
        let piece_bytes = plan.piece_bytes.min(plan.part_bytes);
        piece_bytes >= LARGE_PIECE_BYTES
            && piece_bytes * plan.pieces as usize * self.ranks >= LARGE_BLOCK_BYTES
    }

    /// Divides a call of `flagged` among the blocks, if it fits. While there are blocks to spare, each thread waits for
    /// at most one vector. Returns the blocks and the piece.
    pub(super) fn divide_flagged(&self, plan: &Plan) -> Option<(usize, usize)> {
        let at_once = self.threads.saturating_sub(self.ranks.next_multiple_of(32)) / self.ranks;
        let least = VECTOR_BYTES << at_once.max(1).ilog2();
        let piece_bytes = plan.part_bytes.div_ceil(self.sms).next_power_of_two().max(least);
        let piece_bytes = piece_bytes.min(self.flagged_bytes);
        let fits = !self.networked
            && plan.part_bytes <= self.sms * self.flagged_bytes
            && !plan.arithmetic.is_rare();
        fits.then(|| (plan.part_bytes.div_ceil(piece_bytes.max(1)).max(1), piece_bytes))
    }

    /// The bytes in a cell of `short`.
    pub(super) fn cell_bytes(&self, plan: &Plan, piece_bytes: usize) -> usize {
        let (takers, givers) = plan.cell_entries(self.mail.widest);
        (takers * givers) as usize * plan.partial_bytes(piece_bytes)
    }

    /// Returns the piece of a call of `short` on `blocks`, if it fits.
    pub(super) fn short_piece(&self, plan: &Plan, blocks: usize) -> Option<usize> {
        let piece_bytes = plan.part_bytes.div_ceil(blocks).next_multiple_of(VECTOR_BYTES);
        let parts = if plan.input_stride + plan.output_stride > 0 { self.ranks } else { 1 };
        let fits = piece_bytes <= MOST_BOX_BYTES
            && self.cells * self.cell_bytes(plan, piece_bytes)
                <= MailShape::room(self.mail.box_bytes)
            && (self.mail.widest == 1
                || parts * piece_bytes <= MailShape::room(self.mail.post_bytes));
        fits.then_some(piece_bytes)
    }

    /// Returns the flat plan of two hops, if the call has one.
    pub(super) fn in_two_hops(&self, operation: Operation, plan: &Plan) -> Option<Plan> {
        // With one other rank, a root has nobody to share its work with.
        let owners = match operation {
            Operation::AllReduce if self.ranks > 1 => plan.owners,
            Operation::Reduce if self.ranks > 2 => plan.senders,
            // The root has no part, so that it sends each byte once.
            Operation::Broadcast if self.ranks > 2 => plan.owners,
            _ => return None,
        };
        Some(shared_among(owners, plan))
    }

    /// Returns the plan for `hierarchical`, if the call has one.
    pub(super) fn by_hosts(&self, operation: Operation, plan: &Plan) -> Option<Plan> {
        let all = Ranks { first: 0, count: self.ranks as u32 };
        Some(match operation {
            _ if self.placement.count() == 1 => return None,
            Operation::AllReduce | Operation::Broadcast => shared_among(all, plan),
            Operation::Reduce => shared_among(self.owners_for(plan.owners.first as usize), plan),
            Operation::ReduceScatter => *plan,
            Operation::AllGather => Plan { receivers: all, ..*plan },
            _ => return None,
        })
    }

    /// The owners of a reduce to `root`, as positions in the order. A result that is made on another host than the
    /// root's has to cross once more, but each such owner takes load off the root's links. So there are as many of
    /// them as add under a tenth to the bytes between hosts.
    fn owners_for(&self, root: usize) -> Ranks {
        let (start, members) = self.placement.extent(root);
        let percent_away = 9 * (self.placement.count() - 1);
        let most = (100 * members).checked_div(100_usize.saturating_sub(percent_away));
        Ranks {
            first: start as u32,
            count: most.map_or(self.ranks, |most| most.min(self.ranks)) as u32,
        }
    }

    /// The bank of a hierarchical plan with pieces of `piece_bytes`.
    pub(super) fn hierarchical_bank(&self, plan: &Plan, piece_bytes: usize) -> BankLayout {
        let (placement, partial_bytes) = (&self.placement, plan.partial_bytes(piece_bytes));
        let inbound = usize::from(plan.reduces);
        let incoming = inbound * placement.rows * piece_bytes;
        let outgoing = incoming + inbound * placement.count() * partial_bytes;
        let results = outgoing + inbound * placement.clients * partial_bytes;
        let bytes = results + if plan.receivers.count > 0 { self.ranks * piece_bytes } else { 0 };
        BankLayout { partial_bytes, incoming, outgoing, results, bytes }
    }
}

/// Gives each of `owners` a part of a one-hop plan, whose result it passes on to that plan's owners.
fn shared_among(owners: Ranks, plan: &Plan) -> Plan {
    let part = plan.part_bytes.div_ceil(owners.count as usize).next_multiple_of(LINE);
    Plan {
        owners,
        receivers: plan.owners,
        part_bytes: part,
        input_stride: part,
        output_stride: part,
        reduces: true,
        ..*plan
    }
}
