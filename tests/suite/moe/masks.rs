//! Going on without a rank.

use warpwire::{ErrorKind, Moe, Result};

use super::model::Tokens;
use super::{Layer, SHAPE, inputs};
use crate::common::{SHORT, Setup, assert_error, layer_job};
use crate::routes::Route;

/// Runs a layer on `all`, and expects what would come of it if rank 1 and its experts did not exist.
#[track_caller]
fn check_without_rank_1(layer: &Layer, all: &[Tokens]) -> Result<()> {
    let (mut left, gone) = (all.to_vec(), SHAPE.experts_of(1, all.len()));
    left[1] = Tokens::random(SHAPE, 0, 0);
    let ids = left.iter_mut().flat_map(|tokens| &mut tokens.ids);
    ids.filter(|id| gone.contains(&(**id as usize))).for_each(|id| *id = -1);
    layer.check(&mut layer.new_step(all)?, &left)?;
    let masked = layer.rank.read(layer.moe.masked())?;
    assert!(
        masked.iter().enumerate().all(|(rank, &flag)| (flag != 0) == (rank == 1)),
        "{masked:?}"
    );
    Ok(())
}

#[test]
fn a_rank_that_is_masked_or_fails_is_left_out() {
    layer_job(3, |rank| {
        for fails in [false, true] {
            let layer = Layer::with(rank, Moe::builder().masking(true), SHAPE)?;
            let all = inputs(SHAPE, &[13, 9, 11], 0);
            layer.check(&mut layer.new_step(&all)?, &all)?;
            assert_eq!(rank.read(layer.moe.masked())?, [0; 3]);
            rank.barrier()?;
            if rank.rank() != 1 {
                if !fails {
                    layer.moe.mask(&rank.stream, 1)?;
                }
                for round in 1..4 {
                    check_without_rank_1(&layer, &inputs(SHAPE, &[13, 9, 11], round))?;
                }
            } else if fails {
                let refused = layer.dispatch(&mut layer.new_step(&inputs(SHAPE, &[14; 3], 0))?);
                assert_error(refused, ErrorKind::Invalid, &["14 tokens"]);
            } else {
                assert_error(layer.moe.mask(&rank.stream, 1), ErrorKind::Invalid, &["itself"]);
                assert_error(
                    layer.moe.mask(&rank.stream, 3),
                    ErrorKind::Invalid,
                    &["out of range"],
                );
            }
            rank.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_misses_the_deadline_is_left_out_even_once_it_wakes() {
    let all = inputs(SHAPE, &[13, 13], 0);
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let layer = Layer::with(rank, Moe::builder().masking(true).timeout(10 * SHORT), SHAPE)?;
        let mut step = layer.new_step(&all)?;
        if rank.rank() == 0 {
            check_without_rank_1(&layer, &all)?;
        }
        rank.barrier()?;
        match rank.rank() {
            0 => (0..4).try_for_each(|_| check_without_rank_1(&layer, &all))?,
            _ => {
                drop(layer.moe.send_dispatch(&rank.stream, &step.x, &step.ids, &mut step.batch)?);
                rank.stream.synchronize()?;
            }
        }
        rank.barrier()
    });
}
