//! What the hardware takes for the least that a route has to do, without the library.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use warpwire::Requirements;
use warpwire_harness_kernels::bench::flag_ping_pong;

use super::latency::SIZES;
use super::placements::{self, PlacedLaunch, Placements, SIGNAL_BYTES, SPREAD_BYTES};
use super::{Bench, Row, compare, random};
use crate::timing::{self, flying_start};

/// A flag between two kernels, in the places where the round trip's signals would lie.
pub(super) fn direct(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let Bench { comm, stream, .. } = bench;
    let flags = comm.window::<u8>("flags", SPREAD_BYTES)?;
    let (devcomm, elapsed_ns) = (comm.devcomm(Requirements::new().barriers(1))?, comm.buffer(1)?);
    let mut placements = Placements::new(comm);
    let us = placements::round_trip(bench, size_of::<u64>(), |rounds| {
        let PlacedLaunch { at, placement, grid } = placements.next(1, rounds);
        let flags = flags.slice(at..at + SIGNAL_BYTES + size_of::<u64>())?.cast()?;
        devcomm.launch(stream, grid, flag_ping_pong(&flags, placement, rounds, &elapsed_ns))?;
        Ok(Duration::from_nanos(stream.read(&elapsed_ns)?[0]))
    })?;
    Ok(vec![
        Row::new("flag_round_trip", &[], us, "us"),
        Row::new("flag_one_way", &[], us / 2.0, "us"),
    ])
}

/// Only rank 0 measures: a socket between two of its threads, and a copy from its device to the host.
pub(super) fn network(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if bench.comm.rank() == 0 {
        bench.progress.set_message("floor, a socket");
        for bytes in SIZES {
            let seconds =
                socket_round_trip(bench, bytes).context("cannot use a socket on loopback")?;
            rows.push(Row::new("socket_round_trip", &[("bytes", bytes)], seconds * 1e6, "us"));
        }
        rows.push(host_copy(bench)?);
    }
    bench.comm.barrier()?;
    Ok(rows)
}

fn host_copy(bench: &Bench<'_>) -> Result<Row> {
    let Bench { comm, stream, iters, .. } = bench;
    let data = random::<u8>(if comm.gpu().is_some() { 64 << 20 } else { 4 << 20 }, 0);
    let (source, target) = (comm.buffer_from(&data)?, comm.host_buffer(data.len())?);
    let seconds =
        timing::median(*iters, || Ok(flying_start(stream, || stream.copy(&target, &source))?))?;
    compare("the copy", &stream.read(&target)?, &data)?;
    let gb_per_s = data.len() as f64 / seconds / 1e9;
    Ok(Row::new("host_copy", &[("total_bytes", data.len())], gb_per_s, "GB/s"))
}

fn socket_round_trip(bench: &Bench<'_>, bytes: usize) -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let timeout = bench.comm.timeout();
    let mut near = Polled::new(TcpStream::connect(listener.local_addr()?)?, timeout)?;
    let mut far = Polled::new(listener.accept()?.0, timeout)?;
    let rounds = ((1 << 20) / bytes).clamp(2, bench.rounds() as usize / 5);
    std::thread::scope(|scope| {
        // It ends when `near` is closed.
        scope.spawn(move || {
            let mut message = vec![0; bytes];
            while far.read_exact(&mut message).and_then(|()| far.write_all(&message)).is_ok() {}
        });
        let (mut echo, mut samples) = (vec![0; bytes], 0);
        let seconds = timing::median(bench.iters, move || {
            samples += 1;
            let (sent, began) = (random(bytes, samples), Instant::now());
            for _ in 0..rounds {
                near.write_all(&sent).and_then(|()| near.read_exact(&mut echo))?;
            }
            let elapsed = began.elapsed();
            compare("the echo", &echo, &sent).map(|()| elapsed)
        });
        Ok(seconds? / rounds as f64)
    })
}

/// A socket that polls as the proxy does, and so never waits to be woken.
struct Polled {
    socket: TcpStream,
    timeout: Duration,
}

impl Polled {
    fn new(socket: TcpStream, timeout: Duration) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, timeout })
    }

    fn poll(&self, mut call: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let began = Instant::now();
        while began.elapsed() < self.timeout {
            match call(&self.socket) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
                outcome => return outcome,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Read for Polled {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.poll(|mut socket| socket.read(bytes))
    }
}

impl Write for Polled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.poll(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
