//! `Algorithm::Multimem`. Ranks that share a GPU have no switch, and take other algorithms.

use warpwire::{Algorithm, Collectives, DType, ErrorKind, Operand, ReduceOp};

use super::cases::Kind::*;
use super::cases::{Case, KINDS, arena};
use crate::common::{Setup, assert_error, on_gpu};

fn builder() -> warpwire::CollectivesBuilder {
    Collectives::builder().algorithm(Algorithm::Multimem).sms(2)
}

#[test]
fn calls_on_multicast_windows_are_right_at_any_alignment() {
    Setup::mapped().run(3, |rank| {
        let (arena, collectives) = (arena(rank, 40_000)?, builder().build(rank)?);
        assert_eq!(arena.multimem()?, !on_gpu());
        let kinds = [AllReduce, Reduce, ReduceScatter, AllGather, Broadcast].repeat(12);
        for (seed, kind) in kinds.into_iter().enumerate() {
            let case = Case::random(kind, 40_000, 3, seed);
            let dtype = [DType::F32, DType::F16, DType::Bf16][seed % 3];
            let count = case.count * case.dtype.size() / dtype.size();
            Case { dtype, count, op: ReduceOp::Sum, coarse: true, windows: [true; 2], ..case }
                .check(rank, &collectives, &arena)?;
        }
        // Most of these it cannot serve.
        for (seed, kind) in KINDS.repeat(4).into_iter().enumerate() {
            Case { coarse: true, ..Case::random(kind, 3000, 3, seed) }.check(
                rank,
                &collectives,
                &arena,
            )?;
        }
        Ok(())
    });
}

#[test]
fn a_gathered_part_leaves_once_but_only_if_that_is_asked_for() {
    Setup::emulated().run(3, |rank| {
        let (output, input) = (rank.window::<u8>("output", 3 << 16)?, rank.buffer::<u8>(1 << 16)?);
        assert!(output.multimem()?);
        for (algorithm, copies) in [(Algorithm::Multimem, 1), (Algorithm::OneHop, 2)] {
            let collectives = builder().algorithm(algorithm).build(rank)?;
            collectives.all_gather(&rank.stream, &output, &input)?;
            assert_eq!(collectives.bytes_sent(&rank.stream)?, copies << 16);
        }
        Ok(())
    });
}

#[test]
fn ranks_that_sum_different_windows_are_told_and_nothing_is_written() {
    Setup::emulated().run(2, |rank| {
        let [output, a, b] = ["output", "a", "b"].map(|name| rank.window::<f32>(name, 64).unwrap());
        assert!(output.multimem()? && a.multimem()? && b.multimem()?);
        rank.stream.write(&a.local(), &[1.0; 64])?;
        for other in [Operand::from(&b), Operand::from(&a.local())] {
            let (collectives, input) = (builder().build(rank)?, [(&a).into(), other]);
            let outcome = collectives
                .all_reduce(&rank.stream, &output, &input[rank.rank()], ReduceOp::Sum)
                .and_then(|()| rank.stream.synchronize());
            // A rank can hear of it from its peer first.
            let kind = outcome.as_ref().unwrap_err().kind();
            assert!(matches!(kind, ErrorKind::Mismatch | ErrorKind::PeerFailed));
            assert_error(outcome, kind, &["window"]);
            assert_eq!(rank.read(&output.local())?, [0.0; 64]);
        }
        Ok(())
    });
}
