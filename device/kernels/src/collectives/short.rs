//! The low-latency algorithm across a network, which also opens every longer call there.
//!
//! Each block takes a slice of every part, and has a *leader* on each host, which differs from block to block. The
//! host's ranks post their slices to the leader. It packs a *cell* for each host, and the leaders exchange those by
//! Bruck's algorithm: a cell for the host `d` further on takes one hop for each non-zero digit of `d`. So up to eight
//! hosts take one round, and 512 take three. The leader then unpacks each rank's answer.
//!
//! A message is the call's label and its cells, in one put with a signal. Who sends to whom depends on nothing but the
//! hosts, and a leader passes nothing on before it has compared labels. So ranks that disagree always meet, and none
//! finishes unless all agree.

use warpwire_device::Gin;
use warpwire_device::prelude::*;

use super::fold::{Fold, Term};
use super::plan::{count_sent, short_calls};
use super::sum::on;
use super::vectors::{self, clip, clip_view};
use super::{Hosts, Plan, VECTOR_BYTES, Workspace};

const DIGIT_BITS: u32 = 3;
const RADIX: u32 = 1 << DIGIT_BITS;
const LABEL_BYTES: usize = VECTOR_BYTES;

/// The memory of [`short`]. A block's row has an answer, a post for each rank of a host, the cell for its own host, and
/// two banks with an outbox and an inbox for each message.
///
/// Calls take the banks in turn. A peer writes to one again only after it has heard from this rank in the call between.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Mail {
    /// A row for each block.
    pub boxes: View<u8>,
    /// The sizes.
    pub shape: MailShape,
}

/// The sizes of the [`Mail`], which are the same for every call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MailShape {
    /// The bytes in a post or an answer.
    pub post_bytes: u32,
    /// The bytes in a box.
    pub box_bytes: u32,
    /// How many messages a leader sends in a call.
    pub messages: u32,
    /// The most ranks that a host has.
    pub widest: u32,
    /// The devcomm's signals from this one on count each block's messages.
    pub first_signal: u32,
}

impl MailShape {
    /// The bytes in a block's row.
    #[inline(always)]
    pub const fn row_bytes(&self) -> usize {
        (1 + self.widest as usize) * self.post_bytes as usize
            + (1 + 4 * self.messages as usize) * self.box_bytes as usize
    }

    /// The most bytes of cells that fit a box, or of pieces that fit a post.
    pub const fn room(bytes: u32) -> usize {
        bytes as usize - LABEL_BYTES
    }
}

/// One of the messages that each leader sends and receives. It has the cells whose distance has one digit in one place.
#[derive(Clone, Copy)]
pub struct Message(u32);

impl Message {
    /// Returns those among `hosts`, in the order in which they are sent.
    pub fn all(hosts: u32) -> impl Iterator<Item = Self> {
        (0..).map(Self).take_while(move |message| message.distance() < hosts)
    }

    /// Returns the round in which it is sent.
    #[inline(always)]
    pub fn round(self) -> u32 {
        self.0 / (RADIX - 1)
    }

    /// Returns how many cells it has.
    #[inline(always)]
    pub fn cells(self, hosts: u32) -> u32 {
        let (shift, above) = (self.shift(), self.shift() + DIGIT_BITS);
        (hosts >> above << shift)
            + (hosts % (1 << above)).saturating_sub(self.distance()).min(1 << shift)
    }

    #[inline(always)]
    fn shift(self) -> u32 {
        (self.round() * DIGIT_BITS) % 16
    }

    /// How many hosts on its target is.
    #[inline(always)]
    fn distance(self) -> u32 {
        (self.0 % (RADIX - 1) + 1) << self.shift()
    }

    /// The message that takes the cell for `distance` through the round of its digit that has `bit`, and the cell's
    /// position in it.
    #[inline(always)]
    fn carrying(distance: u32, bit: u32) -> (Self, u32) {
        let (round, shift) = (bit / DIGIT_BITS, (bit / DIGIT_BITS * DIGIT_BITS) % 16);
        let message = Self(round * (RADIX - 1) + (distance >> shift) % RADIX - 1);
        (message, (distance >> (shift + DIGIT_BITS) << shift) | (distance % (1 << shift)))
    }
}

/// One block's view of a call.
#[derive(Clone, Copy)]
struct Exchange<'a> {
    plan: &'a Plan,
    hosts: &'a Hosts,
    shape: MailShape,
    block: Block,
    world: Team,
    output: Span<u8>,
    input: Span<u8>,
    row: View<u8>,
    bank: u32,
    /// Which rank of each host leads.
    leader: u32,
    /// The bytes of each part that fall to the block, and the room that they take in a post and in a cell.
    bytes: u32,
    padded: u32,
    entry_bytes: u32,
    /// A cell has an entry for each of this many ranks of its target, from each of this many of its source.
    takers: u32,
    givers: u32,
}

