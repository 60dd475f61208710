//! Random programs give what they would if all ranks' calls ran one after another.
//!
//! The model tracks which ranks know that each access is over, and adds a flush, a signal or a
//! barrier only where a call would race without one. So a program relies on all that the contract
//! promises, and leaves the routes free in everything else.

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use warpwire::Requirements;
use warpwire_suite::script::{flag, op};
use warpwire_suite::teams::WORLD;

use crate::common::{assert_same, job};
use crate::script::{self, Player, Step, filling};

const RANKS: usize = 3;
const CONTEXTS: usize = 2;
/// Small, so that calls often touch the same bytes.
const HALF: usize = 2048;
/// The signal that puts add to. Those below it are one for each sender and context.
const SUM: usize = RANKS * CONTEXTS;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Fill,
    Observe,
    Put,
    PutValue,
    Get,
    GetToBuffer,
    Signal,
    Flush,
    Barrier,
}

#[derive(Clone, Copy, Debug)]
struct Call {
    kind: Kind,
    caller: usize,
    peer: usize,
    context: usize,
    to: usize,
    from: usize,
    len: usize,
    add: Option<u64>,
    flags: usize,
}

struct Access {
    call: Call,
    rank: usize,
    bytes: Range<usize>,
    writes: bool,
    /// The ranks that know that it is over.
    known: [bool; RANKS],
}

impl Access {
    /// A signal vouches for the target of a put, and a flush for any other side of a transfer.
    fn is_delivery(&self) -> bool {
        self.writes && matches!(self.call.kind, Kind::Put | Kind::PutValue)
    }
}

#[derive(Default)]
struct Model {
    scripts: [Vec<Step>; RANKS],
    memory: [Vec<u8>; RANKS],
    seen: [Vec<u8>; RANKS],
    signals: [[u64; SUM + 1]; RANKS],
    accesses: Vec<Access>,
}

impl Model {
    fn new(calls: &[Call]) -> Self {
        let mut model = Self { memory: [(); RANKS].map(|()| vec![0; 2 * HALF]), ..Self::default() };
        for (salt, &call) in calls.iter().enumerate() {
            model.make(call, salt);
        }
        (0..RANKS * CONTEXTS).for_each(|pair| model.flush(pair / CONTEXTS, pair % CONTEXTS));
        model.barrier(0..CONTEXTS);
        model.scripts.iter_mut().for_each(|steps| steps.extend((0..=SUM).map(script::read)));
        model
    }

    fn make(&mut self, call: Call, salt: usize) {
        let Call { kind, caller, peer, context, to, from, len, add, flags } = call;
        let end = self.seen[caller].len();
        let step = match kind {
            Kind::Signal => return self.signal(caller, peer, context),
            Kind::Flush => return self.flush(caller, context),
            Kind::Barrier => return self.barrier(context..CONTEXTS - peer % 2),
            Kind::Fill => {
                self.write(call, caller, to, &filling(salt, len));
                script::fill(to, len, salt)
            }
            Kind::PutValue => {
                let value = !(salt as u64);
                self.write(call, peer, to / 8 * 8, &value.to_ne_bytes());
                script::put_value(peer, to / 8 * 8, value)
            }
            Kind::Put | Kind::Get => {
                let put = matches!(kind, Kind::Put);
                let (source, target) = if put { (caller, peer) } else { (peer, caller) };
                // What the second access needs must not count as covering the first.
                self.order(caller, target, &(to..to + len), true);
                let bytes = self.read(call, source);
                self.write(call, target, to, &bytes);
                script::transfer(if put { op::PUT } else { op::GET }, peer, to, from, len)
            }
            Kind::Observe | Kind::GetToBuffer => {
                let local = matches!(kind, Kind::Observe);
                let bytes = self.read(call, if local { caller } else { peer });
                self.seen[caller].extend(bytes);
                let op = if local { op::OBSERVE } else { op::GET_TO_BUFFER };
                script::transfer(op, peer, end, from, len)
            }
        };
        let step = match add.filter(|_| matches!(kind, Kind::Put | Kind::PutValue)) {
            Some(value) => {
                self.signals[peer][SUM] = self.signals[peer][SUM].wrapping_add(value);
                step.adding(SUM, value)
            }
            None => step,
        };
        self.scripts[caller].push(step.on(context).with(flags));
    }

    fn read(&mut self, call: Call, rank: usize) -> Vec<u8> {
        self.access(call, rank, call.from..call.from + call.len, false);
        self.memory[rank][call.from..][..call.len].to_vec()
    }

    fn write(&mut self, call: Call, rank: usize, to: usize, bytes: &[u8]) {
        self.access(call, rank, to..to + bytes.len(), true);
        self.memory[rank][to..][..bytes.len()].copy_from_slice(bytes);
    }

