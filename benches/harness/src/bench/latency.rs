//! The round trip of a put with a signal, between rank 0 and the last rank.

use std::time::Duration;

use anyhow::Result;
use warpwire::{Buffer, Communicator, DevComm, Requirements, Stream, Window};
use warpwire_harness_kernels::bench::{block_ping_pong, thread_ping_pong};

use super::placements::{self, PlacedLaunch, Placements, SIGNAL_BYTES, SPREAD_BYTES};
use super::{Bench, Row, compare, random};

pub(super) const SIZES: [usize; 5] = [8, 256, 4 << 10, 64 << 10, 1 << 20];

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let measure = |bytes| {
        let mut game = PingPong::new(bench.comm, bytes)?;
        let us = placements::round_trip(bench, bytes, |rounds| game.play(&bench.stream, rounds))?;
        Ok(Row::new("round_trip", &[("bytes", bytes), ("threads", game.threads)], us, "us"))
    };
    SIZES.into_iter().map(measure).collect()
}

/// A put with a signal that goes back and forth between rank 0 and the last rank.
pub struct PingPong<'a> {
    comm: &'a Communicator,
    devcomm: DevComm,
    message: Buffer<u8>,
    inbox: Window<u8>,
    echo: Window<u8>,
    elapsed_ns: Buffer<u64>,
    /// The threads that make each put.
    threads: usize,
    bytes: usize,
    placements: Placements,
}

impl<'a> PingPong<'a> {
    /// Collective: allocates the buffers and the devcomm for messages of `bytes`.
    pub fn new(comm: &'a Communicator, bytes: usize) -> Result<Self> {
        Ok(Self {
            comm,
            message: comm.buffer(bytes + SPREAD_BYTES)?,
            elapsed_ns: comm.buffer(1)?,
            inbox: comm.window("inbox", bytes + SPREAD_BYTES)?,
            echo: comm.window("echo", bytes + SPREAD_BYTES)?,
            devcomm: comm
                .devcomm(Requirements::new().signals(SPREAD_BYTES / SIGNAL_BYTES).barriers(1))?,
            threads: match comm.gpu() {
                _ if bytes == size_of::<u64>() => 1,
                Some(_) => bytes.div_ceil(16).next_multiple_of(32).min(512),
                None => 32,
            },
            bytes,
            placements: Placements::new(comm),
        })
    }

    /// Collective: sends a new message there and back `rounds` times, and checks it at both ends.
    /// On rank 0 the result is the time of all rounds.
    pub fn play(&mut self, stream: &Stream, rounds: u64) -> Result<Duration> {
        let PlacedLaunch { at, placement, grid } = self.placements.next(self.threads, rounds);
        let Self { comm, devcomm, elapsed_ns, threads, bytes, .. } = &*self;
        let part = || at..at + bytes;
        let (inbox, echo) = (&self.inbox.slice(part())?, &self.echo.slice(part())?);
        let (message, sent) =
            (&self.message.slice(part())?, random(*bytes, at as u64 + placement[1]));
        stream.write(message, &sent)?;
        let call = match threads {
            1 => thread_ping_pong(
                &message.cast()?,
                &inbox.cast()?,
                &echo.cast()?,
                placement,
                rounds,
                elapsed_ns,
            ),
            _ => block_ping_pong(message, inbox, echo, placement, rounds, elapsed_ns),
        };
        devcomm.launch(stream, grid, call)?;
        if comm.rank() == comm.size() - 1 {
            compare("the message", &stream.read(&inbox.local())?, &sent)?;
        }
        if comm.rank() == 0 {
            compare("the echo", &stream.read(&echo.local())?, &sent)?;
        }
        Ok(Duration::from_nanos(stream.read(elapsed_ns)?[0]))
    }
}
