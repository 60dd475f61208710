//! The cost model. It estimates each way to run a call from the [link figures](super::links), and takes the fastest.
//!
//! All ranks must choose alike. So it reads only what they have compared, and uses only arithmetic that IEEE 754 fixes.

use warpwire_kernels::collectives::{BankLayout, Message, Plan, VECTOR_BYTES};

use super::Algorithm;
use super::call::Operation;
use super::geometry::{Geometry, LINE};
use super::links::Links;

/// A way that takes more SMs must be faster by this factor.
const WORTH_MORE_SMS: f64 = 1.02;
/// A step of a staged kernel takes this many barriers' time: the barrier, and filling and draining the memory system.
const STEP_BARRIERS: f64 = 2.0;
/// The same for `flagged`, whose threads send and receive in turn.
const FLAGGED_BARRIERS: f64 = 2.0;
/// An SM moves flagged words this many times more slowly than it copies.
const FLAGGED_SLOWDOWN: f64 = 6.0;
/// The loads that a block of `short` makes in a barrier's time.
const SHORT_LOADS: f64 = 2048.0;

/// How to run a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub(super) algorithm: Algorithm,
    /// The plan, with its pieces and its bank.
    pub(super) plan: Plan,
    pub(super) blocks: usize,
    /// The estimate.
    pub(super) micros: f64,
}

pub(super) struct Model {
    pub(super) geometry: Geometry,
    pub(super) links: Links,
    /// The algorithm for every call that it can serve.
    pub(super) wanted: Option<Algorithm>,
}

/// What the busiest rank does for each byte of a part, and how the pipeline is built.
struct Load {
    /// What its SMs write.
    written: f64,
    /// What it sends or receives within its host, and between hosts.
    near: f64,
    far: f64,
    /// The peers on other hosts that it meets in a step.
    partners: f64,
    /// How many barriers a piece passes that are within the host, and how many across the network.
    near_steps: f64,
    far_steps: f64,
}

fn micros(bytes: f64, gb_s: f64) -> f64 {
    bytes / (1e3 * gb_s)
}

/// The time of two things at once that each slow the other a little.
fn together(one: f64, other: f64) -> f64 {
    (one * one + other * other).sqrt()
}

/// The powers of two below `most`, and `most`.
fn counts(most: usize) -> impl Iterator<Item = usize> {
    (0..)
        .map(|log| 1 << log)
        .take_while(move |&count| count < most)
        .chain((most > 0).then_some(most))
}

fn fastest(ways: impl IntoIterator<Item = Choice>) -> Option<Choice> {
    ways.into_iter().reduce(|best, next| {
        let margin = if next.blocks > best.blocks { WORTH_MORE_SMS } else { 1.0 };
        if next.micros * margin < best.micros { next } else { best }
    })
}

impl Model {
    /// Chooses for a one-hop plan with equal parts.
    pub(super) fn choose(&self, operation: Operation, plan: &Plan) -> Choice {
        use Algorithm::*;
        let by = |algorithm| self.by(algorithm, operation, plan);
        let wanted =
            self.wanted.and_then(|it| by(it).or_else(|| by(OneHop).filter(|_| it == TwoHops)));
        // Its owners on other hosts would add up to half to the bytes that cross.
        let wasteful = |algorithm| {
            algorithm == TwoHops
                && operation == Operation::Reduce
                && self.geometry.placement.count() > 1
        };
        let all = [LowLatency, OneHop, TwoHops, Hierarchical, CopyEngines]
            .into_iter()
            .filter(|it| !wasteful(*it));
        wanted.or_else(|| fastest(all.filter_map(by))).expect("one hop serves every call")
    }

    /// The fastest way by `algorithm`, if that can serve the call.
    pub(super) fn by(
        &self,
        algorithm: Algorithm,
        operation: Operation,
        plan: &Plan,
    ) -> Option<Choice> {
        let geometry = &self.geometry;
        match algorithm {
            Algorithm::LowLatency if geometry.networked => {
                fastest(counts(geometry.rails).filter_map(|blocks| self.short(plan, blocks)))
            }
            Algorithm::LowLatency => self.flagged(plan),
            Algorithm::OneHop => {
                self.staged(algorithm, Plan { zero_copy: plan.zero_copy && !plan.reduces, ..*plan })
            }
            Algorithm::TwoHops => self.staged(algorithm, geometry.in_two_hops(operation, plan)?),
            Algorithm::Hierarchical => self.staged(algorithm, geometry.by_hosts(operation, plan)?),
            Algorithm::CopyEngines => self.copy_engines(operation, plan),
            // The operands decide on `Multimem`, before the model is asked.
            _ => None,
        }
    }

