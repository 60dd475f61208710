//! Ranks notice when they differ only in a high bit, or in a type of the same size.

use warpwire::{
    Bf16, Collectives, ErrorKind, F16, MoeShape, Operand, Prefill, Result, Routing, TopK, Transfer,
};

use crate::common::{Rank, Setup, assert_error};
use crate::routes::{Route, Routes};

fn routes() -> Routes {
    Setup::any_route().only(&[Route::Direct, Route::TcpStaged])
}

fn small(rank: &Rank) -> Result<Collectives> {
    Collectives::builder().sms(2).staging_bytes(1 << 16).build(rank)
}

/// A rank can hear of the other's fault before it finds its own, or before its call has returned.
#[track_caller]
fn assert_told(rank: &Rank, call: Result<()>, words: &str) -> Result<()> {
    let error = call.and(rank.stream.synchronize()).expect_err(words);
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    rank.barrier()
}

#[test]
fn windows_and_gathered_parts() {
    Setup::mapped().run(2, |rank| {
        let outcomes = match rank.rank() {
            0 => [rank.window::<f32>("a", 1).map(drop), rank.all_gather(&[0_f32]).map(drop)],
            _ => [rank.window::<i32>("a", 1).map(drop), rank.all_gather(&[0_i32]).map(drop)],
        };
        for outcome in outcomes {
            let words = ["the element type in", "rank 0 gave f32; rank 1 gave i32"];
            assert_error(outcome, ErrorKind::Mismatch, &words);
        }
        Ok(())
    });
}

#[test]
fn tags() {
    let huge = ["18446744073709551616", "36893488147419103232"];
    routes().run(2, |rank| {
        let (data, sends) = (rank.buffer::<u8>(1)?, rank.rank() == 0);
        let transfer = || if sends { Transfer::send(&data, 1) } else { Transfer::recv(&data, 0) };
        let all = small(rank)?;
        // A slot's old tag does not stand in for a message that has none.
        for tag in ["1", "4096", "-1", huge[0], "0", "0"] {
            all.batch(&rank.stream, &[warpwire::__private::any_tag(transfer(), tag)])?;
        }
        rank.stream.synchronize()?;
        for (tags, words) in [
            (["4096", "0"], "rank 0 gave 4096, and this rank 0"),
            (["1", "9223372036854775809"], "rank 0 gave 1, and this rank 9223372036854775809"),
            (["-1", "18446744073709551615"], "rank 0 gave -1, and this rank 18446744073709551615"),
            (huge, "rank 0 gave a number of more than 64 bits"),
        ] {
            let all = small(rank)?;
            all.batch(
                &rank.stream,
                &[warpwire::__private::any_tag(transfer(), tags[rank.rank()])],
            )?;
            let outcome = rank.stream.synchronize();
            if !sends {
                assert_error(outcome, ErrorKind::Mismatch, &["disagree on the tag", words]);
            }
            rank.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn types_that_travel_as_bytes() {
    routes().run(2, |rank| {
        let data = rank.buffer::<u8>(2)?;
        for names in
            [["float8_e4m3fn", "float8_e5m2"], ["bool", "U8"], ["<U1", "|S4"], ["<U1", "U8"]]
        {
            let (all, data) = (
                small(rank)?,
                warpwire::__private::standing_for(Operand::from(&data), names[rank.rank()]),
            );
            let call = all.all_to_all_uneven(&rank.stream, &data, &data, &[1, 1], &[1, 1]);
            assert_told(rank, call, "ranks disagree on the element type")?;
        }
        Ok(())
    });
}

#[test]
fn prefills_types_and_windows() {
    const SHAPE: MoeShape = MoeShape { experts: 2, hidden: 8, topk: 1, max_tokens: 1 };
    let routed = |rank: &Rank| -> Result<(Prefill, Routing)> {
        let prefill = Prefill::new(rank, SHAPE)?;
        let sent = TopK { ids: &rank.buffer(1)?, weights: &rank.buffer(1)? };
        let received = TopK { ids: &rank.buffer(2)?, weights: &rank.buffer(2)? };
        let mut routing = prefill.routing()?;
        prefill.route(&rank.stream, sent, received, 1, &mut routing)?;
        rank.stream.synchronize().map(|()| (prefill, routing))
    };
    routes().run(2, |rank| {
        let (stream, x, rows) = (&rank.stream, rank.buffer::<Bf16>(8)?, rank.buffer::<Bf16>(16)?);
        let (prefill, routing) = routed(rank)?;
        let call = match rank.rank() {
            0 => prefill.dispatch(stream, &routing, 8, &x, &rows),
            _ => prefill.dispatch::<F16>(stream, &routing, 8, &x.cast()?, &rows.cast()?),
        };
        assert_told(rank, call, "is in a different prefill call")?;

        let (prefill, routing) = routed(rank)?;
        let windows = [rank.window("one", 16)?, rank.window("other", 16)?];
        let call = prefill.dispatch_to_window(stream, &routing, 8, &x, &windows[rank.rank()]);
        assert_told(rank, call, "is in a different prefill call")
    });
}
