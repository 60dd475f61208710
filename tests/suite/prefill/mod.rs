//! MoE prefill, against a plain reference.

mod calls;
mod errors;
mod indexed;
mod model;

use std::ops::Range;

use warpwire::{Bf16, Buffer, MoeShape, Pod, Prefill, Result, Routing, TopK, Window};

use self::model::Model;
use crate::common::{Rank, Setup, assert_same};

/// Hidden is long enough for wide accesses, and nothing else divides evenly.
const SHAPE: MoeShape = MoeShape { experts: 11, hidden: 328, topk: 4, max_tokens: 29 };
/// The salt of the rows that are dispatched.
const SENT: usize = 255;
/// A NaN, so that what is left unwritten shows.
const UNWRITTEN: Bf16 = Bf16::from_bits(0xffff);

/// Runs a job over every route, and tells it the ranks of each host.
#[track_caller]
fn job_on_hosts(ranks: usize, body: impl Fn(&Rank, &[Range<usize>]) -> Result<()> + Sync) {
    Setup::any_route().main().each(ranks, |route, setup| {
        setup.run(ranks, |rank| body(rank, &route.hosts(ranks)));
    });
}

/// Two blocks, and steps of two rows, so that every bank of every slot is used again.
fn in_small_steps(rank: &Rank, shape: MoeShape) -> Result<Prefill> {
    Prefill::builder(shape).sms(2).step_bytes(4 * shape.hidden).build(rank)
}

/// One rank's buffers for one batch, with room for the worst case.
struct Batch<'a> {
    rank: &'a Rank,
    prefill: &'a Prefill,
    model: Model,
    routing: Routing,
    ids: Buffer<i64>,
    weights: Buffer<f32>,
    received_ids: Buffer<i64>,
    received_weights: Buffer<f32>,
    x: Buffer<Bf16>,
    rows: Buffer<Bf16>,
    window: Window<Bf16>,
    outputs: Buffer<Bf16>,
    y: Buffer<Bf16>,
    y_weights: Buffer<f32>,
}

impl<'a> Batch<'a> {
    /// Collective. The buffers start `skew` elements past an aligned address.
    fn new(rank: &'a Rank, prefill: &'a Prefill, model: Model, skew: usize) -> Result<Self> {
        fn buffer<T: Pod>(rank: &Rank, len: usize, skew: usize) -> Result<Buffer<T>> {
            rank.buffer(len + skew)?.slice(skew..)
        }
        let MoeShape { hidden, topk, .. } = model.shape;
        let (tokens, rows) = (model.tokens(rank.rank()).len(), prefill.max_rows());
        let batch = Self {
            routing: prefill.routing()?,
            ids: buffer(rank, tokens * topk, skew)?,
            weights: buffer(rank, tokens * topk, skew)?,
            received_ids: buffer(rank, rows * topk, skew)?,
            received_weights: buffer(rank, rows * topk, skew)?,
            x: buffer(rank, tokens * hidden, skew)?,
            rows: buffer(rank, rows * hidden, skew)?,
            window: rank.window("rows", rows * hidden + skew)?.slice(skew..)?,
            outputs: buffer(rank, rows * hidden, skew)?,
            y: buffer(rank, tokens * hidden, skew)?,
            y_weights: buffer(rank, tokens * topk, skew)?,
            rank,
            prefill,
            model,
        };
        batch.fill().map(|()| batch)
    }

    /// Writes the model's inputs, and spoils the results.
    fn fill(&self) -> Result<()> {
        let (Self { model, .. }, stream, me) = (self, &self.rank.stream, self.rank.rank());
        stream.write(&self.ids, &model.ids[me])?;
        stream.write(&self.weights, &model.weights[me])?;
        let x = model.tokens(me).flat_map(|token| model.row(SENT, (me, token), model.shape.hidden));
        stream.write(&self.x, &x.collect::<Vec<_>>())?;
        stream.write(&self.outputs, &self.arriving(me))?;
        for result in [&self.rows, &self.window.local(), &self.y] {
            stream.write(result, &vec![UNWRITTEN; result.len()])?;
        }
        Ok(())
    }

    /// The rows with `salt` of the tokens that come here, and then unwritten ones.
    fn arriving(&self, salt: usize) -> Vec<Bf16> {
        let (model, hidden) = (&self.model, self.model.shape.hidden);
        let rows =
            model.arrivals(self.rank.rank()).into_iter().flat_map(|t| model.row(salt, t, hidden));
        rows.chain(std::iter::repeat(UNWRITTEN)).take(self.prefill.max_rows() * hidden).collect()
    }

    fn route(&mut self, alignment: usize) -> Result<()> {
        let sent = TopK { ids: &self.ids, weights: &self.weights };
        let received = TopK { ids: &self.received_ids, weights: &self.received_weights };
        self.prefill.route(&self.rank.stream, sent, received, alignment, &mut self.routing)
    }

    /// Every kind of call along the routing, with no wait in between.
    fn exchange(&self) -> Result<()> {
        let (Self { prefill, routing, .. }, stream) = (self, &self.rank.stream);
        let hidden = self.model.shape.hidden;
        prefill.dispatch(stream, routing, hidden, &self.x, &self.rows)?;
        prefill.combine(stream, routing, hidden, &self.outputs, &self.y)?;
        prefill.dispatch_to_window(stream, routing, hidden, &self.x, &self.window)?;
        prefill.combine_weights(stream, routing, &self.received_weights, &self.y_weights)
    }

    /// All results are right, bit for bit.
    #[track_caller]
    fn check(&self, hosts: &[Range<usize>], alignment: usize) -> Result<()> {
        let (Self { rank, model, .. }, me) = (self, self.rank.rank());
        let (arrivals, experts, shape) = (model.arrivals(me), model.experts(me), model.shape);
        let counts = self.routing.counts(&rank.stream)?;
        assert_eq!((counts.rows, self.prefill.local_experts()), (arrivals.len(), experts.clone()));
        let takers = |e| arrivals.iter().filter(|&&(s, t)| model.selects(s, t, e..e + 1)).count();
        let aligned = experts.clone().map(|expert| takers(expert).next_multiple_of(alignment));
        assert_eq!(counts.expert_rows, aligned.collect::<Vec<_>>());

        let listed = arrivals.iter().flat_map(|&(s, t)| model.merged(s, t, experts.clone()));
        let padded = listed.chain(std::iter::repeat((-1, 0.0))).take(self.received_ids.len());
        let (ids, weights): (Vec<_>, Vec<_>) = padded.unzip();
        assert_same(&rank.read(&self.received_ids)?, &ids, ("ids", shape));
        assert_same(&rank.read(&self.received_weights)?, &weights, ("weights", shape));

        let rows = self.arriving(SENT);
        assert_same(&rank.read(&self.rows)?, &rows, ("rows", shape));
        assert_same(&rank.read(&self.window.local())?, &rows, ("the window", shape));
        let y: Vec<_> = model.tokens(me).flat_map(|t| model.combined(hosts, me, t)).collect();
        assert_same(&rank.read(&self.y)?, &y, ("y", shape));
        let merged = model.tokens(me).flat_map(|token| model.merged(me, token, 0..shape.experts));
        let weights: Vec<_> = merged.map(|selection| selection.1).collect();
        assert_same(&rank.read(&self.y_weights)?, &weights, ("combined weights", shape));
        Ok(())
    }

    #[track_caller]
    fn run_and_check(&mut self, hosts: &[Range<usize>]) -> Result<()> {
        self.route(1)?;
        self.exchange()?;
        self.check(hosts, 1)
    }
}