    fn flagged(&self, plan: &Plan) -> Option<Choice> {
        let (direct, ranks) = (&self.links.direct, self.geometry.ranks as f64);
        let (blocks, piece_bytes) = self.geometry.divide_flagged(plan)?;
        let by_sm = micros(
            ranks * piece_bytes.min(plan.part_bytes) as f64,
            direct.sm_gb_s / FLAGGED_SLOWDOWN,
        );
        let by_link = micros(2.0 * (ranks - 1.0) * plan.part_bytes as f64, direct.gb_s);
        let micros = self.opening() + together(by_sm, by_link);
        Some(Choice {
            algorithm: Algorithm::LowLatency,
            plan: Plan { piece_bytes, pieces: 1, ..*plan },
            blocks,
            micros,
        })
    }

    /// The time of a low-latency call with no data.
    fn opening(&self) -> f64 {
        let (Links { direct, network }, placement) = (&self.links, &self.geometry.placement);
        if !self.geometry.networked {
            return direct.launch_us + FLAGGED_BARRIERS * direct.barrier_us;
        }
        let rounds =
            Message::all(placement.count() as u32).last().map_or(0, |last| last.round() + 1);
        let further = f64::from(self.geometry.mail.messages - rounds);
        let steps = if placement.widest > 1 { 2.0 * STEP_BARRIERS } else { STEP_BARRIERS };
        direct.launch_us
            + steps * direct.barrier_us
            + f64::from(rounds) * network.latency_us
            + further * network.message_us
    }

    fn short(&self, plan: &Plan, blocks: usize) -> Option<Choice> {
        let (geometry, Links { direct, network }) = (&self.geometry, &self.links);
        let piece_bytes = geometry.short_piece(plan, blocks)?;
        let (hosts, widest) = (geometry.placement.count(), geometry.placement.widest);
        let cells: u32 =
            Message::all(hosts as u32).map(|message| message.cells(hosts as u32)).sum();
        let cell_bytes = geometry.cell_bytes(plan, piece_bytes);
        // Nothing overlaps: the leader packs, the bytes leave and then arrive, and it unpacks.
        let wire = 2.0 * micros(f64::from(cells) * cell_bytes as f64, network.gb_s);
        let (packed, unpacked) = match plan.reduces {
            true => (hosts * cell_bytes * widest, widest * hosts * plan.partial_bytes(piece_bytes)),
            false => (
                4 * hosts * cell_bytes,
                4 * widest * piece_bytes * if plan.output_stride > 0 { geometry.ranks } else { 1 },
            ),
        };
        let loads = ((packed + unpacked) / VECTOR_BYTES) as f64;
        // Each further block is another message on a rail that may share its port.
        let micros = self.opening()
            + wire
            + loads / SHORT_LOADS * direct.barrier_us
            + (blocks - 1) as f64 * network.message_us / 4.0;
        Some(Choice {
            algorithm: Algorithm::LowLatency,
            plan: Plan { piece_bytes, pieces: 1, ..*plan },
            blocks,
            micros,
        })
    }

    fn copy_engines(&self, operation: Operation, plan: &Plan) -> Option<Choice> {
        let (geometry, direct) = (&self.geometry, &self.links.direct);
        if geometry.networked || !matches!(operation, Operation::AllGather | Operation::AllToAll) {
            return None;
        }
        let (ranks, bytes) = (geometry.ranks as f64, plan.part_bytes as f64);
        let (rounds, staged) = match operation {
            Operation::AllGather if plan.zero_copy => (1.0, 0.0),
            Operation::AllGather => ((2.0 * bytes / geometry.staging_bytes() as f64).ceil(), 1.0),
            _ => ((2.0 * ranks * bytes / geometry.staging_bytes() as f64).ceil(), ranks - 1.0),
        };
        let fixed = (rounds + 1.0) * self.opening() + rounds * (ranks + staged) * direct.copy_us;
        let micros = fixed + micros((ranks + staged) * bytes, direct.copy_gb_s);
        Some(Choice { algorithm: Algorithm::CopyEngines, plan: *plan, blocks: 0, micros })
    }

    /// The best division of a staged plan into blocks and pieces.
    fn staged(&self, algorithm: Algorithm, plan: Plan) -> Option<Choice> {
        let geometry = &self.geometry;
        let bank = |piece_bytes| match algorithm {
            Algorithm::Hierarchical => geometry.hierarchical_bank(&plan, piece_bytes),
            _ if geometry.networked => {
                BankLayout { bytes: geometry.flat_bank_bytes(piece_bytes), ..BankLayout::default() }
            }
            _ => BankLayout {
                bytes: geometry.flat_bank_bytes(geometry.piece_bytes),
                ..BankLayout::default()
            },
        };
        let has_own_parts = plan.reduces && plan.input_stride > 0 && plan.senders.count > 1;
        let divide = |blocks: usize| {
            let most = match geometry.networked {
                true => geometry.staging_bytes() / (2 * blocks * bank(LINE).bytes) * LINE,
                false => 2 * geometry.piece_bytes,
            };
            let fewest = (most > 0).then(|| plan.part_bytes.div_ceil(blocks * most).max(1))?;
            fastest([1, 2, 4].into_iter().filter_map(|times| {
                let pieces = times * fewest;
                let piece_bytes =
                    plan.part_bytes.div_ceil(blocks * pieces).max(1).next_multiple_of(LINE);
                let pieces =
                    plan.part_bytes.div_ceil(blocks * piece_bytes).try_into().unwrap_or(u32::MAX);
                let mut plan = Plan { piece_bytes, pieces, bank: bank(piece_bytes), ..plan };
                plan.pullable = has_own_parts && !geometry.networked && geometry.is_large(&plan);
                let load = match algorithm {
                    Algorithm::Hierarchical => self.load_by_hosts(&plan),
                    _ => self.flat_load(&plan),
                };
                // A direct bank has two slots for each rank, and only results that are pushed to it need the second.
                let pushes = plan.receivers.count > 0 && !plan.zero_copy && !plan.pulls_results();
                let fits = geometry.networked || !pushes || piece_bytes <= geometry.piece_bytes;
                fits.then(|| Choice {
                    algorithm,
                    plan,
                    blocks,
                    micros: self.pipeline(&load, &plan, blocks),
                })
            }))
        };
        fastest(counts(geometry.sms).filter_map(divide))
    }

