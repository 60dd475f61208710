//! Runs a closure as a kernel, which only the emulator can.

use warpwire::{Buffer, Grid, Requirements, Window};
use warpwire_device::prelude::*;
use warpwire_device::{Counter, Gin, Signal, SignalCell, Thread};

use super::{NETWORKS, assert_pair};
use crate::common::Rank;
use crate::routes::Route;

/// The elements of each window and buffer.
pub(super) const LEN: usize = 64;

/// What a program has at hand.
#[derive(Clone, Copy)]
pub(super) struct Kit {
    /// Whether to take the step that the racy form leaves out.
    pub(super) right: bool,
    pub(super) rank: usize,
    /// Which launch this is.
    pub(super) launch: usize,
    pub(super) block: Block,
    pub(super) comm: DevComm,
    /// Contexts 0 and 1.
    pub(super) gin: Gin,
    pub(super) other: Gin,
    pub(super) signals: [Signal; 3],
    pub(super) counter: Counter,
    pub(super) a: View<u32>,
    pub(super) b: View<u32>,
    pub(super) cells: View<SignalCell>,
    pub(super) buffer: Span<u32>,
}

pub(super) type Program = fn(Kit) -> Result<()>;

impl Kit {
    pub(super) fn peer(self, rank: usize) -> Peer {
        self.comm.world().peer(rank).unwrap()
    }

    pub(super) fn warp(self) -> usize {
        self.block.warp().index()
    }

    pub(super) fn thread(self) -> Thread {
        self.block.thread()
    }

    /// The calling thread's block, and its index there.
    pub(super) fn place(self) -> (usize, usize) {
        (self.block.index(), self.block.thread_rank())
    }

    #[track_caller]
    pub(super) fn barrier(self) -> Result<()> {
        self.comm.barrier(self.block, self.comm.world(), self.block.index())?.sync()
    }

    /// The block puts its buffer into `to`, on context 0.
    #[track_caller]
    pub(super) fn send(
        self,
        rank: usize,
        to: View<u32>,
        then: impl warpwire_device::Notify,
    ) -> Result<()> {
        self.gin.put(self.block, self.peer(rank), to, self.buffer.slice(..to.len()), then)
    }

    #[track_caller]
    pub(super) fn signal(self, rank: usize, signal: usize) -> Result<()> {
        self.gin.signal(self.block, self.peer(rank), self.signals[signal].add(1))
    }

    #[track_caller]
    pub(super) fn wait(self, signal: usize, least: u64) -> Result<()> {
        self.gin.wait(self.block, self.signals[signal], least)
    }

    /// Polls `word` on the calling thread until it is `value`.
    #[track_caller]
    pub(super) fn poll(
        self,
        word: warpwire_device::Atomic<u32>,
        value: u32,
        order: Ordering,
    ) -> Result<()> {
        self.comm.wait_until("polling", || (word.load(order) == value).then_some(()))
    }
}

/// Each thread of `coop` loads its share.
#[track_caller]
pub(super) fn read(coop: impl Coop, span: Span<u32>) -> Result<()> {
    for index in coop.each(span.len()) {
        span.load(index);
    }
    Ok(())
}

#[track_caller]
pub(super) fn write(coop: impl Coop, span: Span<u32>) -> Result<()> {
    for index in coop.each(span.len()) {
        span.store(index, 7);
    }
    Ok(())
}

/// # Safety
/// `program` is the address of a [`Program`].
#[kernel(max_threads = 64, emulator_only)]
unsafe fn run(
    block: Block,
    comm: DevComm,
    program: usize,
    choices: [usize; 2],
    a: View<u32>,
    b: View<u32>,
    cells: View<SignalCell>,
    buffer: Span<u32>,
) -> Result<()> {
    // SAFETY: the caller guarantees that.
    let program = unsafe { std::mem::transmute::<*const (), Program>(program as *const ()) };
    program(Kit {
        right: choices[0] != 0,
        rank: comm.world().me().rank(),
        launch: choices[1],
        block,
        comm,
        gin: comm.gin(0)?,
        other: comm.gin(1)?,
        signals: [comm.signal(0)?, comm.signal(1)?, comm.signal(2)?],
        counter: comm.counter(0)?,
        a,
        b,
        cells,
        buffer,
    })
}

/// One rank's arguments.
#[derive(Clone)]
pub(super) struct Arguments {
    pub(super) devcomm: warpwire::DevComm,
    pub(super) a: Window<u32>,
    pub(super) b: Window<u32>,
    pub(super) cells: Window<SignalCell>,
    pub(super) buffer: Buffer<u32>,
}

impl Arguments {
    pub(super) fn new(rank: &Rank) -> warpwire::Result<Self> {
        Ok(Self {
            devcomm: rank.devcomm(
                Requirements::new().contexts(2).signals(3).counters(1).barriers(2).remote_atomics(),
            )?,
            a: rank.window("a", LEN)?,
            b: rank.window("b", LEN)?,
            cells: rank.window("cells", 2)?,
            buffer: rank.buffer(LEN)?,
        })
    }

    /// Blocks have two warps.
    #[track_caller]
    pub(super) fn launch(
        &self,
        stream: &warpwire::Stream,
        (blocks, launch, right): (usize, usize, bool),
        program: Program,
    ) -> warpwire::Result<()> {
        let Self { devcomm, a, b, cells, buffer } = self;
        // SAFETY: it is such an address.
        let call = unsafe { run(program as usize, [right.into(), launch], a, b, cells, buffer) };
        devcomm.launch(stream, Grid::new(blocks, 64).shared_bytes(1024), call)
    }
}

/// How a program is run.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) ranks: usize,
    pub(super) blocks: usize,
    pub(super) launches: usize,
    /// Beside the direct one.
    pub(super) routes: &'static [Route],
}

pub(super) const TWO: Shape = Shape { ranks: 2, blocks: 1, launches: 1, routes: NETWORKS };
pub(super) const THREE: Shape = Shape { ranks: 3, ..TWO };
pub(super) const MAPPED: Shape = Shape { routes: &[Route::Chaos], ..TWO };
pub(super) const ALONE: Shape = Shape { ranks: 1, routes: &[], ..TWO };

#[track_caller]
pub(super) fn pair(shape: Shape, words: &[&str], program: Program) {
    let file = std::panic::Location::caller().file();
    assert_pair(shape.ranks, shape.routes, &[words, &[file]].concat(), |rank, right| {
        let arguments = Arguments::new(rank)?;
        for launch in 0..shape.launches {
            arguments.launch(&rank.stream, (shape.blocks, launch, right), program)?;
        }
        rank.stream.synchronize()?;
        rank.barrier()
    });
}