/// Carries out a plan of one hop and one piece that fits the mail. There are no more blocks than the smallest host has
/// ranks.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn short(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    mail: Mail,
    plan: Plan,
    output: Span<u8>,
    input: Span<u8>,
) -> Result<()> {
    if !comm.has_network() {
        return Err(fault!("short messages need a network"));
    }
    let (world, gin, shape, hosts) = (comm.world(), comm.gin(0)?, mail.shape, &workspace.hosts);
    let calls = short_calls(workspace.states, block);
    let call = calls.load(0).wrapping_add(1);
    let bytes =
        plan.part_bytes.saturating_sub(block.index() * plan.piece_bytes).min(plan.piece_bytes);
    let (takers, givers) = plan.cell_entries(shape.widest);
    let exchange = Exchange {
        plan: &plan,
        hosts,
        shape,
        block,
        world,
        output,
        input,
        row: mail.boxes.row(block.index(), shape.row_bytes()),
        bank: (call % 2) as u32,
        leader: block.index() as u32,
        bytes: bytes as u32,
        padded: bytes.next_multiple_of(VECTOR_BYTES) as u32,
        entry_bytes: plan.partial_bytes(bytes).next_multiple_of(VECTOR_BYTES) as u32,
        takers,
        givers,
    };
    let (leads, host) =
        (hosts.member == exchange.leader, comm.barrier(block, comm.direct(), block.index())?);
    let mut sent = 0;
    if hosts.members > 1 {
        sent += if leads { 0 } else { exchange.post() };
        host.sync()?;
        exchange.check_posts(leads)?;
    }
    if leads {
        sent += exchange.reduce(false, workspace.splits);
        block.sync();
        sent += exchange.send_and_receive(gin, comm, call)?;
        sent += exchange.reduce(true, workspace.splits);
    }
    if hosts.members > 1 {
        host.sync()?;
        if !leads {
            exchange.collect();
        }
    }
    count_sent(workspace.states, block, sent);
    if block.is_leader() {
        calls.store(0, call);
    }
    Ok(())
}

