//! The round trip of a put with a signal, between rank 0 and the last rank.

use std::time::Duration;

use anyhow::Result;
use warpwire::{Buffer, Communicator, DevComm, Grid, Requirements, Stream, Window};
use warpwire_kernels::cli::bench::{block_ping_pong, thread_ping_pong};

use super::{Bench, Row, compare, random};

const SIZES: [usize; 4] = [8, 256, 4 << 10, 64 << 10];

/// On an H100 the round trip varies by a quarter of a microsecond with where in L2 the signals lie,
/// so launches take turns on this many pairs of them, this far apart.
const COURTS: usize = 21;
const SIGNALS_APART: usize = 1154;

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let measure = |bytes| {
        let (mut game, rounds) = (PingPong::new(bench.comm, bytes)?, bench.rounds());
        let label = format!("latency, {bytes} B");
        let seconds = bench.median(label, || game.play(&bench.stream, rounds))? / rounds as f64;
        let parameters = [("bytes", bytes), ("threads", game.threads)];
        Ok(Row::new("round_trip", &parameters, seconds * 1e6, "us"))
    };
    SIZES.into_iter().map(measure).collect()
}

pub(crate) struct PingPong<'a> {
    comm: &'a Communicator,
    devcomm: DevComm,
    message: Buffer<u8>,
    inbox: Window<u8>,
    echo: Window<u8>,
    elapsed_ns: Buffer<u64>,
    /// The threads that make each put.
    threads: usize,
    launches: usize,
    played: [u64; COURTS],
}

impl<'a> PingPong<'a> {
    /// Collective.
    pub(crate) fn new(comm: &'a Communicator, bytes: usize) -> Result<Self> {
        Ok(Self {
            comm,
            message: comm.buffer(bytes)?,
            elapsed_ns: comm.buffer(1)?,
            inbox: comm.window("inbox", bytes)?,
            echo: comm.window("echo", bytes)?,
            devcomm: comm
                .devcomm(Requirements::new().signals(COURTS * SIGNALS_APART).barriers(1))?,
            threads: match comm.gpu() {
                _ if bytes == size_of::<u64>() => 1,
                Some(_) => bytes.div_ceil(16).next_multiple_of(32).min(512),
                None => 32,
            },
            launches: 0,
            played: [0; COURTS],
        })
    }

    /// Collective: sends a new message there and back `rounds` times, and checks it at both ends.
    /// On rank 0 the result is the time of all rounds.
    pub(crate) fn play(&mut self, stream: &Stream, rounds: u64) -> Result<Duration> {
        let Self { comm, devcomm, message, inbox, echo, elapsed_ns, threads, launches, played } =
            &*self;
        let turn = launches % COURTS;
        let court = [(turn * SIGNALS_APART) as u64, played[turn]];
        let sent = random(message.len(), *launches as u64);
        stream.write(message, &sent)?;
        let call = match threads {
            1 => thread_ping_pong(
                &message.cast()?,
                &inbox.cast()?,
                &echo.cast()?,
                court,
                rounds,
                elapsed_ns,
            ),
            _ => block_ping_pong(message, inbox, echo, court, rounds, elapsed_ns),
        };
        devcomm.launch(stream, Grid::new(1, threads.next_multiple_of(32)), call)?;
        if comm.rank() == comm.size() - 1 {
            compare("the message", &stream.read(&inbox.local())?, &sent)?;
        }
        if comm.rank() == 0 {
            compare("the echo", &stream.read(&echo.local())?, &sent)?;
        }
        let elapsed = Duration::from_nanos(stream.read(elapsed_ns)?[0]);
        self.played[turn] += rounds;
        self.launches += 1;
        Ok(elapsed)
    }
}
