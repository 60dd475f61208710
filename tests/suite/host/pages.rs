//! Puts and gets of lists of pages.

use warpwire::{ErrorKind, Pages, Result, Rma};

use crate::common::{Rank, Setup, assert_error, assert_same, layer_job, random_bytes};

/// `count` different pages of `pool`.
fn scattered(seed: u64, pool: usize, count: usize) -> Vec<u64> {
    let mut pages = Vec::from_iter(0..pool as u64);
    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
    pages[..count].to_vec()
}

/// Zeroed memory as long as `source`, after the transfer.
fn moved(source: &[u8], len: usize, to: &[u64], from: &[u64]) -> Vec<u8> {
    let mut target = vec![0; source.len()];
    for (&to, &from) in to.iter().zip(from) {
        target[to as usize * len..][..len].copy_from_slice(&source[from as usize * len..][..len]);
    }
    target
}

#[test]
fn only_the_listed_pages_move_between_windows_and_buffers() {
    // Nothing; single threads; warps; one page over several blocks; pages that TCP stripes.
    layer_job(2, |rank| {
        check_pages(rank, &[(8, 0), (3, 20), (1001, 5), (70_001, 1), (32_768, 10)])
    });
    // More than a block holds of a list.
    Setup::mapped().run(2, |rank| check_pages(rank, &[(3, 2100)]));
}

/// Moves pages in every way, for each length and number of them in `cases`.
fn check_pages(rank: &Rank, cases: &[(usize, usize)]) -> Result<()> {
    const ROOM: usize = 12 * 32_768;
    let (rma, stream, peer) = (Rma::new(rank)?, &rank.stream, rank.next());
    let (source, inbox) = (rank.window::<u8>("source", ROOM)?, rank.window("inbox", ROOM)?);
    let (zeroes, theirs) = (rank.buffer(ROOM)?, random_bytes(peer, ROOM));
    stream.write(&source.local(), &random_bytes(rank.rank(), ROOM))?;
    for (len, count) in cases.iter().copied() {
        let [to, from] = [1, 2].map(|seed| scattered(seed, ROOM / len, count));
        let expected = moved(&theirs, len, &to, &from);
        let lists = [rank.buffer_from(&to)?, rank.buffer_from(&from)?];
        let on_host = Pages::new(len, &to, &from);
        let on_device = Pages::on_device(len, &lists[0], &lists[1]);
        for way in 0..4 {
            stream.copy(&inbox.local(), &zeroes)?;
            rma.barrier(stream)?;
            match way {
                0 => rma.put_pages(stream, peer, &inbox, &source, on_host, Some(3))?,
                1 => rma.put_pages(stream, peer, &inbox, &source.local(), on_device, Some(3))?,
                2 => rma.get_pages(stream, peer, &inbox, &source, on_device)?,
                _ => rma.get_pages(stream, peer, &inbox.local(), &source, on_host)?,
            }
            rma.wait_signal(stream, [peer], 3, u64::from(way < 2))?;
            assert_same(&rank.read(&inbox.local())?, &expected, (len, count, way));
        }
    }
    rank.barrier()
}

#[test]
fn lists_outlast_later_calls_in_a_queue_and_in_a_graph() {
    const PAGES: u64 = 12;
    Setup::mapped().run(2, |rank| {
        let (rma, stream, peer) = (Rma::new(rank)?, &rank.stream, rank.next());
        let (source, got) = (rank.window::<u64>("source", PAGES as usize)?, rank.buffer(13)?);
        stream.write(&source.local(), &Vec::from_iter(100..100 + PAGES))?;
        let get =
            |to, from| rma.get_pages(stream, peer, &got, &source, Pages::new(1, &[to], &[from]));
        let graph = stream.capture(|| get(PAGES, 5))?;
        for round in 0..2 {
            // None of rank 0's gets starts before it has enqueued them all.
            if rank.rank() == 1 {
                rank.barrier()?;
            }
            rma.barrier(stream)?;
            (0..PAGES).try_for_each(|page| get(page, (page + round) % PAGES))?;
            stream.replay(&graph)?;
            if rank.rank() == 0 {
                rank.barrier()?;
            }
            let expected = (0..PAGES).map(|page| 100 + (page + round) % PAGES).chain([105]);
            assert_eq!(rank.read(&got)?, Vec::from_iter(expected));
        }
        rank.barrier()
    });
}

#[test]
fn a_bad_list_is_refused_on_the_host_and_is_a_fault_on_the_device() {
    Setup::mapped().run(1, |rank| {
        let (rma, stream) = (Rma::new(rank)?, &rank.stream);
        let (window, buffer) = (rank.window::<u32>("pool", 17)?, rank.buffer(8)?);
        let refused = |pages, words| {
            let outcome = rma.get_pages(stream, 0, &buffer, &window, pages);
            assert_error(outcome, ErrorKind::Invalid, &[words]);
        };
        refused(Pages::new(4, &[2], &[0]), "page 2 is out of range: the target has 2");
        refused(Pages::new(4, &[0], &[4]), "page 4 is out of range: the source has 4");
        refused(Pages::new(4, &[1, 1], &[0, 2]), "page 1 of the target is listed twice");
        refused(Pages::new(4, &[1], &[]), "0 pages of the source are listed, and 1");
        refused(Pages::new(0, &[], &[]), "at least one element");
        rma.check()?;
        let (to, from) = (rank.buffer_from(&[0])?, rank.buffer_from(&[1 << 60])?);
        rma.get_pages(stream, 0, &buffer, &window, Pages::on_device(4, &to, &from))?;
        assert_error(stream.synchronize(), ErrorKind::Kernel, &["`get_pages`", "out of bounds"]);
        Ok(())
    });
}
