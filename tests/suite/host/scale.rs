//! What grows with the job, by its counts; and a job of 64 ranks.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use warpwire::{
    Collectives, Communicator, Job, Location, ReduceOp, Requirements, Result, Rma, Route, Window,
};
use warpwire_softnic as softnic;
use warpwire_suite::barriers;

use super::children::{Process, child_case};
use super::tap::{Flow, Tap};
use super::{HANG_GUARD, KEY, Root, on_threads};
use crate::common::{Rank, Setup, say_skipped};

const CONTEXTS: usize = 4;

/// What a call sent to rank 0, and received from it.
type Traffic = [Flow; 2];

/// Of the last of `ranks` on hosts of two: a barrier, a window and a devcomm, and that one's queue pairs.
fn costs(route: Route, ranks: usize) -> ([Traffic; 3], usize) {
    let (setup, root) = (Setup::emulated(), Root::reserve());
    let (_admission, builder) = (setup.admit(), setup.builder.hosts(ranks / 2).net(route));
    let tap = Tap::before(root.address, |_| ());
    let mut all = on_threads(ranks, |rank| -> Result<_> {
        let root = if rank == ranks - 1 { tap.address } else { root.address };
        let job = Job::new(rank, ranks, root.to_string(), KEY);
        let (comm, nics) = softnic::with(Default::default(), || builder.join(&job));
        let (comm, pairs) = (comm?, || nics.iter().map(softnic::Nic::queue_pairs).sum::<usize>());
        let started = Instant::now();
        while pairs() > 0 {
            assert!(started.elapsed() < HANG_GUARD, "the preflight's queue pairs never went");
            std::thread::sleep(Duration::from_millis(1));
        }
        let (met, barrier) = tap.during(|| comm.barrier());
        let (_window, window) = tap.during(|| comm.window::<u8>("counted", 100).unwrap());
        let wanted = Requirements::new().contexts(CONTEXTS).queue_depth(4);
        let (_devcomm, devcomm) = tap.during(|| comm.devcomm(wanted).unwrap());
        let pairs = pairs();
        // Nobody leaves, or retires anything, while the last rank counts.
        met.and(comm.barrier()).map(|()| ([barrier, window, devcomm], pairs))
    });
    all.pop().unwrap().unwrap()
}

/// The preflight's window and devcomm are retired with a message each, which can come at any time.
const NOISE: usize = 16;

#[test]
fn over_tcp_no_call_costs_a_rank_more_in_a_larger_job() {
    let ([small, large], calls) =
        ([4, 16].map(|ranks| costs(Route::Tcp, ranks).0), ["barrier", "window", "devcomm"]);
    for (call, (small, large)) in calls.iter().zip(small.iter().zip(large)) {
        for (small, large) in small.iter().zip(large) {
            let same = large.bytes <= small.bytes + NOISE && large.messages <= small.messages + 2;
            assert!(small.bytes > 0 && same, "a {call} went from {small:?} to {large:?}");
        }
    }
}

#[test]
fn a_rank_hears_only_of_the_queue_pairs_that_lead_to_it() {
    const RANKS: usize = 12;
    // The verbs route has one more to the rank itself.
    for (route, own) in [(Route::VerbsSoft, 1), (Route::GdakiSoft, 0)] {
        let ([.., [_, received]], pairs) = costs(route, RANKS);
        assert_eq!(pairs, CONTEXTS * (RANKS - 2) + own, "{route}");
        let most = 256 + 32 * RANKS + 10 * pairs;
        assert!(received.bytes <= most, "{route}: {received:?}, and not {most} bytes");
    }
}

/// The bytes that the last of `ranks` receives from rank 0 while the job connects.
fn heard_at_the_start(ranks: usize) -> usize {
    let (setup, root) = (Setup::emulated().alone(), Root::reserve());
    let (_admission, tap) = (setup.admit(), Tap::before(root.address, |_| ()));
    let builder = setup.builder.hosts(ranks / 8).net(Route::Tcp).timeout(Duration::from_secs(120));
    let builder = builder.set("WARPWIRE_TCP_SOCKETS", 1);
    let join = |rank| {
        let root = if rank == ranks - 1 { tap.address } else { root.address };
        builder.join(&Job::new(rank, ranks, root.to_string(), KEY)).and_then(|comm| comm.barrier())
    };
    let (outcomes, [_, received]) = tap.during(|| on_threads(ranks, join));
    outcomes.into_iter().collect::<Result<()>>().unwrap();
    received.bytes
}

#[test]
fn addresses_pass_through_rank_0_only_in_a_small_job() {
    let heard = [32, 37].map(heard_at_the_start);
    assert!(2 * heard[1] < heard[0], "{heard:?}");
}

#[test]
fn addresses_pass_through_rank_0_where_descriptors_are_scarce() {
    if getrlimit(Resource::Nofile).maximum.is_some_and(|most| most < 1900) {
        return say_skipped("a hard limit of 1,900 descriptors");
    }
    if child_case().is_none() {
        let _admission = Setup::emulated().alone().admit();
        let test = "scale::addresses_pass_through_rank_0_where_descriptors_are_scarce";
        return Process::start(test, 0, &[], true).assert_passes();
    }
    // Enough for the route. The relay of 37 ranks on one machine asks for 1,924.
    setrlimit(Resource::Nofile, Rlimit { current: Some(1900), maximum: Some(1900) }).unwrap();
    let heard = [32, 37].map(heard_at_the_start);
    assert!(heard[1] > heard[0], "{heard:?}");
}

