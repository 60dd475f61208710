//! The hierarchical exchange, in which a token crosses the network once to each host, and one sum comes back.
//!
//! On each other host a rank has one *agent*, whose *client* it is, and it sends to no other rank there. An agent
//! works for its clients in the receive phase. It passes a dispatch on to the ranks of its host, whose windows
//! then look as after a flat exchange. In a combine it weights and sums the rows that those ranks have put in the
//! client's [`Slot`].

use warpwire_device::prelude::*;
use warpwire_device::{Pod, Signal, Zeroable};

use super::layout::{HEAD, Selection};
use super::round::{Round, aligned};
use super::stripes::Worker;
use super::sum::{self, Term};
use super::{BANKS, Layout, MAX_TOPK, Routing};

/// Bytes that are worth a warp of their own.
const GRAIN: usize = 1024;

/// How this rank and another reach each other. Ranks of one host are their own agents.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Path {
    /// The other rank's agent on this host, and its slot there.
    pub inward: [u32; 2],
    /// This rank's agent on the other's host, and its slot there.
    pub outward: [u32; 2],
}

/// The tables and the memory of a hierarchical exchange. All are empty in a flat one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Relay {
    /// For each rank.
    pub paths: Span<Path>,
    /// This rank's clients, in the order of their slots.
    pub clients: Span<u32>,
    /// This rank's agents.
    pub agents: Span<u32>,
    /// For each client that an agent can have, and each bank: [`slot_bytes`].
    pub slots: View<u8>,
    /// For each block: how many even and odd dispatches it has relayed, and then as many combines.
    pub relayed: Span<u64>,
}

/// The size of a slot that holds any combine for which `ranks` regions of `region_bytes` are enough.
#[inline(always)]
pub fn slot_bytes(ranks: usize, region_bytes: usize) -> usize {
    ranks.min(MAX_TOPK) * region_bytes
}

/// What an agent needs for one client's combine. Each part has an entry for each selection.
struct Slot {
    selections: View<u64>,
    weights: View<f32>,
    rows: View<Bf16>,
}

impl Round {
    /// The rank through which this one sends to `rank`.
    #[inline(always)]
    pub(super) fn next_hop(self, rank: usize) -> usize {
        if self.is_hierarchical { self.path(rank).outward[0] as usize } else { rank }
    }

    /// Whether what `rank` sends reaches this rank with no other between them.
    #[inline(always)]
    pub(super) fn hears(self, rank: usize) -> bool {
        !self.is_hierarchical || {
            let agent = self.path(rank).inward[0] as usize;
            agent == rank || agent == self.me()
        }
    }

    /// The agent that sums this host's rows for the far `rank`, and where it takes them.
    #[inline(always)]
    pub(super) fn rows_for(self, rank: usize) -> Result<(Peer, View<Bf16>)> {
        let [agent, slot] = self.path(rank).inward;
        Ok((self.comm.world().peer(agent as usize)?, self.agent_slot(slot as usize)?.rows))
    }

    #[inline(always)]
    fn path(self, rank: usize) -> Path {
        self.exchange.relay.paths.load(rank)
    }

    #[inline(always)]
    fn agent_slot(self, index: usize) -> Result<Slot> {
        let Layout { ranks, max_tokens, topk, .. } = self.layout;
        let (bytes, count) = (slot_bytes(ranks, self.exchange.region_bytes), max_tokens * topk);
        let start = (index * BANKS + self.number as usize % BANKS) * bytes;
        let slot = self.exchange.relay.slots.slice(start..start + bytes);
        Ok(Slot {
            selections: aligned(slot.slice(..8 * count).cast())?,
            weights: aligned(slot.slice(8 * count..12 * count).cast())?,
            rows: aligned(slot.slice(Layout::slot_head(count)..).cast())?,
        })
    }

    /// The signal that `agent` adds to when it has relayed a call. The two calls in flight have different ones, so
    /// ranks that receive them in different orders time out, and never take one for the other.
    #[inline(always)]
    fn relay_signal(self, agent: usize) -> Result<Signal> {
        self.comm.signal(self.layout.ranks + BANKS + 2 * agent + self.number as usize % 2)
    }

