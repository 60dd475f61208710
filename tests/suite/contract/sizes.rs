//! Zero bytes, any alignment, a put to oneself and sizes past 4 GiB are ordinary.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use warpwire::{Grid, Requirements, Result, Window};
use warpwire_suite::support::{THREADS, WIDTHS};
use warpwire_suite::transfers::{self, Transfer};

use crate::common::{Rank, Setup, assert_same, job, on_gpu, patterned, random_bytes};
use crate::routes::Route;

const GIB: usize = 1 << 30;

/// Makes `list`, and checks that each put signalled once.
fn make(
    rank: &Rank,
    memory: &Window<u8>,
    list: &[Transfer],
    width: usize,
    in_order: bool,
) -> Result<()> {
    let call = transfers::transfer([width, in_order.into()], &rank.buffer_from(list)?, memory);
    // One wait can span thousands of transfers, which a crowded machine makes slowly.
    let wanted = Requirements::new().signals(2).barriers(1).timeout(Duration::from_secs(300));
    let devcomm = rank.devcomm(wanted)?;
    rank.launch(&devcomm, call)?;
    let puts_here = list.iter().filter(|one| one.get == 0 && one.peer == rank.rank()).count();
    assert_eq!(rank.settle(&devcomm, 1)?, [puts_here as u64]);
    Ok(())
}

/// Makes `list` on a window of random bytes, and compares all of it with a sequential model.
fn check(
    rank: &Rank,
    len: usize,
    list: &[Transfer],
    widths: &[usize],
    in_order: bool,
) -> Result<()> {
    let mut model: Vec<_> = (0..rank.size()).map(|rank| random_bytes(rank, len)).collect();
    let (memory, before) = (rank.window("memory", len)?, model[rank.rank()].clone());
    for &Transfer { caller, peer, get, to, from, len } in list {
        let (target, source) = if get == 1 { (caller, peer) } else { (peer, caller) };
        let bytes = model[source][from..from + len].to_vec();
        model[target][to..to + len].copy_from_slice(&bytes);
    }
    for &width in widths {
        rank.stream.write(&memory.local(), &before)?;
        make(rank, &memory, list, width, in_order)?;
        assert_same(&rank.read(&memory.local())?, &model[rank.rank()], width);
    }
    Ok(())
}

/// Rank 0's transfers for every pair of offsets and each length, with guard bytes around each
/// target; and the size of their window.
fn at_every_offset(peer: usize, get: usize, lengths: &[usize]) -> (usize, Vec<Transfer>) {
    let room = |len: usize| (len + 32).next_multiple_of(32);
    let (mut end, mut list) = (room(*lengths.iter().max().unwrap()), Vec::new());
    for (to, from) in (0..=17).flat_map(|to| (0..=17).map(move |from| (to, from))) {
        for &len in lengths {
            list.push(Transfer { caller: 0, peer, get, to: end + to, from, len });
            end += room(len);
        }
    }
    (end, list)
}

/// Each transfer with each of `widths`. Across a network that takes the emulator long, so there each
/// width gets a random share of them.
fn check_widths(rank: &Rank, len: usize, list: &[Transfer], widths: &[usize]) -> Result<()> {
    if rank.in_chaos() {
        // Chaos is slow, and changes nothing about how a group copies.
        return check(rank, len, list, &[4], false);
    }
    if on_gpu() || rank.route(rank.next()) == Some(warpwire::Route::Direct) {
        return check(rank, len, list, widths, false);
    }
    let mut list = list.to_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut list);
    let mut shares = list.chunks(list.len().div_ceil(widths.len())).zip(widths);
    shares.try_for_each(|(share, &width)| check(rank, len, share, &[width], false))
}

#[test]
fn an_empty_put_signals_once_even_at_the_very_end() {
    job(2, |rank| {
        for len in [0, 1, 4096, 2 << 20] {
            let empty = |peer, get, at| Transfer { caller: 0, peer, get, to: at, from: at, len: 0 };
            let list = [empty(1, 0, 0), empty(1, 0, len), empty(0, 0, len), empty(1, 1, len)];
            check(rank, len, &list, &[1, THREADS], false)?;
        }
        Ok(())
    });
}

#[test]
fn short_puts_are_exact_at_every_offset() {
    let (len, list) = at_every_offset(1, 0, &Vec::from_iter(0..=65));
    job(2, |rank| check_widths(rank, len, &list, &WIDTHS));
}

#[test]
fn short_gets_are_exact_at_every_offset() {
    let (len, list) = at_every_offset(1, 1, &Vec::from_iter(0..=65));
    job(2, |rank| check_widths(rank, len, &list, &[1, 32]));
}

#[test]
fn long_puts_are_exact_at_every_offset() {
    let (len, list) = at_every_offset(1, 0, &[511, 2048, 17_001]);
    job(2, |rank| check_widths(rank, len, &list, &WIDTHS));
}

