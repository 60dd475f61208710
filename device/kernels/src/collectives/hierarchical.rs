//! The bandwidth algorithm across hosts: each byte enters and leaves a host once, at its owner's [agent](super::hosts).
//!
//! A piece passes through the [`Stage`]s, one in each step. So in one step the network carries some pieces while the
//! direct links carry others. As in [`staged`](super::staged()), a step writes to one bank and reads the other. Its
//! barrier is only among the ranks that exchange data. The host has opened the call with [`short`](super::short()), so
//! all ranks agree on it, and have finished with the staging.

use core::ops::Range;

use warpwire_device::Gin;
use warpwire_device::prelude::*;

use super::hosts::entry;
use super::job::Job;
use super::plan::count_sent;
use super::sum::{self, GRAIN, Sum, Targets, Terms};
use super::vectors::{clip, clip_view};
use super::{Plan, Workspace};

/// Where the slots lie in a bank. First come the rows: for each client, a slot for each rank of the host.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BankLayout {
    /// The bytes in a slot for a partial.
    pub partial_bytes: usize,
    /// A partial from each host.
    pub incoming: usize,
    /// A partial for each client.
    pub outgoing: usize,
    /// A result from each rank.
    pub results: usize,
    /// The bytes in a bank.
    pub bytes: usize,
}

/// In the order of a step, which starts with what the network is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The owner reduces the hosts' partials, and gives the result to its host and to its agents.
    Own,
    /// An agent reduces its host's rows for a client, and sends it the partial.
    Gather,
    /// An agent gives a client's result to its host.
    Spread,
    /// A rank gives each agent of its host the rows for that agent's clients.
    Feed,
    /// A rank moves results from its staging to its output.
    Collect,
}

impl Stage {
    /// How many steps after the first a piece gets here, at most.
    #[inline(always)]
    const fn lag(self) -> u32 {
        match self {
            Self::Feed => 0,
            Self::Gather => 1,
            Self::Own => 2,
            Self::Spread => 3,
            Self::Collect => 4,
        }
    }

    #[inline(always)]
    fn next(self) -> Option<Self> {
        match self {
            Self::Own => Some(Self::Gather),
            Self::Gather => Some(Self::Spread),
            Self::Spread => Some(Self::Feed),
            Self::Feed => Some(Self::Collect),
            Self::Collect => None,
        }
    }
}

/// One block's view of a step.
#[derive(Clone, Copy)]
struct Step<'a> {
    job: &'a Job,
    block: Block,
    number: u32,
}

/// Carries out a plan of two hops, or a reduce-scatter, or an all-gather, whose one hop counts as the second.
///
/// If only some ranks are owners, [`Plan::owners`] are positions in [`Hosts::order`](super::Hosts::order). `output_window` is the output if
/// the plan is zero-copy.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn hierarchical(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    output: Span<u8>,
    input: Span<u8>,
    output_window: View<u8>,
) -> Result<()> {
    if !comm.has_network() {
        return Err(fault!("a hierarchical call needs a network"));
    }
    let gin = comm.gin(0)?;
    let windows = [output_window, clip_view(output_window, 0..0)];
    let job = Job::new(block, comm, workspace, plan, [output, input], windows).share(block);
    // SAFETY: the host lists ranks of the world, in ascending order, and never changes the list.
    let neighbours = unsafe { comm.team(job.hosts.neighbours) };
    let with_neighbours = comm.barrier(block, neighbours, block.index())?;
    let within_host = comm.barrier(block, comm.direct(), block.index())?;
    let mut number = if job.plan.reduces { 0 } else { Stage::Own.lag() };
    loop {
        let job = job.again();
        let step = Step { job, block, number };
        let mut stage = Some(Stage::Own);
        while let Some(now) = stage {
            if now == Stage::Spread {
                block.sync();
                step.put_to_other_hosts(gin)?;
            }
            step.run(now);
            stage = now.next();
        }
        let (plan, behind) = (&job.plan, |stage: Stage| job.plan.pieces + stage.lag());
        let (last, last_to_put) = match plan.has_two_hops() {
            true => (Stage::Collect, Stage::Own),
            false => (Stage::Own, Stage::Gather),
        };
        if number + 1 >= behind(last) {
            // A put's source is reused only after the next call's opening, which shows that its target has it.
            return Ok(());
        }
        let has_put = (1..behind(last_to_put)).contains(&number);
        if has_put { with_neighbours } else { within_host }.sync()?;
        number += 1;
    }
}

