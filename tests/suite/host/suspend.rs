//! Windows give their memory back, and come back at the same addresses.

use std::os::fd::AsRawFd;
use std::time::Duration;

use cudarc::driver::{CudaContext, result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use warpwire::Location::{Device, Host};
use warpwire::{
    Collectives, Communicator, ErrorKind, ReduceOp, Requirements, Result, Rma, Stream, Window,
    WindowSet,
};
use warpwire_runtime::layer::devcomm_bytes;
use warpwire_suite::faults;

use super::Root;
use super::borrowed::Arena;
use super::children::{Process, child_case};
use super::segments::{PAGE, check_crossing};
use crate::common::{
    Rank, Setup, assert_error, assert_same, gpu_job, layer_job, on_gpu, patterned, random_bytes,
};

const SUSPENDED: &str = "window \"kept\" is suspended";

fn elastic(rank: &Rank, name: &str) -> Result<Window<u8>> {
    Window::builder(name).segment(Device, PAGE).segment(Host, 150_000).build(rank)
}

#[test]
fn contents_are_kept_or_discarded_and_graphs_work_afterwards() {
    layer_job(3, |rank| {
        let (kept, scratch) = (elastic(rank, "kept")?, elastic(rank, "scratch")?);
        let (rma, stream, len) = (Rma::new(rank)?, &rank.stream, kept.len());
        let (edge, address) = (PAGE - 9000..PAGE + 9000, kept.local().as_ptr());
        let graph = stream.capture(|| {
            let (to, from) = (scratch.slice(edge.clone())?, kept.slice(edge.clone())?);
            rma.put_signal(stream, rank.next(), &to, &from, 0)?;
            rma.wait_signal(stream, [rank.previous()], 0, 1)
        })?;
        let (set, before) = (WindowSet::new().keep(&kept).discard(&scratch), rank.window_memory());
        for round in 0..2 {
            let data = |rank| random_bytes(10 * round + rank, len);
            stream.write(&kept.local(), &data(rank.rank()))?;
            set.suspend()?;
            let usage = rank.window_memory();
            assert_eq!((usage.device, usage.suspended), (0, 2 * PAGE));
            assert_eq!(usage.host, PAGE + before.host / 2);
            assert_error(stream.replay(&graph), ErrorKind::Invalid, &["is suspended"]);
            set.resume()?;
            assert_eq!((rank.window_memory(), kept.local().as_ptr()), (before, address));
            assert_same(&rank.read(&kept.local())?, &data(rank.rank()), ("kept", round));
            let mut expected = vec![0; len];
            assert_same(&rank.read(&scratch.local())?, &expected, ("discarded", round));
            rank.barrier()?;
            stream.replay(&graph)?;
            expected[edge.clone()].copy_from_slice(&data(rank.previous())[edge.clone()]);
            assert_same(&rank.read(&scratch.local())?, &expected, ("replayed", round));
        }
        Ok(())
    });
}

#[test]
fn devcomms_and_collectives_give_their_memory_back_and_go_on_counting() {
    crate::common::job(3, |rank| {
        let (rma, collectives, stream) = (Rma::new(rank)?, Collectives::new(rank)?, &rank.stream);
        let (ones, sums) = (rank.buffer_from(&[1_u32; 999])?, rank.buffer::<u32>(999)?);
        let graph = stream.capture(|| {
            rma.signal(stream, rank.next(), 0)?;
            collectives.all_reduce(stream, &sums, &ones, ReduceOp::Sum)
        })?;
        let set = WindowSet::new().keep_all(rank).keep_devcomms(rank);
        for _ in 0..2 {
            stream.replay(&graph)?;
            set.suspend()?;
            assert_eq!((rank.window_memory().device, devcomm_bytes(rank)), (0, 0));
            assert_error(rma.barrier(stream), ErrorKind::Invalid, &["the devcomm is suspended"]);
            set.resume()?;
            assert!(devcomm_bytes(rank) > 0);
            stream.write(&sums, &[0; 999])?;
        }
        stream.replay(&graph)?;
        rma.wait_signal(stream, [rank.previous()], 0, 3)?;
        assert_eq!((rank.read(&sums)?, rma.poll_signal(rank.previous(), 0)?), (vec![3; 999], 0));
        Ok(())
    });
}

#[test]
fn puts_in_flight_are_kept_and_other_windows_go_on() {
    const LEN: usize = 200_000;
    layer_job(2, |rank| {
        let (kept, other) = (rank.window::<u32>("kept", 4 * LEN)?, rank.window("other", 8)?);
        let (rma, stream, peer) = (Rma::new(rank)?, &rank.stream, rank.next());
        let sent = rank.buffer_from(&patterned(rank.rank(), 0, LEN))?;
        let (devcomm, eight) = (rank.devcomm(Requirements::new())?, sent.slice(..8)?);
        let doomed = Rma::new(rank)?;
        for part in 0..4 {
            doomed.put(stream, peer, &kept.slice(part * LEN..(part + 1) * LEN)?, &sent)?;
        }
        drop(doomed);
        kept.slice(5..6)?.suspend()?;

        let part = kept.slice(..8)?;
        for outcome in [
            rma.put(stream, peer, &part, &eight),
            rma.put(stream, peer, &other, &part.local()),
            rma.get(stream, peer, &part, &other),
            rank.launch(&devcomm, faults::set(&part.local(), 1)),
            rank.read(&part.local()).map(drop),
            stream.write(&part.local(), &[0; 8]),
            stream.copy(&part.local(), &eight),
            stream.copy(&eight, &part.local()),
        ] {
            assert_error(outcome, ErrorKind::Invalid, &[SUSPENDED]);
        }
        assert_error(kept.suspend(), ErrorKind::Invalid, &["is already suspended"]);
        assert_error(other.resume(), ErrorKind::Invalid, &["\"other\" is not suspended"]);
        rma.put_signal(stream, peer, &other, &eight, 0)?;
        rma.wait_signal(stream, [peer], 0, 1)?;
        assert_eq!(rank.read(&other.local())?, patterned(peer, 0, 8));

        kept.resume()?;
        assert_same(&rank.read(&kept.local())?, &patterned(peer, 0, LEN).repeat(4), ());
        // A suspended window can be closed.
        kept.suspend()?;
        kept.close()
    });
}

#[test]
fn one_thread_suspends_all_ranks_of_its_process() {
    Setup::any_route().each(2, |_, setup| {
        let _admission = setup.admit();
        let make = |comm: &Communicator| -> Result<_> {
            let (rank, hidden) = (Rank::new(comm)?, comm.window::<u8>("dropped by rank 1", 1)?);
            let window = comm.window::<u32>("kept", 1000)?;
            rank.stream.write(&window.local(), &patterned(comm.rank(), 0, 1000))?;
            Ok((Rma::new(comm)?, window, (comm.rank() == 0).then_some(hidden), rank))
        };
        let ranks = setup.builder.run_threads(2, make).unwrap();
        let set = ranks.iter().fold(WindowSet::new(), |set, (.., rank)| set.keep_all(rank));
        set.suspend().unwrap();
        assert!(ranks.iter().all(|(_, window, ..)| window.is_suspended()));
        assert!(!ranks[0].2.as_ref().unwrap().is_suspended());
        set.resume().unwrap();
        for (rma, window, _, rank) in &ranks {
            let back = rank.buffer(1000).unwrap();
            rma.get(&rank.stream, rank.next(), &back, window).unwrap();
            assert_eq!(rank.read(&back).unwrap(), patterned(rank.next(), 0, 1000));
        }
    });
}

#[test]
fn a_suspend_that_fails_suspends_nothing() {
    let hasty = Setup::mapped().with(|job| job.timeout(Duration::from_secs(4)));
    hasty.alone().run(2, |rank| {
        let windows = [rank.window::<u8>("one", 1)?, rank.window("two", 1)?];
        assert_error(windows[rank.rank()].suspend(), ErrorKind::Mismatch, &["rank 1 gave \"two\""]);
        let set = [WindowSet::keep, WindowSet::discard][rank.rank()](WindowSet::new(), &windows[0]);
        assert_error(set.suspend(), ErrorKind::Mismatch, &["to discard"]);

        let rma = Rma::builder().timeout(Duration::from_secs(60)).build(rank)?;
        let (stream, seven) = (&rank.stream, rank.buffer_from(&[7])?);
        if rank.rank() == 0 {
            rma.wait_signal(stream, [1], 0, 1)?;
            rma.put(stream, 1, &windows[0], &seven)?;
        }
        let error = windows[0].suspend().unwrap_err().to_string();
        assert!(error.contains("a stream is still using"), "{error}");
        if rank.rank() == 1 {
            rma.signal(stream, 0, 0)?;
        }
        rma.barrier(stream)?;
        assert_eq!(rank.read(&windows[0].local())?, [[0], [7]][rank.rank()]);
        Ok(())
    });
}

/// The GPU's memory that is in use, or on the emulator the shared memory that this process maps.
fn bytes_in_use() -> usize {
    if on_gpu() {
        let _current = CudaContext::new(0).unwrap();
        return result::mem_get_info().map(|(free, total)| total - free).unwrap();
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let size = |line: &str| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    maps.lines().filter(|line| line.contains("/memfd:warpwire")).map(size).sum()
}

/// Collective: runs `work` while rank 1 can allocate little or nothing.
fn starving<T>(rank: &Rank, work: impl FnOnce() -> T) -> Result<T> {
    let (limit, mut hoard) = (getrlimit(Resource::Nofile), None);
    rank.barrier()?;
    if rank.rank() == 1 && on_gpu() {
        let _current = CudaContext::new(0).unwrap();
        hoard = Some(rank.buffer::<u8>(result::mem_get_info().unwrap().0 - (128 << 20))?);
    } else if rank.rank() == 1 {
        // The emulator needs a descriptor for each allocation.
        let lowest_free = std::fs::File::open("/").unwrap().as_raw_fd() as u64;
        setrlimit(Resource::Nofile, Rlimit { current: Some(lowest_free), ..limit }).unwrap();
    }
    rank.barrier()?;
    let outcome = work();
    drop(hoard);
    setrlimit(Resource::Nofile, limit).unwrap();
    rank.barrier().map(|()| outcome)
}

/// Both ranks' memory counts, on either machine, and none is free while a peer still maps it.
fn share_and_give_back(comm: &Communicator) -> Result<()> {
    let (rank, pages) = (&Rank::new(comm)?, if on_gpu() { 16 } else { 1 });
    // More allocations than are sent at once.
    let builder = (0..9).fold(Window::builder("kept"), |all, _| all.segment(Device, pages * PAGE));
    let (kept, bytes) = (builder.segment(Host, PAGE).build(rank)?, 9 * pages * PAGE);
    let (arena, rma) = (Arena::new(rank, 10), Rma::new(rank)?);
    let borrowed = arena.register(rank, 512 * rank.rank(), 9 * PAGE)?;
    check_crossing(rank, &rma, [&borrowed, &kept], 8 * PAGE)?;

    let data = random_bytes(rank.rank(), kept.len());
    rank.stream.write(&kept.local(), &data)?;
    rank.barrier()?;
    let before = bytes_in_use();
    kept.suspend()?;
    let share = (before - bytes_in_use()) as f64 / (2 * bytes) as f64;
    println!("suspending gave back {:.1}% of {} MiB", 100.0 * share, (2 * bytes) >> 20);
    assert!(share >= 0.95);
    let starved = starving(rank, || kept.resume())?.unwrap_err().to_string();
    assert!(
        starved.contains(if on_gpu() { "OUT_OF_MEMORY" } else { "cannot create" }),
        "{starved}"
    );
    assert!(kept.is_suspended() && rank.window_memory().device == 0);
    kept.resume()?;
    assert!(rank.read(&kept.local())? == data, "the contents changed");
    let shifted = kept.slice(bytes - PAGE..)?;
    check_crossing(rank, &rma, [&shifted, &borrowed], PAGE)?;
    borrowed.close()
}

#[test]
fn processes_share_segments_and_give_their_memory_back() -> Result<()> {
    let setup = Setup::mapped().alone();
    if child_case().is_some() {
        return setup.builder.run(1, share_and_give_back).map(drop);
    }
    let (root, _admission) = (Root::reserve(), setup.admit());
    let test = "suspend::processes_share_segments_and_give_their_memory_back";
    let children = [0, 1].map(|rank| Process::rank(test, root.address, rank, 2, false));
    children.into_iter().for_each(Process::assert_passes);
    Ok(())
}

#[test]
fn the_callers_own_graph_faults_on_a_suspended_window() {
    gpu_job(1, |rank| {
        let (kept, rma) = (rank.window::<u32>("kept", 1)?, Rma::new(rank)?);
        let (seven, raw) = (rank.buffer_from(&[7])?, rank.stream.as_raw().unwrap());
        // SAFETY: it is a stream of this rank's GPU, which outlives the result.
        let unseen = unsafe { Stream::from_raw(rank, raw) }?;
        // This graph knows nothing of what was enqueued through another handle.
        let graph = rank.stream.capture(|| {
            rma.put(&unseen, 0, &kept, &seven)?;
            rma.barrier(&unseen)?;
            let comm: &Communicator = rank;
            let refusal = super::on_threads(1, |_| comm.window::<u8>("late", 1)).remove(0);
            assert_error(refusal, ErrorKind::Invalid, &["during a graph capture"]);
            Ok(())
        })?;
        kept.suspend()?;
        kept.resume()?;
        rank.stream.replay(&graph)?;
        assert_eq!(rank.read(&kept.local())?, [7]);
        kept.suspend()?;
        rank.stream.replay(&graph)?;
        for outcome in [rank.stream.synchronize(), rma.check()] {
            assert_error(outcome, ErrorKind::Kernel, &["a window that it uses is suspended"]);
        }
        kept.resume()?;
        assert_eq!(rank.read(&kept.local())?, [7]);
        Ok(())
    });
}