/// On the proxy's routes, a put of up to 2,048 bytes leaves in the ring, and one of up to 496 arrives in one.
#[test]
fn puts_are_exact_on_both_sides_of_what_a_ring_carries_inline() {
    let (len, mut list) = at_every_offset(1, 0, &[495, 496, 497, 2047, 2048, 2049]);
    list.retain(|put| put.from < 2 && put.to % 32 < 2);
    job(2, |rank| check(rank, len, &list, &[32, THREADS], false));
}

#[test]
fn a_rank_can_put_to_and_get_from_itself() {
    job(2, |rank| {
        [0, 1].into_iter().try_for_each(|get| {
            let (len, list) = at_every_offset(0, get, &[0, 1, 100, 3000]);
            check(rank, len, &list, &[32], false)
        })
    });
}

#[test]
fn offsets_and_lengths_pass_4_gib() {
    let routes = Setup::any_route().only(&[
        Route::Direct,
        Route::Tcp,
        Route::TcpStaged,
        Route::VerbsSoft,
        Route::GdakiSoft,
    ]);
    routes.each(2, |route, setup| {
        setup.run(2, |rank| {
            let memory = rank.window::<u8>("huge", 5 * GIB)?;
            across_boundaries(rank, &memory)?;
            match route {
                Route::Tcp | Route::VerbsSoft => one_huge_put(rank, &memory.cast()?, true)?,
                Route::GdakiSoft => one_huge_put(rank, &memory.cast()?, !on_gpu())?,
                // The emulator would take a minute to stage it. A GPU does so on the TCP route.
                Route::TcpStaged => {}
                _ => one_huge_put(rank, &memory.cast()?, false)?,
            }
            memory.close()
        });
    });
}

/// Rank 0 puts across each boundary, and then gets what it put.
fn across_boundaries(rank: &Rank, memory: &Window<u8>) -> Result<()> {
    const LEN: usize = 100_003;
    let part = |start: usize, len: usize| memory.local().slice(start..start + len);
    let (low, high, last) = (2 * GIB - 5001, 4 * GIB - 70_000, 5 * GIB - LEN - 1);
    for (from, to) in [(low, high), (high, low), (0, last)] {
        let bytes = random_bytes(to, LEN);
        if rank.rank() == 0 {
            rank.stream.write(&part(from, LEN)?, &bytes)?;
        }
        let put = Transfer { caller: 0, peer: 1, get: 0, to, from, len: LEN };
        make(rank, memory, &[put, Transfer { get: 1, to: GIB, from: to, ..put }], THREADS, true)?;
        let landed = part(if rank.rank() == 0 { GIB } else { to } - 1, LEN + 2)?;
        assert_same(&rank.read(&landed)?, &[&[0], &bytes[..], &[0]].concat(), (from, to));
    }
    Ok(())
}

fn one_huge_put(rank: &Rank, memory: &Window<u32>, in_place: bool) -> Result<()> {
    // A mark in every 64 KiB, the first element and the last among them.
    const STRIDE: usize = 16_381;
    const MARKS: usize = 65_700;
    const LEN: usize = (MARKS - 1) * STRIDE + 1;
    const { assert!(4 * LEN > 4 * GIB) };

    // Unlike a window's, a buffer's unwritten pages cost the emulator no memory when they are read.
    let from = rank.buffer(if rank.rank() == 0 && !in_place { LEN } else { 0 })?;
    let to = memory.slice(8..8 + LEN)?;
    let guards = [memory.local().slice(7..8)?, memory.local().slice(8 + LEN..9 + LEN)?];
    guards.iter().try_for_each(|guard| rank.stream.write(guard, &[rank.rank() as u32]))?;
    let seen = rank.buffer(MARKS)?;
    // The emulator's host has to find a page for every 4 KiB first.
    let devcomm = rank.devcomm(Requirements::new().signals(2).timeout(Duration::from_secs(180)))?;
    devcomm.launch(
        &rank.stream,
        Grid::new(1, 512),
        transfers::put_marked(&to, &from, STRIDE, &seen),
    )?;
    assert_eq!(rank.settle(&devcomm, 1)?, [rank.rank() as u64]);
    if rank.rank() == 1 {
        assert_same(&rank.read(&seen)?, &patterned(0, 0, MARKS), ());
        assert_eq!([rank.read(&guards[0])?, rank.read(&guards[1])?], [[1], [1]]);
    }
    Ok(())
}

const HALF: usize = 20_000;

/// From one half of the window to the other, so that it never overlaps itself.
fn any_transfer() -> impl Strategy<Value = Transfer> {
    let ends = (0..3_usize, 0..3_usize, prop::bool::weighted(0.25), 0..2_usize);
    let bytes = (0..=HALF, 0..=HALF, prop_oneof![0..64_usize, 0..=HALF]);
    (ends, bytes).prop_map(|((caller, peer, get, half), (to, from, len))| Transfer {
        caller,
        peer,
        get: get.into(),
        to: half * HALF + to,
        from: (1 - half) * HALF + from,
        len: len.min(HALF - to.max(from)),
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4,
        max_shrink_iters: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_transfers_match_a_sequential_model(
        list in prop::collection::vec(any_transfer(), 1..40),
        width in prop::sample::select(&WIDTHS[..]),
    ) {
        job(3, |rank| check(rank, 2 * HALF, &list, &[width], true));
    }
}
