//! The library's own calls, where the race is the caller's. `scripts/test` also runs their whole tests under the checker.

use warpwire::{Bf16, Collectives, Moe, MoeFormat, MoeShape, ReduceOp, Result, Stream};
use warpwire_device::allow_races;

use super::program::{ALONE, pair};
use super::{THREADS, assert_pair};
use crate::common::Rank;
use crate::routes::Route;

/// `job` is given a second stream.
#[track_caller]
fn on_two_streams(call: &str, job: impl Fn(&Rank, &Stream, bool) -> Result<()> + Sync) {
    assert_pair(
        2,
        &[Route::Tcp],
        &[call, "they are on different streams", file!()],
        |rank, right| {
            let other = rank.stream()?;
            job(rank, &other, right)?;
            other.synchronize()?;
            rank.stream.synchronize()?;
            rank.barrier()
        },
    );
}

#[test]
fn an_all_reduce_follows_no_copy_on_another_stream() {
    on_two_streams("`all_reduce`", |rank, other, right| {
        let (collectives, data) = (Collectives::new(rank)?, rank.buffer::<f32>(100)?);
        other.copy(&data, &rank.buffer(100)?)?;
        if right {
            other.synchronize()?;
        }
        collectives.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum)
    });
}

#[test]
fn a_dispatch_reads_its_tokens_until_it_ends() {
    on_two_streams("`dispatch`", |rank, other, right| {
        let shape = MoeShape { experts: 2, hidden: 64, topk: 1, max_tokens: 1 };
        let moe = Moe::new(rank, shape)?;
        let (mut batch, x) = (moe.batch(shape, MoeFormat::Bf16)?, rank.buffer::<Bf16>(64)?);
        moe.dispatch(&rank.stream, &x, &rank.buffer_from(&[1])?, &mut batch)?;
        if right { &rank.stream } else { other }.copy(&x, &rank.buffer(64)?)
    });
}

#[test]
fn a_race_is_allowed_only_where_the_kernel_says_so() {
    pair(ALONE, &[THREADS], |k| {
        allow_races(k.right, || k.buffer.store(0, 1));
        Ok(())
    });
    pair(ALONE, &[THREADS], |k| {
        allow_races(true, || k.buffer.store(0, 1));
        k.buffer.store(if k.right { k.place().1 } else { 1 }, 1);
        Ok(())
    });
}