    /// Counts this call, and returns how many of its kind have used its relay signals. It synchronises the block.
    #[inline(always)]
    fn count_relayed(self) -> u64 {
        let at = 4 * self.block.index() + 2 * self.kind as usize + self.number as usize % 2;
        let count = self.exchange.relay.relayed.load(at) + 1;
        self.block.sync();
        if self.block.is_leader() {
            self.exchange.relay.relayed.store(at, count);
        }
        count
    }
}

/// Passes the clients' dispatches on within this host, and waits for those of the other agents' clients. The block has to
/// synchronise before it reads their counts.
#[inline(always)]
pub(super) fn spread(round: Round) -> Result<()> {
    let Round { block, gin, exchange, layout, .. } = round;
    let (near, me, mut sent) = (round.comm.direct(), round.me(), 0);
    for index in 0..exchange.relay.clients.len() {
        sent += pass_on(round, exchange.relay.clients.load(index) as usize)?;
    }
    round.count_sent(sent);

    let all_blocks = round.count_relayed() * block.count() as u64;
    for index in block.each(near.size()) {
        let peer = near.peer(index)?;
        if peer.rank() != me {
            gin.signal(block.thread(), peer, round.relay_signal(me)?.add(1))?;
        }
    }
    for index in block.each(near.size()) {
        let peer = near.peer(index)?;
        if peer.rank() != me {
            gin.wait_for(block.thread(), peer, round.relay_signal(peer.rank())?, all_blocks)?;
        }
    }
    // A flush ends all threads if one has faulted.
    gin.flush(block)?;
    for rank in block.each(layout.ranks) {
        if !round.hears(rank) {
            round.sent.store(rank, round.admit(rank)?);
        }
    }
    Ok(())
}

/// Copies `client`'s notice and manifest to the near peers, and each message to those that want it. Returns the
/// bytes that the warp sent.
#[inline(always)]
fn pass_on(round: Round, client: usize) -> Result<usize> {
    let Round { block, layout, .. } = round;
    let (warp, worker, near) = (block.warp(), Worker::of_grid(block), round.comm.direct());
    let selections = round.tokens_from(client) * layout.topk;
    let (manifest, mut sent) = (round.manifest(client)?.slice(..HEAD + selections), 0);

    // The last warps take these, since the first have the most messages.
    let last = Worker { index: worker.count - 1 - worker.index, ..worker };
    for (index, words) in last.stripes(near.size(), manifest.len(), GRAIN / 4) {
        let (peer, notice) = (near.peer(index)?, round.exchange.notices.at(round.slot(client)));
        let (opens, part) = (words.start == 0, manifest.slice(words));
        if let (true, Some(theirs), Some(mailbox)) =
            (peer.rank() != round.me(), part.on(peer), notice.on(peer))
        {
            theirs.copy_from(warp, part.local());
            if opens && warp.is_leader() {
                mailbox.store(0, notice.local().load(0));
            }
            sent += part.len() * size_of::<u32>();
        }
    }
    for (index, bytes) in worker.stripes(selections, layout.message_bytes(), GRAIN) {
        let selection = Selection(manifest.local().load(HEAD + index));
        if selection.leads() && selection.rank(layout) != round.me() {
            let message = layout.message(layout.by_topk.divide(index).0);
            let part = round.regions(client, 1).slice(message).slice(bytes);
            if let Some(theirs) = part.on(round.comm.world().peer(selection.rank(layout))?) {
                theirs.copy_from(warp, part.local());
                sent += part.len();
            }
        }
    }
    Ok(sent)
}

/// Sends `agent` the selections and `weights` of a combine, and returns their bytes.
#[inline(always)]
pub(super) fn send_weights(
    round: Round,
    agent: Peer,
    routing: Routing,
    weights: Span<f32>,
) -> Result<usize> {
    let (warp, count) = (round.block.warp(), weights.len());
    let slot = round.agent_slot(round.path(agent.rank()).outward[1] as usize)?;
    let selections = routing.selections.slice(..count);
    round.gin.put(warp, agent, slot.selections.slice(..count), selections, ())?;
    round.gin.put(warp, agent, slot.weights.slice(..count), weights, ())?;
    Ok(12 * count)
}

