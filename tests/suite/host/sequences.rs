//! Calls on one object run in the order in which they were made, across streams, threads and graphs.
//!
//! Rank 0 delays the stream of its first call, so that its second would otherwise overtake that.

use warpwire::{
    Bf16, Buffer, Collectives, Graph, Grid, Moe, MoeFormat, MoeShape, Prefill, ReduceOp,
    Requirements, Result, Rma, Stream, TopK,
};
use warpwire_suite::simt;

use super::on_threads;
use crate::common::{Rank, Setup, assert_same, have_gpu, layer_job};

const LEN: usize = 5000;
const SHAPE: MoeShape = MoeShape { experts: 2, hidden: 16, topk: 1, max_tokens: 1 };

/// Collective: gives a call that holds rank 0's own stream up for a while.
fn delay(rank: &Rank) -> Result<impl Fn() -> Result<()>> {
    let (devcomm, out) = (rank.devcomm(Requirements::new())?, rank.buffer(32)?);
    Ok(move || match rank.rank() {
        0 => devcomm.launch(&rank.stream, Grid::new(1, 32), simt::clock(30_000_000, &out)),
        _ => Ok(()),
    })
}

/// How a call reaches its stream.
#[derive(Clone, Copy, Debug)]
enum Way {
    Eager,
    Graph,
    /// A graph that warpwire sees only while it is captured.
    CallersGraph,
}

impl Way {
    fn capture(self, rank: &Rank, call: impl Fn(&Stream) -> Result<()>) -> Result<Option<Graph>> {
        let stream = rank.stream()?;
        match self {
            Self::Eager => Ok(None),
            Self::Graph => stream.capture(|| call(&stream)).map(Some),
            Self::CallersGraph => {
                // SAFETY: it is a stream of this rank's GPU, and is dropped later.
                let wrapper = unsafe { Stream::from_raw(rank, stream.as_raw().unwrap()) }?;
                stream.capture(|| call(&wrapper)).map(Some)
            }
        }
    }
}

fn check_sums(rank: &Rank, ways: &[Way]) -> Result<()> {
    let (collectives, other, delay) = (Collectives::new(rank)?, rank.stream()?, delay(rank)?);
    let data = [rank.buffer::<u32>(LEN)?, rank.buffer(LEN)?];
    let twice = |stream: &Stream, which: usize| {
        (0..2).try_for_each(|_| {
            collectives.all_reduce(stream, &data[which], &data[which], ReduceOp::Sum)
        })
    };
    for pair in ways.iter().flat_map(|first| ways.iter().map(move |second| [first, second])) {
        let graphs = [0, 1].map(|which| pair[which].capture(rank, |stream| twice(stream, which)));
        let graphs: Vec<_> = graphs.into_iter().collect::<Result<_>>()?;
        rank.stream.write(&data[0], &[1; LEN])?;
        rank.stream.write(&data[1], &[100; LEN])?;
        rank.barrier()?;
        delay()?;
        for (which, stream) in [&rank.stream, &other].into_iter().enumerate() {
            graphs[which]
                .as_ref()
                .map_or_else(|| twice(stream, which), |one| stream.replay(one))?;
        }
        assert_same(&other.read(&data[1])?, &[400; LEN], pair);
        assert_same(&other.read(&data[0])?, &[4; LEN], pair);
        rank.barrier()?;
    }
    Ok(())
}

#[test]
fn collectives_keep_their_order_across_streams_and_graphs() {
    layer_job(2, |rank| check_sums(rank, &[Way::Eager, Way::Graph]));
}

#[test]
fn collectives_keep_their_order_beside_the_callers_graphs() {
    if have_gpu() {
        layer_job(2, |rank| check_sums(rank, &[Way::Eager, Way::Graph, Way::CallersGraph]));
    }
}

#[test]
fn threads_take_turns() {
    Setup::mapped().run(2, |rank| {
        let (comm, collectives) = (&**rank, Collectives::new(rank)?);
        let sums = on_threads(2, |_| {
            let (stream, input) = (comm.stream()?, comm.buffer_from(&[1_u32, 2, 3, 4])?);
            let output = comm.buffer::<u32>(4)?;
            // Each of these is two launches.
            for _ in 0..50 {
                collectives.all_to_all_uneven(&stream, &output, &input, &[2, 2], &[2, 2])?;
            }
            stream.read(&output)
        });
        let half = [[1, 2], [3, 4]][rank.rank()];
        sums.into_iter().try_for_each(|sum| sum.map(|sum| assert_eq!(sum, [half, half].concat())))
    });
}