    fn pipeline(&self, load: &Load, plan: &Plan, blocks: usize) -> f64 {
        let Links { direct, network } = &self.links;
        let (bytes, blocks, pieces) =
            (plan.part_bytes as f64, blocks as f64, f64::from(plan.pieces.max(1)));
        let near_step = STEP_BARRIERS * direct.barrier_us;
        let far_step = near_step + if load.far_steps > 0.0 { network.latency_us } else { 0.0 };
        let opening = if self.geometry.networked { self.opening() } else { 0.0 };
        let first_piece = load.near_steps * near_step + load.far_steps * far_step;

        let by_sms = micros(load.written * bytes, blocks * direct.sm_gb_s);
        // A block that is passing bytes to the route, or taking them from it, holds up its own step on the network.
        let passing = micros(2.0 * load.far * bytes, blocks * network.sm_gb_s);
        let within =
            together(by_sms, micros(load.near * bytes, direct.gb_s)) + (pieces - 1.0) * far_step;
        let messages = blocks * pieces * load.far_steps * load.partners;
        let between =
            micros(load.far * bytes, network.gb_s) + passing + messages * network.message_us;
        // The two overlap, except for one piece.
        direct.launch_us
            + opening
            + first_piece
            + within.max(between)
            + within.min(between) / pieces
    }

    fn flat_load(&self, plan: &Plan) -> Load {
        let (ranks, placement) = (self.geometry.ranks as f64, &self.geometry.placement);
        let (near, far) = (placement.widest as f64 - 1.0, ranks - placement.narrowest as f64);
        let (hops, copied) =
            (if plan.receivers.count > 0 { 2.0 } else { 1.0 }, f64::from(!plan.zero_copy));
        // In a broadcast, the root makes the first hop and the others the second.
        let sent = if plan.senders.count == 1 { 1.0 } else { hops };
        let written = match (plan.reduces, plan.receivers.count > 0) {
            _ if plan.pulls_results() => 2.0 * near + 2.0,
            (_, true) => sent * near + 1.0 + copied * (ranks - 1.0),
            (true, false) => near + ranks / 2.0,
            (false, false) => {
                near + 1.0 + copied * if plan.senders.count == 1 { 1.0 } else { ranks - 1.0 }
            }
        };
        let closing = f64::from(plan.pulls_results());
        let (near_steps, far_steps) =
            if far > 0.0 { (1.0, hops) } else { (1.0 + hops + closing, 0.0) };
        Load { written, near: sent * near, far: sent * far, partners: far, near_steps, far_steps }
    }

    fn load_by_hosts(&self, plan: &Plan) -> Load {
        let (placement, owners) = (&self.geometry.placement, f64::from(plan.owners.count));
        let (inbound, outbound) = (f64::from(plan.reduces), f64::from(plan.receivers.count > 0));
        let (others, width) =
            (placement.clients as f64 - 1.0, (plan.partial_bytes(LINE) / LINE) as f64);
        // An agent with more clients than there are hosts is busier one way than the other.
        let both_ways = (others + placement.count() as f64 - 1.0) / 2.0;
        // A broadcast's bytes cross once, and only the owners of a reduce pass results on.
        let (near, far) = match (plan.senders.count, plan.receivers.count) {
            (1, _) => (1.0, both_ways),
            (_, 1) => (1.0, width * (placement.count() as f64 - 1.0) + 1.0),
            _ => (inbound + outbound, both_ways * (inbound * width + outbound)),
        };
        let within = owners * (1.0 - 1.0 / placement.widest as f64);
        let collected = if plan.zero_copy { 0.0 } else { outbound * within };
        Load {
            written: near * within + collected + (1.0 + others) * (inbound * width + outbound),
            near: near * within,
            far,
            partners: others,
            near_steps: 1.0 + inbound + outbound,
            far_steps: inbound + outbound,
        }
    }
}
