//! Routings with an index, expanded rows, pools and biases.

use std::ops::Range;

use warpwire::{Bf16, DispatchOptions, ErrorKind, MoeShape, Result, RowIndex, TopK};

use super::model::Model;
use super::{Batch, SENT, SHAPE, UNWRITTEN, in_small_steps, job_on_hosts};
use crate::common::{Rank, Setup, assert_error, assert_same};
use crate::routes::Route;

const ALIGNMENT: usize = 4;
const STRIDE: usize = 100;

/// Whole numbers below 4, whose sums are exact in any order. A row's depend on its token's number and its expert.
fn output(number: usize, expert: usize, width: usize) -> impl Iterator<Item = f32> {
    (0..width).map(move |at| ((number + expert * (at + 1)) % 4) as f32)
}

/// Dispatches expanded rows, on the ranks of `in_pool` straight into a window, and combines them with two biases.
fn expand_and_check(rank: &Rank, model: Model, in_pool: Range<usize>) -> Result<()> {
    let (shape, me, stream) = (model.shape, rank.rank(), &rank.stream);
    let (MoeShape { hidden, topk, .. }, experts) = (shape, model.experts(me));
    let prefill = in_small_steps(rank, shape)?;
    let mut batch = Batch::new(rank, &prefill, model.clone(), 0)?;

    // For each expanded row: its arrival, and its selection.
    let (arrivals, mut layout, mut ends) = (model.arrivals(me), Vec::new(), Vec::new());
    let merged = |row: usize| model.merged(arrivals[row].0, arrivals[row].1, experts.clone());
    for local in 0..experts.len() as i64 {
        let selection = |row| Some((row, merged(row).iter().position(|one| one.0 == local)?));
        layout.extend((0..arrivals.len()).filter_map(selection).map(Some));
        ends.push(layout.len() as i32);
        layout.resize(layout.len().next_multiple_of(ALIGNMENT), None);
    }
    let number = |row: usize| arrivals[row].0 * STRIDE + arrivals[row].1;
    let origin =
        |row| [number(row) as i32, arrivals[row].0 as i32].into_iter().chain(vec![-1; topk]);
    let mut origins: Vec<_> = (0..arrivals.len()).flat_map(origin).collect();
    for (place, taken) in layout.iter().enumerate() {
        if let Some((row, k)) = taken {
            origins[row * (2 + topk) + 2 + k] = place as i32;
        }
    }

    let stale = |len| rank.buffer_from(&vec![7; len]);
    let index = RowIndex {
        expanded: true,
        token_stride: STRIDE,
        origins: &stale(origins.len())?,
        source_ends: &stale(1)?,
        expert_ends: &stale(experts.len())?,
        expert_rows: &stale(experts.len())?,
        statistics: None,
    };
    let weights = rank.buffer_from(&vec![f32::NAN; layout.len()])?;
    let sent = TopK { ids: &batch.ids, weights: &batch.weights };
    let received = TopK { ids: &rank.buffer(0)?, weights: &weights };
    prefill.route_indexed(stream, sent, received, ALIGNMENT, index, &mut batch.routing)?;
    assert_same(&rank.read(index.origins)?, &origins, ("origins", shape));
    assert_eq!(rank.read(index.expert_ends)?, ends);
    assert_eq!(rank.read(index.source_ends)?, [arrivals.len() as i32]);
    let listed = layout.iter().map(|taken| taken.map_or(0.0, |(row, k)| merged(row)[k].1));
    assert_same(&rank.read(&weights)?, &listed.collect::<Vec<_>>(), ("weights", shape));

    let most = (prefill.max_rows() * topk + shape.experts * ALIGNMENT) * hidden;
    let pool = rank.window::<Bf16>("pool", most + 8 * rank.size())?;
    let memory =
        if in_pool.contains(&me) { pool.local().slice(8 * me..)? } else { rank.buffer(most)? };
    let (rows, routing) = (memory.slice(..layout.len() * hidden)?, &batch.routing);
    for (zero_padding, padding) in [(false, UNWRITTEN), (true, Bf16::from_f32(0.0))] {
        stream.write(&rows, &vec![UNWRITTEN; rows.len()])?;
        let options = DispatchOptions { pool: Some(&pool.cast()?), zero_padding };
        prefill.dispatch_with(stream, routing, hidden, &batch.x, &rows, options)?;
        let wanted = layout.iter().flat_map(|taken| {
            taken.map_or(vec![padding; hidden], |(row, _)| model.row(SENT, arrivals[row], hidden))
        });
        assert_same(&rank.read(&rows)?, &wanted.collect::<Vec<_>>(), ("rows", shape));
    }

    let outputs = layout.iter().flat_map(|taken| match *taken {
        Some((row, k)) => {
            let expert = experts.start + merged(row)[k].0 as usize;
            output(number(row), expert, hidden).map(Bf16::from_f32).collect()
        }
        None => vec![UNWRITTEN; hidden],
    });
    stream.write(&rows, &outputs.collect::<Vec<_>>())?;
    let bias = |value| rank.buffer_from(&vec![Bf16::from_f32(value); batch.y.len()]);
    prefill.combine_with_bias(
        stream,
        routing,
        hidden,
        &rows,
        &[&bias(9.0)?, &bias(-2.0)?],
        &batch.y,
    )?;
    prefill.combine_weights(stream, routing, &weights, &batch.y_weights)?;
    let (mut y, mut y_weights) = (Vec::new(), Vec::new());
    for token in model.tokens(me) {
        let (mut sum, selections) = (vec![7.0; hidden], model.merged(me, token, 0..shape.experts));
        for &(expert, _) in selections.iter().filter(|selection| selection.0 >= 0) {
            let terms = output(me * STRIDE + token, expert as usize, hidden);
            sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        y.extend(sum.into_iter().map(Bf16::from_f32));
        y_weights.extend(selections.iter().map(|selection| selection.1));
    }
    assert_same(&rank.read(&batch.y)?, &y, ("y", shape));
    assert_same(&rank.read(&batch.y_weights)?, &y_weights, ("combined weights", shape));
    Ok(())
}

#[test]
fn expanded_rows_reach_ranks_in_the_pool_and_outside_it() {
    job_on_hosts(3, |rank, _| expand_and_check(rank, Model::random(SHAPE, &[29, 0, 11], 1), 1..3));
}

#[test]
fn expanded_rows_of_odd_shapes() {
    let shape = |experts, hidden, topk, max_tokens| MoeShape { experts, hidden, topk, max_tokens };
    Setup::any_route().only(&[Route::Direct]).each(3, |_, setup| {
        setup.run(3, |rank| {
            // Rows of two pieces; more local experts than lanes; and a rank with none.
            [shape(6, 7177, 3, 3), shape(200, 8, 32, 5), shape(2, 1, 2, 70)]
                .into_iter()
                .try_for_each(|shape| {
                    expand_and_check(rank, Model::random(shape, &[shape.max_tokens, 2, 1], 2), 0..2)
                })
        });
    });
}

#[test]
fn each_rank_chooses_where_in_the_pool_its_rows_go() {
    job_on_hosts(3, |rank, _| {
        let (prefill, me) = (in_small_steps(rank, SHAPE)?, rank.rank());
        let mut batch = Batch::new(rank, &prefill, Model::random(SHAPE, &[29, 13, 20], 3), 0)?;
        let (len, wanted) = (batch.rows.len(), batch.arriving(SENT));
        let pool = rank.window::<Bf16>("pool", len + 16)?;
        batch.route(1)?;
        for outside in [None, Some(0), Some(2)] {
            let inside = pool.local().slice(8 * me..8 * me + len)?;
            let rows = if outside == Some(me) { &batch.rows } else { &inside };
            rank.stream.write(rows, &vec![UNWRITTEN; len])?;
            let options = DispatchOptions { pool: Some(&pool.cast()?), zero_padding: false };
            prefill.dispatch_with(
                &rank.stream,
                &batch.routing,
                SHAPE.hidden,
                &batch.x,
                rows,
                options,
            )?;
            assert_same(&rank.read(rows)?, &wanted, outside);
        }
        Ok(())
    });
}

#[test]
fn only_expanded_rows_have_padding() {
    Setup::mapped().run(1, |rank| {
        let prefill = in_small_steps(rank, SHAPE)?;
        let mut batch = Batch::new(rank, &prefill, Model::random(SHAPE, &[3], 4), 0)?;
        batch.route(1)?;
        let (Batch { routing, x, rows, .. }, zero_padding) = (&batch, true);
        let options = DispatchOptions { pool: None, zero_padding };
        let refused = prefill.dispatch_with(&rank.stream, routing, SHAPE.hidden, x, rows, options);
        assert_error(refused, ErrorKind::Invalid, &["zero_padding needs"]);
        Ok(())
    });
}