impl Step<'_> {
    #[inline(always)]
    fn me(&self) -> u32 {
        self.job.world.me().rank() as u32
    }

    /// Whether this is a broadcast from this host. Its agents then spread what they gather, and get no results.
    #[inline(always)]
    fn is_source(&self, host: u32) -> bool {
        let senders = self.job.plan.senders;
        senders.count == 1 && self.job.hosts.may_have(host, senders)
    }

    /// Whether `host` gets results from the owners on other hosts.
    #[inline(always)]
    fn awaits_results(&self, host: u32) -> bool {
        self.job.hosts.may_have(host, self.job.plan.receivers) && !self.is_source(host)
    }

    /// The piece of `owner`'s part that is `lag` steps on its way: where it is in the input, and in the output. Both
    /// are empty if there is none. The compiler would carry what a `None` leaves undefined around the loops, in registers.
    #[inline(always)]
    fn piece(&self, owner: u32, lag: u32) -> [Range<usize>; 2] {
        let (plan, ranks) = (&self.job.plan, self.job.world.size() as u32);
        let (piece, mut part) = (self.number.wrapping_sub(lag), owner);
        if plan.owners.count < ranks {
            part = self.job.hosts.place(owner).1.wrapping_sub(plan.owners.first);
            part = part.min(part.wrapping_add(ranks));
        }
        let exists = piece < plan.pieces && part < plan.owners.count;
        let (piece, part, bytes) = if exists { (piece, part, plan.part_bytes) } else { (0, 0, 0) };
        let within = |stride: usize| {
            let start = part as usize * stride;
            plan.piece(self.block, piece, start..start + bytes)
        };
        [within(plan.input_stride), within(plan.output_stride)]
    }

    /// The bytes in a piece, which every rank knows from its input.
    #[inline(always)]
    fn bytes(&self, in_input: Range<usize>) -> usize {
        clip(self.job.input, in_input).len()
    }

    /// Slot `index` of those from `start` on, in the bank that this step writes or in the one that it reads.
    #[inline(always)]
    fn slot(
        &self,
        writes: bool,
        (start, slot_bytes): (usize, usize),
        index: u32,
        count: u32,
    ) -> View<u8> {
        let bank = ((self.number ^ u32::from(writes)) % 2) as usize * self.job.plan.bank.bytes;
        let start = bank + start + index as usize * slot_bytes;
        clip_view(self.job.banks, start..start + count as usize * slot_bytes)
    }

    #[inline(always)]
    fn rows(&self, writes: bool, index: u32, count: u32) -> View<u8> {
        self.slot(writes, (0, self.job.plan.piece_bytes), index, count)
    }

    #[inline(always)]
    fn incoming(&self, writes: bool, host: u32, count: u32) -> View<u8> {
        let bank = &self.job.plan.bank;
        self.slot(writes, (bank.incoming, bank.partial_bytes), host, count)
    }

    #[inline(always)]
    fn outgoing(&self, client: u32) -> View<u8> {
        let bank = &self.job.plan.bank;
        self.slot(true, (bank.outgoing, bank.partial_bytes), client, 1)
    }

    #[inline(always)]
    fn result(&self, writes: bool, owner: u32) -> View<u8> {
        self.slot(writes, (self.job.plan.bank.results, self.job.plan.piece_bytes), owner, 1)
    }

    /// Where `owner`'s result lands on another rank.
    #[inline(always)]
    fn landing(&self, owner: u32, in_output: Range<usize>) -> View<u8> {
        match self.job.plan.zero_copy {
            true => clip_view(self.job.output_window, in_output),
            false => self.result(true, owner),
        }
    }

    /// Deals the stage's tasks out to the warps. In line, the compiler would work out much of them ahead of the
    /// kernel's loop, and run out of registers.
    #[inline(never)]
    fn run(mut self, stage: Stage) {
        self.job = self.job.again();
        let (Job { plan, hosts, .. }, warp) = (self.job, self.block.warp());
        let me = self.job.world.me();
        let owners = match stage {
            Stage::Own => 1,
            Stage::Gather if plan.reduces && hosts.may_have(hosts.host, plan.senders) => {
                hosts.clients.len()
            }
            Stage::Spread if self.awaits_results(hosts.host) => hosts.clients.len(),
            Stage::Feed if plan.reduces && plan.senders.contains(me, self.job.world) => {
                self.job.world.size()
            }
            Stage::Collect if !plan.zero_copy && plan.receivers.contains(me, self.job.world) => {
                self.job.world.size()
            }
            _ => return,
        } as u32;
        // Some owners have no task, which smaller shares even out.
        let shares = (warp.count() as u32 * owners.min(4)).div_ceil(owners.max(1));
        let shares = shares.min(plan.piece_bytes.div_ceil(GRAIN) as u32).max(1);
        for task in warp.deal((owners * shares) as usize) {
            let (index, share) = (task as u32 / shares, task as u32 % shares);
            let owner = match stage {
                Stage::Own => self.me(),
                Stage::Gather | Stage::Spread => entry(hosts.clients, index),
                Stage::Feed | Stage::Collect => {
                    self.job.world.neighbour(index.cast_signed()).rank() as u32
                }
            };
            let (agent, seat) = hosts.seat(owner);
            let lag = match stage {
                Stage::Spread if owner == self.me() => continue,
                Stage::Feed | Stage::Collect if agent == self.me() => continue,
                Stage::Collect if agent == owner => Stage::Own.lag() + 1,
                Stage::Collect if self.is_source(hosts.host) => Stage::Gather.lag() + 1,
                _ => stage.lag(),
            };
            let piece = self.piece(owner, lag);
            if piece[0].is_empty() {
                continue;
            }
            Sum::run(
                self.block,
                self.job,
                #[inline(always)]
                || self.task(stage, (owner, agent, seat), piece, (share, shares)),
            );
        }
    }

    #[inline(always)]
    fn task(
        &self,
        stage: Stage,
        (owner, agent, seat): (u32, u32, u32),
        [in_input, in_output]: [Range<usize>; 2],
        (share, shares): (u32, u32),
    ) -> Sum {
        let (Job { plan, hosts, .. }, world) = (self.job, self.job.world);
        let (own, one_sender) = (clip(self.job.input, in_input), plan.senders.count == 1);
        let (nowhere, keeps) = (clip(own, 0..0), plan.last_hop().1.contains(world.me(), world));
        let mut fold = plan.fold(own.len(), clip(self.job.splits, 0..0));
        let mut terms = Terms::one(own, hosts.order, self.job.banks);
        let mut targets = Targets {
            kept: if keeps { clip(self.job.output, in_output.clone()) } else { nowhere },
            staged: nowhere,
            landing: self.landing(owner, in_output),
            receivers: plan.receivers,
        };
        let mut spreads = plan.has_two_hops();
        match stage {
            Stage::Own if plan.reduces => {
                let first = if one_sender { hosts.place(plan.senders.first).0 } else { 0 };
                fold.terms = if one_sender { 1 } else { hosts.count() };
                (fold.wide_terms, terms.own_rank) = (plan.wide, u32::MAX);
                terms.rows = self.incoming(false, first, fold.terms).local();
                terms.stride = plan.bank.partial_bytes as u32;
            }
            Stage::Own => {}
            Stage::Gather => {
                let first =
                    if one_sender { hosts.place(plan.senders.first).1 } else { hosts.start };
                fold.terms = if one_sender { 1 } else { hosts.members };
                (fold.factors, fold.ranks, fold.wide_result) = (self.job.splits, 0, plan.wide);
                terms.tags = clip(hosts.order, first as usize..(first + fold.terms) as usize);
                let row = seat * hosts.members + (first - hosts.start);
                (terms.rows, terms.stride) =
                    (self.rows(false, row, fold.terms).local(), plan.piece_bytes as u32);
                terms.own_rank = self.me();
                let is_own = owner == self.me();
                targets.staged =
                    if is_own { self.incoming(true, hosts.host, 1) } else { self.outgoing(seat) }
                        .local();
                spreads = one_sender && !is_own;
                targets.kept = if spreads { targets.kept } else { nowhere };
            }
            Stage::Spread if plan.zero_copy => terms.own = targets.kept,
            Stage::Spread => terms.own = self.result(false, owner).local(),
            Stage::Feed => {
                targets.kept = nowhere;
                targets.landing = self.rows(true, seat * hosts.members + hosts.member, 1);
                (targets.receivers.first, targets.receivers.count, spreads) = (agent, 1, true);
            }
            Stage::Collect => (terms.own, spreads) = (self.result(false, owner).local(), false),
        }
        if stage == Stage::Own && plan.has_two_hops() {
            targets.staged = self.result(true, owner).local();
        }
        if !spreads {
            targets.landing = clip_view(targets.landing, 0..0);
        }
        let copies = !plan.reduces || one_sender || !matches!(stage, Stage::Own | Stage::Gather);
        Sum { fold, terms, targets, share: sum::share_of(own.len(), share, shares), copies }
    }

    /// Sends this step's partials to the clients, and its result to the agents.
    #[inline(always)]
    fn put_to_other_hosts(&self, gin: Gin) -> Result<()> {
        let (hosts, warp) = (&self.job.hosts, self.block.warp());
        let puts = hosts.clients.len() + hosts.agents.len();
        // A few large puts are best copied by the whole block, and many small ones posted side by side.
        if puts > warp.count() {
            for index in warp.deal(puts) {
                self.put(gin, warp, index as u32)?;
            }
        } else {
            for index in 0..puts {
                self.put(gin, self.block, index as u32)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn put(&self, gin: Gin, coop: impl Coop, index: u32) -> Result<()> {
        let (Job { plan, hosts, .. }, me) = (self.job, self.me());
        let (peer, to, from, bytes) = if index < hosts.count() {
            // Each host starts with the next, so that not all send to the same one at once.
            let host = (hosts.host + index) % hosts.count().max(1);
            let [in_input, in_output] = self.piece(me, Stage::Own.lag());
            let is_due = index > 0 && self.awaits_results(host);
            let bytes = if is_due { self.bytes(in_input) } else { 0 };
            (entry(hosts.agents, host), self.landing(me, in_output), self.result(true, me), bytes)
        } else {
            let index = index - hosts.count();
            let seat = (hosts.seat(me).1 + index) % (hosts.clients.len() as u32).max(1);
            let client = entry(hosts.clients, seat);
            let [in_input, _] = self.piece(client, Stage::Gather.lag());
            let is_due = index > 0 && plan.reduces && hosts.may_have(hosts.host, plan.senders);
            let bytes = if is_due { plan.partial_bytes(self.bytes(in_input)) } else { 0 };
            (client, self.incoming(true, hosts.host, 1), self.outgoing(seat), bytes)
        };
        if bytes > 0 {
            let peer = self.job.world.peer(peer as usize)?;
            gin.put(coop, peer, clip_view(to, 0..bytes), clip_view(from, 0..bytes), ())?;
            if coop.is_leader() {
                count_sent(self.job.states, self.block, bytes);
            }
        }
        Ok(())
    }
}
