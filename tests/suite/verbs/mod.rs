//! The RDMA routes under faults and on awkward fabrics: those of the software NIC, and Soft-RoCE's wire.

mod fabrics;
mod injected;
mod on_use;
mod out_of_order;
mod ports;
mod switches;
mod wire;

use warpwire::{Builder, Communicator, Requirements, Result, Route};
use warpwire_softnic::{self as softnic, Nic};
use warpwire_suite::teams::WORLD;

use crate::common::{Rank, Setup, assert_same};
use crate::host::{Root, on_threads};
use crate::script::{
    Player, Step, barrier, fill, filling, flush, get, observe, put, read, signal, wait,
};

/// Runs `body` on ranks of a host each, whose NICs have `options`. It gets the rank's ports, its own first.
fn job(
    ranks: usize,
    options: &str,
    configure: impl Fn(Builder) -> Builder + Sync,
    body: impl Fn(&Rank, &[Nic]) -> Result<()> + Sync,
) {
    let (setup, root) = (Setup::mapped(), Root::reserve());
    let _admission = setup.admit();
    let builder = configure(setup.builder.clone().hosts(ranks).net(Route::VerbsSoft));
    let builder =
        if options.is_empty() { builder } else { builder.set("WARPWIRE_SOFTNIC", options) };
    let outcomes = on_threads(ranks, |rank| {
        let join = || builder.join(&root.job(rank, ranks));
        let (comm, nics): (Result<Communicator>, _) = softnic::with(Default::default(), join);
        body(&Rank::new(&comm?)?, &nics)
    });
    outcomes.into_iter().collect::<Result<()>>().unwrap();
}

fn staged_if(staged: bool) -> impl Fn(Builder) -> Builder + Sync {
    move |job| if staged { job.set("WARPWIRE_STAGING", "always") } else { job }
}

/// Each rank puts to, adds on and gets from every other in each round. It shows a byte or an add
/// that arrives twice as surely as one that never does:
///
/// - all senders add to signal 0, with values whose sum tells which was counted wrongly;
/// - a receiver overwrites each put as soon as its signal has come.
struct Exchange<'a> {
    rank: &'a Rank,
    player: Player<'a>,
    rounds: usize,
    len: usize,
}

/// The salt of what a receiver overwrites puts with.
const REUSED: usize = 99;

impl<'a> Exchange<'a> {
    /// Collective. It ends with a barrier, so what follows finds the wire quiet.
    fn new(rank: &'a Rank, rounds: usize, len: usize, wanted: Requirements) -> Result<Self> {
        let player = Player::with(rank, (1 + 2 * rounds * rank.size()) * len, wanted.contexts(2))?;
        player.play(&[fill(0, len, rank.rank()), barrier(WORLD, 0..2), flush(), flush().on(1)])?;
        rank.barrier().map(|()| Self { rank, player, rounds, len })
    }

    fn others(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.rank.size()).filter(|other| *other != self.rank.rank())
    }

    /// Where the put of `other` lands. The get from it lands in the next row.
    fn row(&self, round: usize, other: usize) -> usize {
        (1 + 2 * (round * self.rank.size() + other)) * self.len
    }

    fn weight(round: usize, sender: usize) -> u64 {
        (1 + round as u64) << (16 * sender)
    }

    fn steps(&self) -> Vec<Step> {
        let (me, len, mut steps) = (self.rank.rank(), self.len, Vec::new());
        for round in 0..self.rounds {
            for other in self.others() {
                steps.extend([
                    put(other, self.row(round, me), 0, len).adding(1 + me, 1),
                    signal(other, 0, Self::weight(round, me)).on(round % 2),
                    get(other, self.row(round, other) + len, 0, len).on(round % 2),
                ]);
            }
            for other in self.others() {
                let row = self.row(round, other);
                let arrived = wait(1 + other, 1 + round as u64);
                steps.extend([arrived, observe(row, row, len), fill(row, len, REUSED)]);
            }
        }
        steps.extend([flush(), flush().on(1), barrier(WORLD, 0..2), read(0)]);
        steps.extend(self.others().map(|other| read(1 + other)));
        steps
    }

    /// Collective.
    fn check(&self) -> Result<()> {
        let counts: Vec<_> = self.player.play(&self.steps())?.iter().map(|note| note[0]).collect();
        let weights = |sender| (0..self.rounds).map(move |round| Self::weight(round, sender));
        let due = [self.others().flat_map(weights).sum()].into_iter();
        let due: Vec<u64> = due.chain(self.others().map(|_| self.rounds as u64)).collect();
        assert_eq!(counts, due, "the signals of rank {}", self.rank.rank());

        let all = 0..self.player.memory.len();
        let (held, seen) = (self.player.held(all.clone())?, self.player.seen(all)?);
        let reused = filling(REUSED, self.len);
        for other in self.others() {
            let theirs = filling(other, self.len);
            for row in (0..self.rounds).map(|round| self.row(round, other)) {
                assert_same(&seen[row..][..self.len], &theirs, ("a put", other, row));
                assert_same(&held[row..][..self.len], &reused, ("a reused row", other, row));
                assert_same(&held[row + self.len..][..self.len], &theirs, ("a get", other, row));
            }
        }
        self.rank.barrier()
    }
}
