//! When ranks disagree, every one of them gets an error that names the field and the ranks.

use warpwire::{Builder, ErrorKind, Job, Moe, MoeShape, Requirements, Result};

use super::tap::Tap;
use super::{KEY, Root, on_threads};
use crate::common::{Rank, Setup, assert_error, job};

/// Rank 1 passes the second value, and the other two the first. The job must then still work.
#[track_caller]
fn check<V: std::fmt::Debug + Copy, T>(
    rank: &Rank,
    field: &str,
    [usual, odd]: [V; 2],
    call: impl Fn(V) -> Result<T>,
) {
    let words =
        format!("ranks disagree on {field}: ranks 0 and 2 gave {usual:?}; rank 1 gave {odd:?}");
    assert_error(call(if rank.rank() == 1 { odd } else { usual }), ErrorKind::Mismatch, &[&words]);
    rank.barrier().unwrap();
}

#[test]
fn on_a_window() {
    job(3, |rank| {
        check(rank, "the length in `window`", [100, 101], |len| rank.window::<u8>("a", len));
        check(rank, "the element size in `window`", [4, 8], |size| match size {
            4 => rank.window::<u32>("a", 1).map(drop),
            _ => rank.window::<u64>("a", 1).map(drop),
        });
        for order in [["send", "recv"], ["recv", "send"]] {
            check(rank, "the name in `window`", order, |name| rank.window::<u8>(name, 1));
        }
        Ok(())
    });
}

#[test]
fn on_which_window_to_close() {
    job(2, |rank| {
        let windows = [rank.window::<u8>("a", 1)?, rank.window("b", 1)?];
        let words = ["disagree on the window in `close`", "rank 0 gave \"a\"", "rank 1 gave \"b\""];
        assert_error(windows[rank.rank()].clone().close(), ErrorKind::Mismatch, &words);
        Ok(())
    });
}

#[test]
fn on_a_devcomm() {
    job(3, |rank| {
        let new = Requirements::new();
        let counts: [(_, fn(_, _) -> _); 4] = [
            ("contexts", Requirements::contexts),
            ("signals", Requirements::signals),
            ("counters", Requirements::counters),
            ("barriers", Requirements::barriers),
        ];
        for (name, set) in counts {
            let field = format!("the number of {name} in `devcomm`");
            check(rank, &field, [2, 3], |count| rank.devcomm(set(new, count)));
        }
        let versions = [Requirements::VERSION, Requirements::VERSION + 1];
        check(rank, "the version in `devcomm`", versions, |version| {
            rank.devcomm(new.version(version))
        });
        Ok(())
    });
}

#[test]
fn on_a_moe_shape() {
    job(3, |rank| {
        let shape = MoeShape { experts: 6, hidden: 8, topk: 2, max_tokens: 4 };
        let new = |shape| Moe::new(rank, shape);
        check(rank, "the number of experts in `Moe::new`", [6, 7], |experts| {
            new(MoeShape { experts, ..shape })
        });
        check(rank, "the hidden size in `Moe::new`", [8, 0], |hidden| {
            new(MoeShape { hidden, ..shape })
        });
        check(rank, "the topk in `Moe::new`", [2, 1], |topk| new(MoeShape { topk, ..shape }));
        check(rank, "the max_tokens in `Moe::new`", [4, 5], |max_tokens| {
            new(MoeShape { max_tokens, ..shape })
        });
        Ok(())
    });
}

#[test]
fn on_which_call_comes_next() {
    job(3, |rank| {
        let outcome = match rank.rank() {
            0 => rank.window::<u8>("a", 1).map(drop),
            1 => rank.devcomm(Requirements::new()).map(drop),
            _ => rank.barrier(),
        };
        let words =
            "which call comes next: rank 0 gave window; rank 1 gave devcomm; rank 2 gave barrier";
        assert_error(outcome, ErrorKind::Mismatch, &[words]);
        check(rank, "the element size in `all_gather`", [1, 2], |size| match size {
            1 => rank.all_gather(&[0_u8; 2]).map(drop),
            _ => rank.all_gather(&[0_u16]).map(drop),
        });
        Ok(())
    });
}

#[track_caller]
fn check_connecting(rank: impl Fn(usize, Builder, &Root) -> (Builder, Job) + Sync, words: &str) {
    let root = Root::reserve();
    let outcomes = on_threads(2, |index| {
        let (builder, job) = rank(index, Setup::emulated().builder, &root);
        builder.join(&job)
    });
    for outcome in outcomes {
        assert_error(outcome, ErrorKind::Mismatch, &[words]);
    }
}

#[test]
fn on_the_world_size() {
    let words = "ranks disagree on the world size: rank 0 has 2; rank 1 has 3";
    check_connecting(|rank, builder, root| (builder, root.job(rank, 2 + rank)), words);
}

/// A hello starts with its kind and the version, and always will.
#[test]
fn on_the_protocol_version() {
    const OURS: u32 = Requirements::VERSION;
    let newer = |hello: &mut [u8]| {
        assert_eq!(hello[..2], [0, OURS as u8]);
        hello[1] += 1;
    };
    let words = format!("the protocol version: rank 0 has {OURS}; rank 1 has {}", OURS + 1);
    let job = |rank, root: &Root| match rank {
        0 => root.job(0, 2),
        _ => Job::new(1, 2, Tap::before(root.address, newer).address.to_string(), KEY),
    };
    check_connecting(|rank, builder, root| (builder, job(rank, root)), &words);
}

#[test]
fn on_the_hosts() {
    let words = "the number of hosts in `connect`: rank 0 gave 1; rank 1 gave 2";
    check_connecting(|rank, builder, root| (builder.hosts(1 + rank), root.job(rank, 2)), words);
}

#[test]
fn on_chaos_mode() {
    let words = "the use of chaos mode in `connect`: rank 0 gave false; rank 1 gave true";
    check_connecting(
        |rank, job, root| (if rank == 1 { job.chaos(1) } else { job }, root.job(rank, 2)),
        words,
    );
}

#[test]
fn on_the_proxy_threads() {
    let words = "the number of proxy threads in `connect`: rank 0 gave 1; rank 1 gave 2";
    check_connecting(
        |rank, job, root| (job.hosts(2).proxy_threads(1 + rank), root.job(rank, 2)),
        words,
    );
}