    fn access(&mut self, call: Call, rank: usize, bytes: Range<usize>, writes: bool) {
        self.order(call.caller, rank, &bytes, writes);
        let mut known = [false; RANKS];
        known[call.caller] = matches!(call.kind, Kind::Fill | Kind::Observe);
        self.accesses.push(Access { call, rank, bytes, writes, known });
    }

    /// Synchronises until `caller` can make this access without a race.
    fn order(&mut self, caller: usize, rank: usize, bytes: &Range<usize>, writes: bool) {
        let races = |old: &&Access| {
            let overlap = old.bytes.start.max(bytes.start) < old.bytes.end.min(bytes.end);
            old.rank == rank && overlap && (old.writes || writes) && !old.known[caller]
        };
        while let Some(old) = self.accesses.iter().find(races) {
            let call = old.call;
            if old.known.contains(&true) {
                self.barrier(0..0);
            } else if old.is_delivery() {
                self.signal(call.caller, call.peer, call.context);
            } else {
                self.flush(call.caller, call.context);
            }
        }
    }

    fn learn(&mut self, rank: usize, which: impl Fn(&Access) -> bool) {
        self.accesses.iter_mut().filter(|old| which(old)).for_each(|old| old.known[rank] = true);
    }

    fn flush(&mut self, caller: usize, context: usize) {
        self.scripts[caller].push(script::flush().on(context));
        self.learn(caller, |old| {
            (old.call.caller, old.call.context) == (caller, context) && !old.is_delivery()
        });
    }

    /// The peer waits for it.
    fn signal(&mut self, caller: usize, peer: usize, context: usize) {
        let signal = caller * CONTEXTS + context;
        self.signals[peer][signal] += 1;
        self.scripts[caller].push(script::signal(peer, signal, 1).on(context));
        self.scripts[peer].push(script::wait(signal, self.signals[peer][signal]));
        self.learn(peer, |old| {
            (old.call.caller, old.rank, old.call.context) == (caller, peer, context)
                && old.is_delivery()
        });
    }

    /// A rank learns what any other knew, and of the puts to itself, but not of those to others.
    fn barrier(&mut self, contexts: Range<usize>) {
        self.accesses.retain(|old| !old.known.contains(&true));
        for rank in 0..RANKS {
            self.scripts[rank].push(script::barrier(WORLD, contexts.clone()));
            self.learn(rank, |old| {
                old.rank == rank && old.is_delivery() && contexts.contains(&old.call.context)
            });
        }
    }
}

/// From one half of the window to the other, so that it never overlaps itself.
fn any_call() -> impl Strategy<Value = Call> {
    use Kind::*;
    let kind = prop::sample::select(
        &[
            Fill,
            Fill,
            Observe,
            Put,
            Put,
            Put,
            PutValue,
            Get,
            Get,
            GetToBuffer,
            Signal,
            Flush,
            Barrier,
        ][..],
    );
    let ends = (0..RANKS, 0..RANKS, 0..CONTEXTS, 0..2_usize);
    let bytes = (0..HALF, 0..HALF, prop_oneof![0..20_usize, 0..HALF]);
    let add = prop::option::of(prop_oneof![0..9_u64, any::<u64>()]);
    let flags = prop::bits::usize::masked(
        flag::WEAK | flag::DEFERRED | flag::BLOCK_SHARED | flag::UNSHARED,
    );
    (kind, ends, bytes, add, flags).prop_map(
        |(kind, (caller, peer, context, half), (to, from, len), add, flags)| {
            let len = len.min(HALF - to.max(from));
            let (to, from) = (half * HALF + to, (1 - half) * HALF + from);
            Call { kind, caller, peer, context, to, from, len, add, flags }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8,
        max_shrink_iters: 32,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_programs_match_a_sequential_model(
        calls in prop::collection::vec(any_call(), 1..300),
        depth in prop::sample::select(&[4_usize, 16, 4096][..]),
    ) {
        let model = Model::new(&calls);
        let bytes = model.seen.iter().map(Vec::len).fold(2 * HALF, usize::max);
        job(RANKS, |rank| {
            let (me, wanted) = (rank.rank(), Requirements::new().contexts(CONTEXTS));
            let player = Player::with(rank, bytes, wanted.queue_depth(depth))?;
            assert_eq!(player.play(&model.scripts[me])?, model.signals[me].map(|sum| [sum, 0]));
            assert_same(&player.seen(0..model.seen[me].len())?, &model.seen[me], ("seen by", me));
            assert_same(&player.held(0..2 * HALF)?, &model.memory[me], ("held by", me));
            Ok(())
        });
    }
}