impl Exchange<'_> {
    #[inline(always)]
    fn part(&self, start: usize, bytes: u32) -> View<u8> {
        clip_view(self.row, start..start + bytes as usize)
    }

    #[inline(always)]
    fn answer(&self) -> View<u8> {
        self.part(0, self.shape.post_bytes)
    }

    #[inline(always)]
    fn post_of(&self, member: u32) -> View<u8> {
        self.part((1 + member as usize) * self.shape.post_bytes as usize, self.shape.post_bytes)
    }

    /// The outbox or the inbox of a message, or with none the box for this host.
    #[inline(always)]
    fn box_of(&self, message: Option<Message>, incoming: bool) -> View<u8> {
        let MailShape { post_bytes, box_bytes, messages, widest, .. } = self.shape;
        let index =
            message.map_or(0, |it| 1 + 2 * (self.bank * messages + it.0) + u32::from(incoming));
        self.part(
            (1 + widest as usize) * post_bytes as usize + index as usize * box_bytes as usize,
            box_bytes,
        )
    }

    #[inline(always)]
    fn cell_bytes(&self) -> u32 {
        self.takers * self.givers * self.entry_bytes
    }

    /// The cell for `distance`, before or after the hop for its digit that has `bit`.
    #[inline(always)]
    fn cell(&self, distance: u32, bit: u32, after: bool) -> Span<u8> {
        let (message, index) = match distance {
            0 => (None, 0),
            _ => (Some(Message::carrying(distance, bit).0), Message::carrying(distance, bit).1),
        };
        row_of(self.box_of(message, after).local(), LABEL_BYTES, index, self.cell_bytes())
    }

    /// The block's slice of part `index` of the input or the output.
    #[inline(always)]
    fn slice(&self, of: Span<u8>, index: u32, stride: usize) -> Span<u8> {
        let start = index as usize * stride + self.block.index() * self.plan.piece_bytes;
        clip(of, start..start + self.bytes as usize)
    }

    /// How many parts an operand of this `stride` has.
    #[inline(always)]
    fn parts(&self, stride: usize) -> u32 {
        if stride == 0 { 1 } else { self.world.size() as u32 }
    }

    #[inline(always)]
    fn leader_of(&self, host: u32) -> u32 {
        self.hosts.rank_at(self.hosts.extent(host).0 + self.leader)
    }

    /// The host that is `ahead` of this one, for `ahead` up to the number of hosts.
    #[inline(always)]
    fn host(&self, ahead: u32) -> u32 {
        let host = self.hosts.host + ahead;
        host.min(host.wrapping_sub(self.hosts.count()))
    }

    /// Gives the leader this rank's label and input. Returns the payload that the calling thread counts.
    #[inline(always)]
    fn post(&self) -> usize {
        let (plan, leader) = (self.plan, self.hosts.rank_at(self.hosts.start + self.leader));
        let Some(post) = on(self.world, self.post_of(self.hosts.member), leader) else { return 0 };
        if self.block.is_leader() {
            vectors::store(post, 0, plan.label.encode(false));
        }
        let parts = if plan.senders.contains(self.world.me(), self.world) {
            self.parts(plan.input_stride)
        } else {
            0
        };
        let width = self.padded / VECTOR_BYTES as u32;
        for index in self.block.each((parts * width) as usize) {
            let from = self.slice(self.input, index as u32 / width.max(1), plan.input_stride);
            vectors::store(post, 1 + index, vectors::load(from, index % width.max(1) as usize));
        }
        if self.block.is_leader() { (parts * self.bytes) as usize } else { 0 }
    }

    #[inline(always)]
    fn check_posts(&self, leads: bool) -> Result<()> {
        for member in self.block.each(if leads { self.hosts.members as usize } else { 0 }) {
            if member as u32 != self.leader {
                let peer = self
                    .world
                    .peer(self.hosts.rank_at(self.hosts.start + member as u32) as usize)?;
                self.plan.label.check(
                    peer,
                    vectors::load(self.post_of(member as u32).local(), 0),
                    false,
                )?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn collect(&self) {
        let (plan, width) = (self.plan, self.padded / VECTOR_BYTES as u32);
        let parts = if plan.owners.contains(self.world.me(), self.world) {
            self.parts(plan.output_stride)
        } else {
            0
        };
        for index in self.block.each((parts * width) as usize) {
            let to = self.slice(self.output, index as u32 / width.max(1), plan.output_stride);
            vectors::store(
                to,
                index % width.max(1) as usize,
                vectors::load(self.answer().local(), index),
            );
        }
    }

    /// Packs the cells from the posts, or if it `unpacks`, makes the answers from the cells that have come. A copy is a
    /// reduction of one term. Returns the payload that the calling thread counts.
    #[inline(always)]
    fn reduce(&self, unpacks: bool, factors: Span<u64>) -> usize {
        let Self { plan, hosts, world, .. } = *self;
        let one_sender = plan.senders.count == 1;
        let mut fold = plan.fold(self.bytes as usize, clip(factors, 0..0));
        let (entries, inner) = match unpacks {
            true => (hosts.members, self.parts(plan.output_stride)),
            false if hosts.may_have(hosts.host, plan.senders) => {
                (hosts.count() * self.takers, self.givers)
            }
            false => return 0,
        };
        if plan.reduces && unpacks {
            (fold.terms, fold.wide_terms) = (hosts.count(), plan.wide);
        } else if plan.reduces {
            fold = Fold { terms: hosts.members, factors, ranks: 0, wide_result: plan.wide, ..fold };
        }
        let mut sent = 0;
        for item in self.block.each((entries * inner * fold.units) as usize) {
            let (rest, unit) = (item as u32 / fold.units.max(1), item as u32 % fold.units.max(1));
            let (outer, inner) = (rest / inner.max(1), rest % inner.max(1));
            // The first term's host and its position there, and whose part or entry the terms are.
            let (mut host, mut giver, taker, to);
            if unpacks {
                let rank = hosts.rank_at(hosts.start + outer);
                if !plan.owners.has(rank, world) {
                    continue;
                }
                (host, giver) = (0, 0);
                if !plan.reduces {
                    let position;
                    (host, position) =
                        hosts.place(if one_sender { plan.senders.first } else { inner });
                    giver = if one_sender { 0 } else { position - hosts.extent(host).0 };
                }
                taker = if plan.input_stride == 0 { 0 } else { outer };
                to = match on(world, self.answer(), rank).filter(|_| outer != self.leader) {
                    Some(answer) => row_of(answer, 0, inner, self.padded),
                    None => self.slice(self.output, inner, plan.output_stride),
                };
                sent += if unit == 0 && outer != self.leader { self.bytes as usize } else { 0 };
            } else {
                let (distance, seat) = (outer / self.takers.max(1), outer % self.takers.max(1));
                let (start, members) =
                    if plan.input_stride == 0 { (0, 1) } else { hosts.extent(self.host(distance)) };
                if seat >= members || inner >= hosts.members {
                    continue;
                }
                host = hosts.host;
                giver = if one_sender {
                    hosts.place(plan.senders.first).1 - hosts.start
                } else {
                    inner
                };
                taker = if plan.input_stride == 0 { 0 } else { hosts.rank_at(start + seat) };
                let cell = self.cell(distance, distance.trailing_zeros(), false);
                to = row_of(cell, 0, seat * self.givers + inner, self.entry_bytes);
            }
            let total = fold.unit(
                unit,
                #[inline(always)]
                |index| match unpacks {
                    true => {
                        let distance = self.host(hosts.count() - (host + index));
                        let cell = self.cell(distance, (distance | 1).ilog2(), true);
                        Term {
                            bytes: row_of(cell, 0, taker * self.givers + giver, self.entry_bytes),
                            tag: 0,
                        }
                    }
                    false => Term {
                        bytes: match giver + index == self.leader {
                            true => self.slice(self.input, taker, plan.input_stride),
                            false => row_of(
                                self.post_of(giver + index).local(),
                                LABEL_BYTES,
                                taker,
                                self.padded,
                            ),
                        },
                        tag: if plan.arithmetic.premultiplies() {
                            hosts.rank_at(hosts.start + index)
                        } else {
                            0
                        },
                    },
                },
            );
            fold.store(to, unit, fold.encode(total));
        }
        sent
    }

    /// Makes the rounds. Returns the payload that the calling thread counts.
    #[inline(always)]
    fn send_and_receive(&self, gin: Gin, comm: DevComm, call: u64) -> Result<usize> {
        let Self { plan, hosts, shape, block, world, .. } = *self;
        let signal = |message: Message| {
            comm.signal(
                (shape.first_signal + block.index() as u32 * shape.messages + message.0) as usize,
            )
        };
        let sender = |message: Message| {
            self.leader_of(self.host(hosts.count() - message.distance())) as usize
        };
        let (warp, mut first, mut sent) = (block.warp(), 0, 0);
        while first < shape.messages {
            let count = (shape.messages - first).min(RADIX - 1);
            if first > 0 {
                self.forward(Message(first).shift());
                block.sync();
            }
            for message in warp.deal(count as usize).map(|index| Message(first + index as u32)) {
                let host = self.host(message.distance());
                // In a single round, no cell is on its way to another host.
                let matters = hosts.count() > RADIX
                    || (hosts.may_have(hosts.host, plan.senders)
                        && hosts.may_have(host, plan.owners));
                let cells = if matters { message.cells(hosts.count()) } else { 0 };
                let used = 0..LABEL_BYTES + (cells * self.cell_bytes()) as usize;
                let from = clip_view(self.box_of(Some(message), false), used.clone());
                let to = clip_view(self.box_of(Some(message), true), used);
                if warp.is_leader() {
                    vectors::store(from.local(), 0, plan.label.encode(false));
                    sent += (cells * self.takers * self.givers) as usize
                        * plan.partial_bytes(self.bytes as usize);
                }
                let peer = world.peer(self.leader_of(host) as usize)?;
                gin.put(warp, peer, to, from, signal(message)?.add(1))?;
            }
            let round = || (first..first + count).map(Message);
            let lacks = |peer: Peer| {
                let own = round().find(|message| sender(*message) == peer.rank());
                own.is_some_and(|own| signal(own).is_ok_and(|signal| gin.peek(signal) < call))
            };
            for message in round() {
                let peer = world.peer(sender(message))?;
                gin.wait_among(block, signal(message)?, call, lacks)?;
                if block.is_leader() {
                    plan.label.check(
                        peer,
                        vectors::load(self.box_of(Some(message), true).local(), 0),
                        false,
                    )?;
                }
            }
            first += count;
        }
        Ok(sent)
    }

    /// Moves the cells that came in earlier rounds, and have a digit at `shift`, to this round's outboxes.
    #[inline(always)]
    fn forward(&self, shift: u32) {
        let width = self.cell_bytes() / VECTOR_BYTES as u32;
        for index in self.block.each((self.hosts.count() * width) as usize) {
            let (distance, vector) =
                (index as u32 / width.max(1), (index as u32 % width.max(1)) as usize);
            let earlier = distance % (1 << shift);
            if earlier != 0 && !(distance >> shift).is_multiple_of(RADIX) {
                let value = vectors::load(self.cell(distance, earlier.ilog2(), true), vector);
                vectors::store(self.cell(distance, shift, false), vector, value);
            }
        }
    }
}

/// Row `index` of those that follow `skipped` bytes.
#[inline(always)]
fn row_of(bytes: Span<u8>, skipped: usize, index: u32, width: u32) -> Span<u8> {
    let start = skipped + index as usize * width as usize;
    clip(bytes, start..start + width as usize)
}
