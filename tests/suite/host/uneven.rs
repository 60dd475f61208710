//! Windows whose size differs by rank.

use warpwire::{ErrorKind, Location, Requirements, Result, Rma, Window};
use warpwire_suite::ordering;
use warpwire_suite::uneven::{GET, MEASURE, PUT, PUT_VALUE, reach};

use crate::common::{Rank, assert_error, assert_same, job, patterned, place};

/// The last has pages that the others lack.
const LENS: [usize; 3] = [100, 0, 600_000];

fn uneven(rank: &Rank) -> Result<Window<u32>> {
    Window::builder("uneven").segment(Location::Device, LENS[rank.rank()]).uneven().build(rank)
}

#[test]
fn transfers_reach_the_end_of_each_ranks_own_part() {
    job(3, |rank| {
        let (window, rma, stream) = (uneven(rank)?, Rma::new(rank)?, &rank.stream);
        assert_eq!((window.len(), window.local().len()), (LENS[2], LENS[rank.rank()]));
        let tail = window.slice(90..)?;
        let lens = [0, 1, 2, 3].map(|peer| tail.len_on(peer));
        assert_eq!(lens, [Some(10), Some(0), Some(LENS[2] - 90), None]);

        let (devcomm, lens) = (rank.devcomm(Requirements::new())?, rank.buffer(4)?);
        rank.launch(&devcomm, reach([MEASURE, rank.next(), 5, 25], &tail, &lens))?;
        let (theirs, ours) = ([5, 0, 20][rank.next()], [5, 0, 20][rank.rank()]);
        assert_eq!(rank.read(&lens)?, [20, theirs, ours, theirs]);

        // The rank that has nothing fills the others' ends, and gets them back.
        let end = |peer: usize| window.slice(LENS[peer] - 50..LENS[peer]);
        let (sent, back) = (rank.buffer_from(&patterned(1, 0, 50))?, rank.buffer(100)?);
        if rank.rank() == 1 {
            rma.put(stream, 0, &end(0)?, &sent)?;
            rma.put(stream, 2, &end(2)?, &sent)?;
        }
        rma.barrier(stream)?;
        rma.barrier(stream)?;
        rma.get(stream, 0, &back.slice(..50)?, &end(0)?)?;
        rma.get(stream, 2, &back.slice(50..)?, &end(2)?)?;
        assert_same(&rank.read(&back)?, &patterned(1, 0, 50).repeat(2), ());
        rank.barrier()
    });
}

#[test]
fn nothing_reaches_past_a_ranks_own_part() {
    job(3, |rank| {
        let (window, rma, stream) = (uneven(rank)?, Rma::new(rank)?, &rank.stream);
        let (past, four) = (window.slice(97..101)?, rank.buffer_from(&[1, 2, 3, 4])?);
        let words =
            "bytes 388..404 of window \"uneven\" are out of bounds on rank 0, which has 400";
        assert_error(rma.put(stream, 0, &past, &four), ErrorKind::Invalid, &[words]);
        assert_error(rma.get(stream, 0, &four, &past), ErrorKind::Invalid, &[words]);
        if rank.rank() == 0 {
            assert_error(rma.get(stream, 2, &past, &past), ErrorKind::Invalid, &[words]);
        }
        let (devcomm, call) =
            (rank.devcomm(Requirements::new())?, ordering::reuse_after_flush(&past, &past));
        assert_error(rank.launch(&devcomm, call), ErrorKind::Invalid, &[words, "UnevenView"]);

        for (caller, order, marker, words) in [
            (2, [PUT, 0, 97, 101], "put", "bytes 388..404 of a window are out of bounds on rank 0"),
            (2, [PUT_VALUE, 1, 0, 1], "value", "on rank 1, which has 0"),
            (2, [GET, 0, 590_000, 590_004], "get", "on rank 0, which has 400"),
            (0, [GET, 2, 97, 101], "get", "a get's source has 4 elements and its target 3"),
        ] {
            let devcomm = rank.devcomm(Requirements::new())?;
            if rank.rank() == caller {
                let outcome = rank.run(&devcomm, reach(order, &window, &four));
                assert_error(outcome, ErrorKind::Kernel, &[&place!("uneven.rs", marker), words]);
            }
        }
        rma.barrier(stream)?;
        assert_same(&rank.read(&window.local())?, &vec![0; LENS[rank.rank()]], ());

        let builder = Window::<u8>::builder("half-hearted");
        let half = if rank.rank() == 1 { builder.uneven() } else { builder }.build(rank);
        assert_error(half, ErrorKind::Mismatch, &["rank 1 gave uneven lengths"]);
        Ok(())
    });
}
