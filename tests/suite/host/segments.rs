//! Windows of several segments, on the device and on the host.

use std::ops::Range;

use cudarc::driver::{CudaContext, sys};
use warpwire::Location::{Device, Host};
use warpwire::{ErrorKind, Grid, Location, Requirements, Result, Rma, Stream, Window};
use warpwire_device::SignalCell;
use warpwire_suite::script;

use crate::common::{Rank, Setup, assert_error, assert_same, gpu_job, job, random_bytes};

pub(super) const PAGE: usize = 2 << 20;

fn layout(window: &Window<u8>) -> Vec<(Range<usize>, Location)> {
    window.segments().into_iter().map(|segment| (segment.bytes, segment.location)).collect()
}

/// Collective: each rank puts to the next and gets from it across the byte `boundary`, with both
/// sides of each transfer in the window. It overwrites the 200,000 bytes around there.
pub(super) fn check_crossing(
    rank: &Rank,
    rma: &Rma,
    [window, other]: [&Window<u8>; 2],
    boundary: usize,
) -> Result<()> {
    const REACH: usize = 100_000;
    let around = boundary - REACH..boundary + REACH;
    let (window, other) = (window.slice(around.clone())?, other.slice(around)?);
    let (stream, data) = (&rank.stream, |rank| random_bytes(rank + boundary, 2 * REACH));
    stream.write(&other.local(), &data(rank.rank()))?;
    // One value, a put by one block, and one by several.
    for (before, after) in [(3, 4), (4097, 1001), (REACH - 7, REACH - 9)] {
        let (to, from) = (REACH - before..REACH + after, REACH - before - 2..REACH + after - 2);
        for gets in [false, true] {
            stream.write(&window.local(), &vec![0xee; 2 * REACH])?;
            rma.barrier(stream)?;
            let (target, source) = (window.slice(to.clone())?, other.slice(from.clone())?);
            if gets {
                rma.get(stream, rank.next(), &target, &source)?;
                rma.barrier(stream)?;
            } else {
                rma.put_signal(stream, rank.next(), &target, &source, 0)?;
                rma.wait_signal(stream, [rank.previous()], 0, 1)?;
            }
            let (mut expected, sender) =
                (vec![0xee; 2 * REACH], if gets { rank.next() } else { rank.previous() });
            expected[to.clone()].copy_from_slice(&data(sender)[from.clone()]);
            assert_same(&rank.read(&window.local())?, &expected, (boundary, before, gets));
        }
    }
    Ok(())
}

#[test]
fn transfers_across_segment_boundaries_are_exact() {
    job(2, |rank| {
        let elastic = Window::builder("elastic").segment(Device, PAGE).segment(Host, PAGE);
        let elastic = elastic.segment(Device, PAGE).build(rank)?;
        // The ranks lay this one out differently.
        let mut other = Window::builder("other").segment(Device, PAGE * (1 + rank.rank()));
        other = other.segment([Device, Host][rank.rank()], PAGE * (2 - rank.rank()));
        let (other, rma) = (other.build(rank)?, Rma::new(rank)?);
        check_crossing(rank, &rma, [&elastic, &other], PAGE)?;
        check_crossing(rank, &rma, [&other, &elastic], 2 * PAGE)
    });
}

#[test]
fn a_window_says_where_its_elements_lie_and_copies_cross_its_segments() {
    Setup::mapped().run(1, |rank| {
        let (len, builder) = (2 * PAGE + 10, Window::<u8>::builder("elastic"));
        let window = builder.segment(Device, 10).segment(Host, 2 * PAGE).build(rank)?;
        assert_eq!(layout(&window), [(0..PAGE, Device), (PAGE..len, Host)]);
        assert_eq!(layout(&window.slice(PAGE - 1..PAGE + 2)?), [(0..1, Device), (1..3, Host)]);
        assert_eq!(layout(&window.slice(PAGE..PAGE)?), []);
        assert_same(&rank.read(&window.local())?, &vec![0; len], "a new window");
        let usage = rank.window_memory();
        assert!(usage.device == PAGE && (len - PAGE..=2 * PAGE).contains(&usage.host), "{usage:?}");

        let (data, back) = (random_bytes(0, len), rank.buffer(len)?);
        rank.stream.copy(&window.local(), &rank.buffer_from(&data)?)?;
        rank.stream.copy(&back, &window.local())?;
        assert_same(&rank.read(&back)?, &data, "two copies");
        Ok(())
    });
}

