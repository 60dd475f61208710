//! Making and dropping things leaks nothing. It runs in a process of its own, to count what it holds.

use std::fs;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result};
use warpwire::{ErrorKind, Requirements, Result};
use warpwire_suite::{barriers, signals};

use super::children::{Process, child_case};
use crate::common::{Rank, Setup, assert_error, on_gpu};
use crate::routes::Route;
use crate::script::check_transfers_work;

/// What is counted, and by how much it may grow: allocators and drivers keep some things in caches.
/// One leak for each cycle would be several times as much.
const COUNTED: [(&str, usize); 5] = [
    ("descriptors", 4),
    ("threads", 2),
    ("shared mappings", 4),
    ("mappings", 200),
    ("MiB of GPU memory", 32),
];

fn holdings() -> [usize; 5] {
    let entries = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let gpu_bytes = on_gpu().then(|| {
        let _current = CudaContext::new(0).unwrap();
        let (free, total) = result::mem_get_info().unwrap();
        total - free
    });
    [
        entries("/proc/self/fd"),
        entries("/proc/self/task"),
        maps.matches("/memfd:").count(),
        maps.lines().count(),
        gpu_bytes.unwrap_or(0) >> 20,
    ]
}

/// Things are freed in the background, and on a GPU only when `nudge` synchronises a stream.
#[track_caller]
fn assert_returns_to(before: [usize; 5], nudge: impl Fn() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    loop {
        nudge()?;
        let now = holdings();
        let Some(grown) = (0..5).find(|&i| now[i] > before[i] + COUNTED[i].1) else {
            return Ok(());
        };
        let (what, waited) = (COUNTED[grown].0, started.elapsed());
        assert!(waited.as_secs() < 20, "{what} went from {} to {}", before[grown], now[grown]);
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn affinity() -> String {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap().to_owned()
}

/// Each cycle makes a window and a devcomm. Some use them, and some fail on one rank.
fn cycle_resources(rank: &Rank, cycles: usize) -> Result<()> {
    for cycle in 0..cycles {
        let window = rank.window::<u8>("cycled", 5000)?;
        let devcomm = rank.devcomm(Requirements::new().barriers(1).queue_depth(16))?;
        match cycle % 10 {
            0 => rank.run(&devcomm, barriers::meet(0))?,
            1 => window.close()?,
            2 => assert_error(
                rank.window::<u8>("odd", rank.rank()),
                ErrorKind::Mismatch,
                &["length"],
            ),
            3 => {
                let outcome = rank.devcomm(Requirements::new().queue_depth(4 + rank.rank()));
                let kind = [ErrorKind::PeerFailed, ErrorKind::Invalid][rank.rank()];
                assert_error(outcome, kind, &["a queue's depth"]);
            }
            _ => {}
        }
    }
    Ok(())
}

/// Each cycle makes three communicators: one works, one fails to connect, and one is aborted.
fn cycle_communicators(cycles: usize) {
    for route in [Route::Tcp, Route::ChaosMixed, Route::TcpStaged].into_iter().cycle().take(cycles)
    {
        let setup = Setup::mapped().with(|job| route.configure(job, 2));
        setup.run(2, check_transfers_work);
        let deaf = setup.clone().with(|job| job.interfaces("absent0"));
        assert_error(deaf.try_run(2, |_| Ok(())), ErrorKind::System, &["no interface matches"]);
        let outcome = setup.try_run(2, |rank| {
            let window = rank.window::<u8>("abandoned", 5000)?;
            window.slice(..5000 + rank.rank())?.close()
        });
        assert_error(outcome, ErrorKind::Invalid, &["out of bounds"]);
    }
}

/// Each cycle splits, shrinks or grows, and every fourth grow finds nobody.
fn cycle_lifecycle(setup: &Setup, cycles: usize) {
    setup.run(2, |rank| {
        let mut comm = rank.split(Some(0), 0)?.unwrap();
        for cycle in 0..cycles {
            comm = match cycle % 12 {
                2 => {
                    let hasty = comm.invite(1)?.timeout(Duration::from_millis(5));
                    assert!(comm.grow(hasty).is_err());
                    comm
                }
                5 | 8 | 11 => {
                    let invitation = comm.invite(1)?;
                    let job = invitation.jobs().remove(0);
                    std::thread::scope(|scope| {
                        let join = || setup.builder.join(&job).unwrap().barrier().unwrap();
                        (comm.rank() == 0).then(|| scope.spawn(join));
                        comm.grow(invitation)?.barrier()
                    })?;
                    comm
                }
                step if step % 3 == 0 => comm.shrink(&[])?,
                _ => comm.split(Some(0), -(comm.rank() as i64))?.unwrap(),
            };
            rank.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn cycles_leave_descriptors_threads_mappings_memory_and_affinity_as_they_were() -> Result<()> {
    if child_case().is_none() {
        const TEST: &str =
            "leaks::cycles_leave_descriptors_threads_mappings_memory_and_affinity_as_they_were";
        let _admission = Setup::mapped().admit();
        // Otherwise glibc maps more arenas as threads come and go, up to eight for each core.
        Process::start(TEST, 0, &[("MALLOC_ARENA_MAX", "2")], !on_gpu()).assert_passes();
        return Ok(());
    }
    let cpus = affinity();
    Setup::mapped().with(|job| job.hosts(2)).run(2, |rank| {
        cycle_resources(rank, 20)?;
        let before = holdings();
        cycle_resources(rank, if on_gpu() { 100 } else { 1000 })?;
        assert_returns_to(before, || rank.stream.synchronize())?;
        assert_eq!(affinity(), cpus);
        rank.barrier()
    });

    let nudge = || Setup::mapped().try_run(1, |rank| rank.stream.synchronize()).map(drop);
    // The emulator pools its stacks, and how many it needs at once depends on the schedule.
    Setup::emulated().run(1, |rank| {
        let devcomm = rank.devcomm(Requirements::new().signals(1))?;
        crate::common::start_waiting(rank, &devcomm, [2, 1024], signals::until::SIGNAL_0)?;
        devcomm.abort("its stacks are mapped");
        assert_error(rank.stream.synchronize(), ErrorKind::Aborted, &["stacks"]);
        Ok(())
    });
    // The first of each kind loads kernels and fills caches.
    cycle_communicators(3);
    nudge()?;
    let before = holdings();
    cycle_communicators(12);
    cycle_lifecycle(&Setup::mapped(), if on_gpu() { 100 } else { 1000 });
    cycle_lifecycle(&Setup::mapped().with(|job| job.hosts(2)), if on_gpu() { 6 } else { 48 });
    assert_returns_to(before, nudge)?;
    assert_eq!(affinity(), cpus);
    Ok(())
}
