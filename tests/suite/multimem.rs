//! Multicast windows. The emulator models them; ranks that share a GPU get the same results without.

use std::fmt::Debug;

use warpwire::{Bf16, Call, ErrorKind, F16, Grid, Location, Requirements, Result, Window};
use warpwire_device::{SignalCell, Summable};
use warpwire_suite::multimem::{all_reduce, broadcast};

use crate::common::{Rank, Setup, assert_error, assert_same, on_gpu, random_bytes};
use crate::routes::{Route, Routes};

fn direct_team(rank: &Rank) -> Vec<usize> {
    (0..rank.size()).filter(|&peer| rank.route(peer) == Some(warpwire::Route::Direct)).collect()
}

/// Collective: two signals and a window of `len` elements, both with multimem if it is `wanted`.
fn windows<T: warpwire::Pod>(
    rank: &Rank,
    len: usize,
    wanted: bool,
) -> Result<(Window<SignalCell>, Window<T>)> {
    let (cells, data) = (rank.window("cells", 2)?, rank.window("data", len)?);
    if wanted {
        assert_eq!([cells.multimem()?, data.multimem()?, data.multimem()?], [!on_gpu(); 3]);
    }
    Ok((cells, data))
}

/// The values are small integers, so their sums are exact in any order.
fn check_sums<T: Summable + PartialEq + Debug>(
    rank: &Rank,
    wanted: bool,
    from: impl Fn(f32) -> T,
    all_reduce: impl Fn(&Window<T>, &Window<SignalCell>) -> Call,
) -> Result<()> {
    let (team, devcomm) = (direct_team(rank), rank.devcomm(Requirements::new())?);
    let value = |rank: usize, index: usize| ((rank * 7 + index) % 23) as f32 - 11.0;
    let (cells, window) = windows::<T>(rank, 8 + 9600, wanted)?;
    // Whole vectors; a tail after them; and a start between them.
    for (start, len) in [(8, 9600), (0, 12 * 85), (1, 1200), (0, 0)] {
        let data = window.slice(start..start + len)?;
        rank.stream.write(
            &data.local(),
            &Vec::from_iter((0..len).map(|index| from(value(rank.rank(), index)))),
        )?;
        devcomm.launch(&rank.stream, Grid::new(2, 64), all_reduce(&data, &cells))?;
        let sum = |index| from(team.iter().map(|&peer| value(peer, index)).sum());
        assert_same(&rank.read(&data.local())?, &Vec::from_iter((0..len).map(sum)), (start, len));
    }
    rank.barrier()
}

#[test]
fn an_all_reduce_is_right_with_and_without_a_multicast_address() {
    Routes::all(Setup::mapped()).only(&[Route::Direct, Route::Mixed]).each(3, |_, setup| {
        for wanted in [true, false] {
            setup.run(3, |rank| {
                check_sums(rank, wanted, f32::from, |data, cells| all_reduce(data, cells))?;
                check_sums(rank, wanted, F16::from_f32, |data, cells| all_reduce(data, cells))?;
                check_sums(rank, wanted, Bf16::from_f32, |data, cells| all_reduce(data, cells))
            });
        }
    });
}

/// Collective: broadcasts `bytes` into `to`, and says whether that had a multicast address.
fn check_broadcast(
    rank: &Rank,
    (cells, to): &(Window<SignalCell>, Window<u8>),
    bytes: &[u8],
    forget: bool,
) -> Result<bool> {
    let (devcomm, from, seen) =
        (rank.devcomm(Requirements::new())?, rank.buffer_from(bytes)?, rank.buffer(2)?);
    devcomm.launch(
        &rank.stream,
        Grid::new(1, 64),
        broadcast(to, &from, cells, u32::from(forget), &seen),
    )?;
    let seen = rank.read(&seen)?;
    rank.barrier()?;
    assert_same(&rank.read(&to.local())?, bytes, "the broadcast");
    Ok(seen[1] != 0)
}

#[test]
fn a_window_has_its_multicast_address_again_after_a_suspension() {
    Setup::mapped().alone().run(3, |rank| {
        let both = windows(rank, 5003, true)?;
        assert_eq!(check_broadcast(rank, &both, &random_bytes(1, 5003), false)?, !on_gpu());
        both.1.suspend()?;
        assert_error(both.1.multimem(), ErrorKind::Invalid, &["\"data\" is suspended"]);
        both.1.resume()?;
        assert_eq!(check_broadcast(rank, &both, &random_bytes(2, 5003), false)?, !on_gpu());
        Ok(())
    });
}

#[test]
fn where_there_is_none_the_same_kernel_runs() {
    for (name, value) in [("WARPWIRE_MULTIMEM", "off"), ("WARPWIRE_CHAOS", "1")] {
        Setup::mapped().with(|job| job.set(name, value)).run(2, |rank| {
            let both = windows(rank, 100, false)?;
            assert!(
                !both.1.multimem()? && !check_broadcast(rank, &both, &random_bytes(1, 100), false)?
            );
            Ok(())
        });
    }
}

#[test]
fn a_window_that_cannot_have_one_is_refused() {
    Setup::mapped().run(2, |rank| {
        let on_host = Window::<u8>::builder("far").segment(Location::Host, 100).build(rank)?;
        assert_error(on_host.multimem(), ErrorKind::Invalid, &["\"far\" cannot have multimem"]);
        let [a, b] = ["a", "b"].map(|name| rank.window::<u8>(name, 100).unwrap());
        assert_error([&a, &b][rank.rank()].multimem(), ErrorKind::Mismatch, &["window"]);
        Ok(())
    });
}

#[test]
fn the_checker_sees_a_multicast_store_on_each_peer() {
    let run = |forget| {
        Setup::emulated().with(|job| job.check_races()).try_run(2, |rank| {
            let (cells, data) = (rank.window("cells", 1)?, rank.window("data", 64)?);
            assert!(cells.multimem()? && data.multimem()?);
            check_broadcast(rank, &(cells, data), &[7; 64], forget)
        })
    };
    assert_eq!(run(false).unwrap(), [true; 2]);
    assert!(run(true).unwrap_err().to_string().contains("has found a race"));
}