#[test]
fn bad_segments_are_refused_on_all_ranks() {
    Setup::mapped().run(2, |rank| {
        let builder = || Window::<u64>::builder("bad");
        let many = (0..65).fold(builder(), |builder, _| builder.segment(Device, 1));
        assert_error(many.build(rank), ErrorKind::Invalid, &["at most 64 segments, not 65"]);
        let huge = builder().segment(Device, usize::MAX).segment(Host, 2).build(rank);
        assert_error(huge, ErrorKind::Invalid, &["exceed the address space"]);
        let huge = builder().segment(Host, 1 << 42).build(rank);
        assert_error(huge, ErrorKind::Invalid, &["this machine has"]);
        let odd = builder().segment(Device, 1).segment(Host, rank.rank()).build(rank);
        assert_error(odd, ErrorKind::Mismatch, &["the length", "rank 1 gave 2"]);
        assert!(builder().build(rank)?.is_empty());
        Ok(())
    });
}

#[test]
fn set_up_is_refused_during_a_capture_and_strands_no_peer() {
    job(2, |rank| {
        let (window, cell) = (rank.window::<u8>("early", 1)?, rank.buffer_from(&[7])?);
        let attempts = || {
            let kind = [ErrorKind::Invalid, ErrorKind::PeerFailed][rank.rank()];
            let words = ["during a graph capture"];
            assert_error(rank.window::<u8>("late", 1), kind, &words);
            assert_error(rank.devcomm(Requirements::new()), kind, &words);
            assert_error(Rma::new(rank), kind, &words);
            assert_error(window.suspend(), kind, &words);
            rank.stream.copy(&window.local(), &cell)
        };
        match rank.rank() {
            0 => rank.stream.replay(&rank.stream.capture(attempts)?)?,
            _ => attempts()?,
        }
        assert_eq!(rank.read(&window.local())?, [7]);
        rank.window::<u8>("later", 1).map(drop)
    });
}

#[test]
fn no_call_spoils_a_capture_of_an_unknown_stream() {
    gpu_job(1, |rank| {
        let _current = CudaContext::new(0).unwrap();
        let (mut stream, mut graph) = (std::ptr::null_mut(), std::ptr::null_mut());
        let strictest = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the context is current, and the stream and the graph are this test's.
        let window = unsafe {
            let apart = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            sys::cuStreamCreate(&raw mut stream, apart).result().unwrap();
            sys::cuStreamBeginCapture_v2(stream, strictest).result().unwrap();
            let window = rank.window::<u8>("meanwhile", 1);
            let meanwhile = || {
                // The second wrapper's end asks whether the first one's work is over.
                for _ in 0..2 {
                    Stream::from_raw(rank, rank.stream.as_raw().unwrap())?.synchronize()?;
                }
                rank.stream()?.read(&rank.buffer_from(&[7])?)
            };
            let read = meanwhile();
            sys::cuStreamEndCapture(stream, &raw mut graph).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
            sys::cuStreamDestroy_v2(stream).result().unwrap();
            assert_eq!(read?, [7]);
            window?
        };
        assert_eq!(rank.read(&window.local())?, [0]);
        Ok(())
    });
}

#[test]
fn signals_in_a_host_segment_are_refused() {
    job(1, |rank| {
        let (count, devcomm) = (PAGE / size_of::<SignalCell>(), rank.devcomm(Requirements::new())?);
        let cells = Window::builder("cells").segment(Device, count).segment(Host, 1).build(rank)?;
        let (none, memory) = (rank.buffer(0)?, rank.window("memory", 0)?);
        let run = |cells: &Window<SignalCell>| {
            let call = script::play(&rank.buffer(0)?, &memory, cells, &none, &rank.buffer(0)?);
            devcomm.launch(&rank.stream, Grid::new(1, 128).shared_bytes(48 << 10), call)
        };
        assert_error(run(&cells), ErrorKind::Invalid, &["\"cells\" lie in a host segment"]);
        run(&cells.slice(..count)?).and_then(|()| rank.stream.synchronize())
    });
}
