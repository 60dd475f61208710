//! The race checker, on small programs in pairs. One of each pair lacks a step that the contract asks for.

mod barriers;
mod flushes;
mod groups;
mod host;
mod layers;
mod program;
mod remote;
mod signals;
mod threads;
mod transfers;
mod unchecked;

use warpwire::{Builder, ErrorKind, Result};

use crate::common::{Rank, Setup, assert_error};
use crate::routes::Route;

fn checked() -> Setup {
    Setup::emulated().with(Builder::check_races)
}

/// Runs `job`, which is told whether to be right, over several seeds and routes. Only the other form must be reported,
/// with each of `words`.
#[track_caller]
fn assert_pair(
    ranks: usize,
    routes: &[Route],
    words: &[&str],
    job: impl Fn(&Rank, bool) -> Result<()> + Sync,
) {
    for (seed, route) in (0..).zip([Route::Direct; 3].iter().chain(routes)) {
        let setup = checked().with(|job| route.configure(job, ranks).seed(seed));
        println!("seed {seed}, {route:?}");
        setup.run(ranks, |rank| job(rank, true));
        assert_error(setup.try_run(ranks, |rank| job(rank, false)), ErrorKind::Kernel, words);
    }
}

const NETWORKS: &[Route] = &[Route::TcpStaged, Route::GdakiSoft];

const ARRIVAL: &str = "a put is visible only after";
const SOURCE: &str = "a put's source can be reused only after";
const RESULT: &str = "a get's result can be read only after";
const RANKS: &str = "order the ranks with a signal or a barrier";
const THREADS: &str = "synchronise a group that has both threads";
const BLOCKS: &str = "order the blocks";
