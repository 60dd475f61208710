//! The flag-in-data exchange.

use warpwire::{Bf16, DevComm, ErrorKind, Requirements, Result, Window};
use warpwire_device::LowLatencySlot;
use warpwire_suite::low_latency::{self, Value};
use warpwire_suite::support::THREADS;

use crate::common::{Rank, SHORT, Setup, assert_error, assert_same, layer_job, random_bytes};
use crate::reduce::{bf16_sums, bf16s};

const WIDEST: usize = THREADS + 3;

struct Exchange<'a> {
    rank: &'a Rank,
    devcomm: DevComm,
    slots: Window<LowLatencySlot>,
}

impl<'a> Exchange<'a> {
    fn new(rank: &'a Rank) -> Result<Self> {
        let slots = rank.window("slots", LowLatencySlot::needed::<Value>(rank.size() * WIDEST))?;
        Ok(Self { rank, devcomm: rank.devcomm(Requirements::new())?, slots })
    }

    /// What this rank sends in `epochs`, and what it must receive.
    fn traffic(&self, seed: usize, epochs: usize, width: usize) -> [Vec<Value>; 2] {
        let (me, size) = (self.rank.rank(), self.rank.size());
        let values = |epoch, from, to| {
            let bytes = random_bytes(
                ((seed * 100 + epoch) * size + from) * size + to,
                width * size_of::<Value>(),
            );
            bytes
                .chunks(size_of::<Value>())
                .map(bytemuck::pod_read_unaligned)
                .collect::<Vec<Value>>()
        };
        let all = || (0..epochs).flat_map(|epoch| (0..size).map(move |peer| (epoch, peer)));
        [
            all().flat_map(|(epoch, peer)| values(epoch, me, peer)).collect(),
            all().flat_map(|(epoch, peer)| values(epoch, peer, me)).collect(),
        ]
    }

    fn check(&self, seed: usize, epochs: usize, width: usize, skip: usize) -> Result<()> {
        let (rank, [sent, expected]) = (self.rank, self.traffic(seed, epochs, width));
        let (outgoing, incoming) = (rank.buffer_from(&sent)?, rank.buffer(sent.len())?);
        let call = low_latency::all_to_all([width, skip], &self.slots, &outgoing, &incoming);
        rank.launch(&self.devcomm, call)?;
        assert_same(&rank.read(&incoming)?, &expected, (seed, epochs, width));
        Ok(())
    }
}

#[test]
fn values_arrive_epoch_after_epoch_and_kernel_after_kernel() {
    for ranks in [1, 3] {
        layer_job(ranks, |rank| {
            let exchange = Exchange::new(rank)?;
            exchange.check(0, 3, WIDEST, 0)?;
            exchange.check(1, 20, 1, 0)?;
            exchange.check(2, 2, WIDEST, 0)
        });
    }
}

#[test]
fn direct_and_network_peers_mix() {
    let two_hosts = Setup::mapped().with(|job| job.hosts(2));
    for setup in [two_hosts.clone(), two_hosts.with(|job| job.set("WARPWIRE_STAGING", "always"))] {
        setup.run(3, |rank| Exchange::new(rank)?.check(0, 5, 40, 0));
    }
}

#[test]
fn a_graph_replays() {
    layer_job(2, |rank| {
        let exchange = Exchange::new(rank)?;
        let (outgoing, incoming) = (rank.buffer(2 * 7)?, rank.buffer(2 * 7)?);
        let call = low_latency::all_to_all([7, 0], &exchange.slots, &outgoing, &incoming);
        let graph = rank.stream.capture(|| rank.launch(&exchange.devcomm, call))?;
        for seed in 0..5 {
            let [sent, expected] = exchange.traffic(seed, 1, 7);
            rank.stream.write(&outgoing, &sent)?;
            rank.stream.replay(&graph)?;
            assert_same(&rank.read(&incoming)?, &expected, seed);
        }
        Ok(())
    });
}

#[test]
fn stale_flags_do_not_match_after_the_wrap() {
    layer_job(2, |rank| {
        let exchange = Exchange::new(rank)?;
        for lap in 0..2 {
            // Most places keep the flags of these two epochs until those come round again.
            exchange.check(2 * lap, 2, WIDEST, 0)?;
            exchange.check(2 * lap + 1, 4, 1, 2)?;
        }
        exchange.check(4, 2, WIDEST, 0)?;
        exchange.check(5, 6, WIDEST, 1)
    });
}

#[test]
fn a_reducing_receive_adds_in_the_teams_order() {
    for (ranks, stride, members) in [(1, 1, 1), (3, 2, 2), (5, 1, 5)] {
        layer_job(ranks, |rank| {
            let needed = LowLatencySlot::needed::<Bf16>(members * 32);
            let slots = rank.window("slots", THREADS / 32 * needed)?;
            let (devcomm, len) = (rank.devcomm(Requirements::new())?, 3 * THREADS);
            let data = rank.buffer_from(&bf16s(rank.rank(), len))?;
            if rank.rank().is_multiple_of(stride) {
                rank.launch(&devcomm, low_latency::all_reduce([stride, members], &slots, &data))?;
                assert_same(&rank.read(&data)?, &bf16_sums(stride, members, len), ranks);
            }
            rank.barrier()
        });
    }
}

#[test]
fn misuse_is_reported() {
    layer_job(1, |rank| {
        let (slots, values) = (Exchange::new(rank)?.slots, rank.buffer(WIDEST + 1)?);
        let out_of_range = format!("place {WIDEST} is out of range: the exchange has {WIDEST}");
        for (slots, words) in [(slots.slice(..1)?, "1 slots are too few"), (slots, &out_of_range)] {
            let call = low_latency::all_to_all([WIDEST + 1, 0], &slots, &values, &values);
            assert_error(
                rank.run(&rank.devcomm(Requirements::new())?, call),
                ErrorKind::Kernel,
                &[words],
            );
        }
        Ok(())
    });
}

#[test]
fn a_member_that_sends_nothing_ends_in_a_timeout() {
    layer_job(2, |rank| {
        let (slots, values) = (Exchange::new(rank)?.slots, rank.buffer(2)?);
        let devcomm = rank.devcomm(Requirements::new().timeout(SHORT))?;
        if rank.rank() == 1 {
            let outcome = rank
                .run(&devcomm, low_latency::all_to_all([1, 0], &slots, &values, &rank.buffer(2)?));
            assert_error(
                outcome,
                ErrorKind::Timeout,
                &["kernels/low_latency.rs", "low-latency exchange"],
            );
        }
        rank.barrier()
    });
}