const MANY: usize = 64;

fn eight_hosts(route: Route) -> Setup {
    Setup::emulated().alone().with(|job| job.hosts(8).net(route).timeout(Duration::from_secs(120)))
}

/// A barrier in a kernel, an all-reduce, an MoE layer and a barrier on the host.
fn work(rank: &Rank) -> Result<()> {
    rank.run(&rank.devcomm(Requirements::new().barriers(1))?, barriers::meet(0))?;
    let data = rank.buffer_from(&[1, rank.rank() as u32])?;
    Collectives::new(rank)?.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum)?;
    assert_eq!(rank.read(&data)?, [64, 63 * 32]);
    crate::moe::check_a_small_layer(rank)?;
    rank.barrier()
}

#[test]
fn sixty_four_ranks_work_as_eight_hosts() {
    const SOCKETS: usize = 2;
    /// The sockets of a rank's rail; two for each polling thread; its switchboard's two listeners and their poll; and both
    /// ends of its link, two listeners and a mailbox.
    const DESCRIPTORS: usize = 7 * SOCKETS + 2 * SOCKETS + 3 + 5;
    let limit = getrlimit(Resource::Nofile);
    if limit.maximum.is_some_and(|most| most < 8192) {
        return say_skipped("a hard limit of 8,192 descriptors");
    }
    if child_case().is_none() {
        let _admission = Setup::emulated().alone().admit();
        return Process::start("scale::sixty_four_ranks_work_as_eight_hosts", 0, &[], true)
            .assert_passes();
    }
    // The usual soft limit, which has to be raised.
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..limit }).unwrap();
    let entries = |folder| fs::read_dir(folder).unwrap().count() / MANY;
    let setup = eight_hosts(Route::Tcp).with(|job| job.set("WARPWIRE_TCP_SOCKETS", SOCKETS));
    setup.run(MANY, |rank| {
        let data = rank.buffer_from(&[1_u32; 4096])?;
        Collectives::new(rank)?.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum)?;
        assert_eq!(rank.read(&data)?, [64; 4096]);
        rank.barrier()?;
        if rank.rank() == 0 {
            // A machine without IPv6 has one listener less.
            assert!(
                (DESCRIPTORS - 1..=DESCRIPTORS).contains(&entries("/proc/self/fd")),
                "{}",
                entries("/proc/self/fd")
            );
            // Its own thread, and at most two for its stream.
            assert!(entries("/proc/self/task") <= SOCKETS + 3);
        }
        rank.barrier()?;
        work(rank)
    });
}

#[test]
#[ignore = "it takes 10 s of CPU, and 11,000 descriptors"]
fn sixty_four_ranks_work_on_the_software_nic() {
    for route in [Route::VerbsSoft, Route::GdakiSoft] {
        eight_hosts(route).run(MANY, work);
    }
}

#[test]
fn sixty_four_ranks_shrink_without_their_first() {
    Setup::emulated().alone().run(MANY, |rank| {
        if rank.rank() > 0 {
            let before = rank.shrink(&[0])?.all_gather(&[rank.rank()])?.concat();
            assert_eq!(before, Vec::from_iter(1..MANY));
        }
        Ok(())
    });
}

/// Rank `r` has `2 r + 1` parts, so a round ends within one. Ranks 0 and 2 are of one process.
#[test]
fn processes_share_windows_that_take_several_rounds() -> Result<()> {
    const PART: usize = (2 << 20) / size_of::<u32>();
    let body = |comm: &Communicator| -> Result<()> {
        let (rank, parts) = (Rank::new(comm)?, |rank: usize| 0..2 * rank + 1);
        let builder = Window::<u32>::builder("parts").uneven();
        let builder =
            parts(rank.rank()).fold(builder, |all, _| all.segment(Location::Device, PART));
        let (window, rma, seen) = (builder.build(comm)?, Rma::new(comm)?, rank.buffer(1)?);
        let first = |part: usize| window.slice(part * PART..part * PART + 1);
        let mark = |rank: usize, part: usize| [(100 * rank + part + 1) as u32];
        for part in parts(rank.rank()) {
            rank.stream.write(&first(part)?.local(), &mark(rank.rank(), part))?;
        }
        rank.barrier()?;
        for (peer, part) in (0..4).flat_map(|peer| parts(peer).map(move |part| (peer, part))) {
            rma.get(&rank.stream, peer, &seen, &first(part)?)?;
            assert_eq!(rank.read(&seen)?, mark(peer, part));
        }
        rank.barrier()
    };
    let setup = Setup::emulated();
    if child_case().is_some() {
        return setup.builder.run(1, body).map(drop);
    }
    let (root, _admission) = (Root::reserve(), setup.admit());
    let test = "scale::processes_share_windows_that_take_several_rounds";
    let children = [1, 3].map(|rank| Process::rank(test, root.address, rank, 4, true));
    let outcomes = on_threads(2, |index| body(&setup.builder.join(&root.job(2 * index, 4))?));
    outcomes.into_iter().collect::<Result<()>>()?;
    children.into_iter().for_each(Process::assert_passes);
    Ok(())
}