#[test]
fn messages_keep_their_order_and_hold_up_no_other_direction() {
    layer_job(2, |rank| {
        let (collectives, delay, peer) = (Collectives::new(rank)?, delay(rank)?, rank.next());
        let (other, receiving) = (rank.stream()?, [rank.stream()?, rank.stream()?]);
        let sent = [rank.buffer_from(&[1_u32; LEN])?, rank.buffer_from(&[2; LEN])?];
        let got = [rank.buffer::<u32>(LEN)?, rank.buffer(LEN)?];
        (0..2).try_for_each(|which| collectives.recv(&receiving[which], &got[which], peer))?;
        delay()?;
        collectives.send(&rank.stream, &sent[0], peer)?;
        collectives.send(&other, &sent[1], peer)?;
        assert_same(&receiving[1].read(&got[1])?, &[2; LEN], "the second");
        assert_same(&receiving[0].read(&got[0])?, &[1; LEN], "the first");
        other.synchronize().and_then(|()| rank.barrier())
    });
}

#[test]
fn a_signal_or_a_barrier_follows_the_puts_of_other_streams() {
    layer_job(2, |rank| {
        let (rma, delay, peer) = (Rma::new(rank)?, delay(rank)?, rank.next());
        let (inbox, other, waiting) =
            (rank.window::<u32>("inbox", LEN)?, rank.stream()?, rank.stream()?);
        let [first, second] = [7, 8].map(|value| rank.buffer_from(&[value; LEN]));

        rma.wait_signal(&waiting, [peer], 0, 1)?;
        delay()?;
        rma.put(&rank.stream, peer, &inbox, &first?)?;
        rma.signal(&other, peer, 0)?;
        assert_same(&waiting.read(&inbox.local())?, &[7; LEN], "a signal");
        rank.barrier()?;

        delay()?;
        rma.put(&rank.stream, peer, &inbox, &second?)?;
        rma.barrier(&other)?;
        assert_same(&other.read(&inbox.local())?, &[8; LEN], "a barrier");
        rank.barrier()
    });
}

fn token(rank: &Rank, value: f32) -> Result<Buffer<Bf16>> {
    rank.buffer_from(&[Bf16::from_f32(value); 16])
}

#[test]
fn decode_keeps_its_order() {
    layer_job(2, |rank| {
        let (moe, other, delay) = (Moe::new(rank, SHAPE)?, rank.stream()?, delay(rank)?);
        let (ids, x) =
            (rank.buffer_from(&[rank.next() as i64])?, [token(rank, 1.0)?, token(rank, 2.0)?]);
        let mut batches = [moe.batch(SHAPE, MoeFormat::Bf16)?, moe.batch(SHAPE, MoeFormat::Bf16)?];
        delay()?;
        moe.dispatch(&rank.stream, &x[0], &ids, &mut batches[0])?;
        moe.dispatch(&other, &x[1], &ids, &mut batches[1])?;
        for (batch, x) in batches.iter().zip(&x) {
            assert_eq!(other.read(&batch.rows::<Bf16>()?)?[..16], other.read(x)?);
        }
        rank.barrier()
    });
}

#[test]
fn prefill_keeps_its_order() {
    layer_job(2, |rank| {
        let (prefill, other, delay) = (Prefill::new(rank, SHAPE)?, rank.stream()?, delay(rank)?);
        let (ids, weights) = (rank.buffer_from(&[rank.next() as i64])?, rank.buffer_from(&[1.0])?);
        let received = TopK { ids: &rank.buffer(2)?, weights: &rank.buffer(2)? };
        let (x, rows) =
            ([token(rank, 1.0)?, token(rank, 2.0)?], [token(rank, 0.0)?, token(rank, 0.0)?]);
        let mut routing = prefill.routing()?;
        prefill.route(&other, TopK { ids: &ids, weights: &weights }, received, 1, &mut routing)?;
        delay()?;
        prefill.dispatch(&rank.stream, &routing, 16, &x[0], &rows[0])?;
        prefill.dispatch(&other, &routing, 16, &x[1], &rows[1])?;
        for (rows, x) in rows.iter().zip(&x) {
            assert_eq!(other.read(rows)?, other.read(x)?);
        }
        rank.barrier()
    });
}
