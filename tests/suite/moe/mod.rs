//! MoE dispatch and combine, against a plain reference.

mod calls;
mod errors;
mod formats;
mod hosts;
mod masks;
mod model;
mod phases;
mod shapes;

use warpwire::{
    Batch, Bf16, Buffer, DevComm, Moe, MoeBuilder, MoeFormat, MoeShape, Pod, Requirements, Result,
};
use warpwire_suite::experts::run_experts;

use self::model::Tokens;
use crate::common::{Rank, assert_same};
use crate::placement::hosts_of;

/// Hidden is long enough for wide accesses, and nothing else divides evenly.
const SHAPE: MoeShape = MoeShape { experts: 11, hidden: 328, topk: 4, max_tokens: 13 };

/// The inputs of all ranks, with as many tokens as `counts` gives each.
fn inputs(shape: MoeShape, counts: &[usize], round: usize) -> Vec<Tokens> {
    counts
        .iter()
        .enumerate()
        .map(|(rank, &count)| Tokens::random(shape, count, 100 * round + rank))
        .collect()
}

/// One rank's MoE layer, with stand-in experts.
struct Layer<'a> {
    rank: &'a Rank,
    moe: Moe,
    experts: DevComm,
    /// The hosts that send this rank sums.
    summing: Vec<Vec<usize>>,
}

/// The buffers of one batch.
struct Step {
    batch: Batch,
    hidden: usize,
    x: Buffer<Bf16>,
    ids: Buffer<i64>,
    weights: Buffer<f32>,
    outputs: Buffer<Bf16>,
    y: Buffer<Bf16>,
}

impl<'a> Layer<'a> {
    fn new(rank: &'a Rank, shape: MoeShape) -> Result<Self> {
        Self::around(rank, Moe::new(rank, shape)?)
    }

    fn with(rank: &'a Rank, builder: MoeBuilder, shape: MoeShape) -> Result<Self> {
        Self::around(rank, builder.build(rank, builder.window_bytes(shape, rank.size())?)?)
    }

    fn around(rank: &'a Rank, moe: Moe) -> Result<Self> {
        let mut summing = if moe.is_hierarchical() { hosts_of(rank)? } else { Vec::new() };
        summing.retain(|host| !host.contains(&rank.rank()));
        Ok(Self { rank, moe, experts: rank.devcomm(Requirements::new())?, summing })
    }

    /// Buffers for this rank's tokens, which start `skew` elements past an aligned address.
    fn step(&self, batch: Batch, all: &[Tokens], skew: usize) -> Result<Step> {
        let Tokens { shape, x, ids, weights } = &all[self.rank.rank()];
        // NaNs, so that what is left unwritten shows.
        let unwritten = |len| self.upload(&vec![Bf16::from_bits(0xffff); len], skew);
        Ok(Step {
            hidden: shape.hidden,
            x: self.upload(x, skew)?,
            ids: self.upload(ids, skew)?,
            weights: self.upload(weights, skew)?,
            outputs: unwritten(batch.counts().len() * all.len() * shape.max_tokens * shape.hidden)?,
            y: unwritten(x.len())?,
            batch,
        })
    }

    fn new_step(&self, all: &[Tokens]) -> Result<Step> {
        self.step(self.moe.batch(all[0].shape, MoeFormat::Bf16)?, all, 0)
    }

    fn upload<T: Pod>(&self, data: &[T], skew: usize) -> Result<Buffer<T>> {
        self.rank.buffer_from(&[&vec![T::zeroed(); skew], data].concat())?.slice(skew..)
    }

    fn dispatch(&self, step: &mut Step) -> Result<()> {
        self.moe.dispatch(&self.rank.stream, &step.x, &step.ids, &mut step.batch)
    }

    fn run_experts(&self, Step { batch, hidden, outputs, .. }: &Step) -> Result<()> {
        let sizes = [batch.local_experts().start, *hidden];
        self.rank.launch(&self.experts, run_experts(sizes, batch.counts(), &batch.rows()?, outputs))
    }

    /// Runs the experts too.
    fn combine(&self, step: &Step) -> Result<()> {
        self.run_experts(step)?;
        self.moe.combine(&self.rank.stream, &step.batch, &step.outputs, &step.weights, &step.y)
    }

    /// Each expert has exactly its rows, in any order.
    #[track_caller]
    fn check_dispatched(&self, step: &Step, all: &[Tokens]) -> Result<()> {
        let (rows, counts) =
            (self.rank.read(&step.batch.rows()?)?, self.rank.read(step.batch.counts())?);
        let room = all.len() * all[0].shape.max_tokens * step.hidden;
        assert_eq!(counts.len(), step.batch.local_experts().len());
        assert_eq!(rows.len(), counts.len() * room);
        for ((expert, rows), count) in step.batch.local_experts().zip(rows.chunks(room)).zip(counts)
        {
            let expected = sorted(all.iter().flat_map(|tokens| tokens.rows_for(expert)));
            let actual = sorted(rows.chunks(step.hidden).take(count as usize));
            assert_eq!(count as usize, expected.len(), "the count of expert {expert}");
            assert_same(&actual.concat(), &expected.concat(), ("expert", expert));
        }
        Ok(())
    }

    #[track_caller]
    fn check_combined(&self, step: &Step, all: &[Tokens]) -> Result<()> {
        let expected = all[self.rank.rank()].combined(all.len(), &self.summing);
        assert_same(&self.read_y(step)?, &expected, all[0].shape);
        Ok(())
    }

    fn read_y(&self, step: &Step) -> Result<Vec<f32>> {
        Ok(self.rank.read(&step.y)?.into_iter().map(Bf16::to_f32).collect())
    }

    /// Dispatches and combines with no wait in between, and checks both.
    #[track_caller]
    fn check(&self, step: &mut Step, all: &[Tokens]) -> Result<()> {
        self.dispatch(step)?;
        self.combine(step)?;
        self.check_dispatched(step, all)?;
        self.check_combined(step, all)
    }
}

fn sorted<'a>(rows: impl Iterator<Item = &'a [Bf16]>) -> Vec<&'a [u16]> {
    let mut rows: Vec<_> = rows.map(bytemuck::cast_slice).collect();
    rows.sort_unstable();
    rows
}

/// One checked dispatch and combine, among any number of ranks.
pub(crate) fn check_a_small_layer(rank: &Rank) -> Result<()> {
    let shape = MoeShape { experts: 2 * rank.size(), hidden: 16, topk: 2, max_tokens: 2 };
    let (layer, all) = (Layer::new(rank, shape)?, inputs(shape, &vec![2; rank.size()], 0));
    layer.check(&mut layer.new_step(&all)?, &all)
}