/// Sends each client this host's sums, and waits for those of this rank's agents. They go to the same places
/// in `returned` as the rows of their first selections would.
#[inline(always)]
pub(super) fn sum_by_host(round: Round, returned: View<Bf16>) -> Result<()> {
    let Round { block, gin, exchange, .. } = round;
    let (Relay { clients, agents, .. }, world) = (exchange.relay, round.comm.world());
    let mut sent = 0;
    for index in 0..clients.len() {
        sent += return_sums(round, index, returned)?;
    }
    round.count_sent(sent);

    let (calls, signal) = (round.count_relayed(), round.relay_signal(round.me())?);
    if block.is_leader() {
        gin.signal(block.thread(), world.me(), signal.add(1))?;
    }
    let Worker { mut index, count } = Worker::of_grid(block);
    while index < clients.len() {
        round.await_own_blocks(signal, calls)?;
        gin.signal(block.warp(), world.peer(clients.load(index) as usize)?, signal.add(1))?;
        index += count;
    }
    for index in 0..agents.len() {
        let agent = agents.load(index) as usize;
        gin.wait_for(block, world.peer(agent)?, round.relay_signal(agent)?, calls)?;
    }
    // The sums' sources need no flush. Their bank is next written four calls on, when every client has received this one.
    Ok(())
}

/// Sums this block's tokens of client `index`, each over its first row, and sends them. Returns the bytes that the
/// warp sent.
#[inline(always)]
fn return_sums(round: Round, index: usize, returned: View<Bf16>) -> Result<usize> {
    let Round { block, layout, exchange, .. } = round;
    let (warp, worker, hidden) = (block.warp(), Worker::of_block(block), layout.hidden);
    let (client, slot) = (exchange.relay.clients.load(index) as usize, round.agent_slot(index)?);
    // Clients' first tokens go to different blocks, so that few tokens still spread over the grid.
    let apart = block.count() as u32 / (exchange.relay.clients.len() as u32).max(1);
    let first = layout.by_blocks.divide(block.index() + index * apart as usize).1;
    let mine = layout.by_blocks.divide(round.tokens_from(client) + block.count() - 1 - first).0;
    let row = |place: usize| place * hidden..(place + 1) * hidden;

    for (position, columns) in worker.stripes(mine, hidden, sum::GRAIN) {
        let (choice, lead) = choice_of_lane(round, &slot, position * block.count() + first)?;
        let part = |place| slot.rows.local().slice(row(place)).slice(columns.clone());
        if let Some(lead) = lead {
            let term = choice.map(|(place, weight)| Term { row: part(place), weight });
            sum::weighted(warp, part(lead), term);
        }
    }
    block.sync();
    let (peer, mut sent) = (round.comm.world().peer(client)?, 0);
    for (position, _) in worker.stripes(mine, 1, 1) {
        if let (_, Some(lead)) = choice_of_lane(round, &slot, position * block.count() + first)? {
            round.gin.put(warp, peer, returned.slice(row(lead)), slot.rows.slice(row(lead)), ())?;
            sent += hidden * size_of::<Bf16>();
        }
    }
    Ok(sent)
}

/// A row's place, and its weight.
type Choice = (usize, f32);

/// Lane `k` gets selection `k` of a client's `token`, if it is on this host. All get the place of the first such.
#[inline(always)]
fn choice_of_lane(
    round: Round,
    slot: &Slot,
    token: usize,
) -> Result<(Option<Choice>, Option<usize>)> {
    let (warp, layout) = (round.block.warp(), round.layout);
    let (start, mut selection, mut weight) = (token * layout.topk, Selection::NONE, 0.0);
    if warp.thread_rank() < layout.topk {
        selection = Selection(slot.selections.local().load(start + warp.thread_rank()) as u32);
        weight = slot.weights.local().load(start + warp.thread_rank());
    }
    let here = selection != Selection::NONE
        && !round.is_far(round.comm.world().peer(selection.rank(layout))?);
    let lanes = warp.ballot(here);
    Ok((
        here.then_some((start + selection.place(), weight)),
        (lanes != 0).then_some(start + lanes.trailing_zeros() as usize),
    ))
}
