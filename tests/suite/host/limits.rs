//! A job past one of the system's limits is refused, with the limit's name. A test that lowers one
//! does so in a child.

use std::fs::{self, File};

use rustix::process::{Resource, Rlimit, setrlimit};
use warpwire::{Communicator, ErrorKind, Job, MAX_RANKS, Result, Route};

use super::Root;
use super::children::{Process, child_case};
use crate::common::{Setup, assert_error, say_skipped};

fn allow_descriptors(most: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

/// Whether this is the child. The parent has it run `test`.
fn in_child(test: &str) -> bool {
    if child_case().is_none() {
        Process::start(&format!("limits::{test}"), 0, &[], true).assert_passes();
    }
    child_case().is_some()
}

#[test]
fn too_many_descriptors_are_refused_before_they_are_opened() {
    if !in_child("too_many_descriptors_are_refused_before_they_are_opened") {
        return;
    }
    allow_descriptors(128);
    let connect = |ranks, hosts, route| {
        let builder = Setup::emulated().builder.hosts(hosts).net(route);
        builder.run_threads(ranks, Communicator::barrier)
    };
    for (ranks, route, words) in [
        (64, Route::Tcp, "384 of them for its 64 ranks"),
        (
            8,
            Route::Tcp,
            "216 of them for the network peers of its 8 rank(s), at 3 each (WARPWIRE_TCP",
        ),
        (8, Route::VerbsSoft, "184 of them for the network peers of its 8 rank(s), at 3 each"),
        (8, Route::GdakiSoft, "112 of them for the network peers of its 8 rank(s), at 2 each"),
    ] {
        let words = [words, "may have 128", "`ulimit -Hn`"];
        assert_error(connect(ranks, ranks, route), ErrorKind::Invalid, &words);
    }
    connect(4, 2, Route::Tcp).unwrap();

    Setup::emulated().run(1, |rank| {
        let _all: Vec<_> = std::iter::from_fn(|| File::open("/").ok()).collect();
        let words = ["cannot create shared memory", "may have 128 file descriptors (`ulimit -n`)"];
        let outcome = rank.window::<u8>("one more", 1);
        let error = outcome.as_ref().unwrap_err().clone();
        assert_error(outcome, ErrorKind::System, &words);
        assert_eq!(error.code(), Some(warpwire::ErrorCode::Os(libc::EMFILE)));
        let source = std::error::Error::source(&error).expect("its cause");
        assert!(source.to_string().contains("Too many open files"), "{source}");
        Ok(())
    });
}

#[test]
fn a_rank_0_without_room_for_its_links_tells_the_others() -> Result<()> {
    let (builder, words) = (Setup::emulated().builder, "2 of them for rank 0's links to 2 ranks");
    if let Some(job) = child_case().and(Job::from_env()?) {
        allow_descriptors(16);
        assert_error(builder.join(&job), ErrorKind::Invalid, &[words]);
        return Ok(());
    }
    let (root, test) =
        (Root::reserve(), "limits::a_rank_0_without_room_for_its_links_tells_the_others");
    let child = Process::rank(test, root.address, 0, 2, true);
    assert_error(builder.join(&root.job(1, 2)), ErrorKind::PeerFailed, &["on rank 0", words]);
    child.assert_passes();
    Ok(())
}

#[test]
fn a_process_that_is_out_of_mappings_is_told_so() {
    let most = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    // A sandbox that has no such limit gives the largest number, or none.
    let Ok(most @ ..=2_000_000) = most.trim().parse::<usize>() else {
        return say_skipped("a vm.max_map_count that can be reached");
    };
    if !in_child("a_process_that_is_out_of_mappings_is_told_so") {
        return;
    }
    Setup::emulated().run(1, |rank| {
        // The allocator gets what the call needs now, while it can.
        drop(rank.window::<u8>("warm", 1)?);
        let mut pages = Vec::with_capacity(most);
        // Neighbours that differ in their access stay apart.
        for access in [libc::PROT_READ, libc::PROT_NONE].into_iter().cycle().take(2 * most) {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the kernel chooses a free range.
            match unsafe { libc::mmap(std::ptr::null_mut(), 1, access, flags, -1, 0) } {
                libc::MAP_FAILED => break,
                page => pages.push(page),
            }
        }
        let outcome = rank.window::<u8>("one more", 1);
        for page in pages {
            // SAFETY: it is ours, and unused.
            unsafe { libc::munmap(page, 1) };
        }
        assert_error(outcome, ErrorKind::System, &[&format!("{most} mappings (vm.max_map_count)")]);
        Ok(())
    });
}

#[test]
fn more_ranks_than_the_emulator_has_threads_for_are_refused() {
    let outcome = Setup::emulated().builder.run_threads(MAX_RANKS, Communicator::barrier);
    assert_error(outcome, ErrorKind::Invalid, &["ranks in one process, not 4096"]);
}

#[test]
fn long_names_are_compared_whole_and_shown_in_part() {
    Setup::emulated().run(2, |rank| {
        let name = "€".repeat(1 << 18);
        rank.window::<u8>(&name, 1)?;
        let refusal = rank.window::<u8>(&format!("{name}{}", rank.rank()), 1).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Mismatch);
        assert!(refusal.to_string().len() < 32 << 10);
        Ok(())
    });
}
