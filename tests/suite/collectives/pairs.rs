//! Sends and receives.

use warpwire::{Algorithm, Buffer, Collectives, Result, Transfer};

use super::cramped;
use crate::common::{Rank, Setup, assert_same, layer_job, patterned, random_bytes};

/// One batch in a shuffled order, with a message of `words` between every two ranks and to itself.
pub(super) fn everyone_to_everyone(
    rank: &Rank,
    collectives: &Collectives,
    words: usize,
) -> Result<()> {
    let (me, ranks) = (rank.rank(), rank.size());
    let inbox = rank.buffer::<u32>(ranks * words)?;
    let mut transfers = Vec::new();
    for peer in 0..ranks {
        transfers.push(Transfer::send(&rank.buffer_from(&patterned(me, peer, words))?, peer));
        transfers.push(Transfer::recv(&inbox.slice(peer * words..(peer + 1) * words)?, peer));
    }
    fastrand::Rng::with_seed(me as u64).shuffle(&mut transfers);
    collectives.batch(&rank.stream, &transfers)?;
    let expected: Vec<_> = (0..ranks).flat_map(|from| patterned(from, me, words)).collect();
    assert_same(&rank.read(&inbox)?, &expected, me);
    Ok(())
}

#[test]
fn a_batch_runs_in_any_order() {
    layer_job(3, |rank| everyone_to_everyone(rank, &cramped(rank, Algorithm::OneHop)?, 3000));
}

#[test]
fn messages_of_any_size_arrive_in_order_and_leave_the_others_out() {
    const SIZES: [usize; 9] = [0, 1, 511, 512, 513, 0, 9001, 7, 4096];
    layer_job(3, |rank| {
        let collectives = cramped(rank, Algorithm::OneHop)?;
        let buffers = SIZES.map(|size| rank.buffer::<u8>(size + 6).unwrap());
        let message = |buffer: &Buffer<u8>| buffer.slice(3..buffer.len() - 3);
        if rank.rank() == 2 {
            let sends = SIZES.map(|size| rank.buffer_from(&random_bytes(size, size)).unwrap());
            collectives
                .batch(&rank.stream, &sends.each_ref().map(|data| Transfer::send(data, 0)))?;
        } else if rank.rank() == 0 {
            buffers.iter().try_for_each(|one| collectives.recv(&rank.stream, &message(one)?, 2))?;
            for (buffer, size) in buffers.iter().zip(SIZES) {
                let expected = [vec![0; 3], random_bytes(size, size), vec![0; 3]].concat();
                assert_same(&rank.read(buffer)?, &expected, size);
            }
        }
        rank.stream.synchronize()
    });
}

#[test]
fn a_short_message_waits_for_its_receiver_through_a_collective() {
    layer_job(2, |rank| {
        let (collectives, me, stream) = (Collectives::new(rank)?, rank.rank() as u32, &rank.stream);
        let (sent, received) = (rank.buffer_from(&[me + 7])?, rank.buffer::<u32>(1)?);
        collectives.send(stream, &sent, rank.next())?;
        collectives.broadcast(stream, &sent, 0)?;
        collectives.recv(stream, &received, rank.next())?;
        assert_eq!([rank.read(&sent)?, rank.read(&received)?], [[7], [8 - me]]);
        Ok(())
    });
}

/// Rank 1's send can end only after its receive, in the same batch, has.
#[test]
fn no_transfer_of_a_batch_waits_for_another() {
    Setup::mapped().run(3, |rank| {
        let (collectives, stream) = (cramped(rank, Algorithm::OneHop)?, &rank.stream);
        let own = rank.buffer_from(&patterned(rank.rank(), 0, 4000))?;
        let inboxes = [rank.buffer::<u32>(4000)?, rank.buffer(4000)?];
        match rank.rank() {
            0 => (1..3).try_for_each(|peer| collectives.send(stream, &own, peer)),
            1 => collectives
                .batch(stream, &[Transfer::send(&own, 2), Transfer::recv(&inboxes[0], 0)]),
            _ => (0..2).try_for_each(|peer| collectives.recv(stream, &inboxes[peer], peer)),
        }?;
        for (from, inbox) in inboxes.iter().enumerate().take(rank.rank()) {
            assert_same(&rank.read(inbox)?, &patterned(from, 0, 4000), from);
        }
        stream.synchronize()
    });
}

#[test]
fn the_two_directions_can_be_on_two_streams() {
    Setup::mapped().run(2, |rank| {
        let (collectives, other) = (cramped(rank, Algorithm::OneHop)?, rank.stream()?);
        let own = rank.buffer_from(&patterned(rank.rank(), 0, 4000))?;
        let inbox = rank.buffer::<u32>(4000)?;
        collectives.send(&other, &own, rank.next())?;
        collectives.recv(&rank.stream, &inbox, rank.next())?;
        assert_same(&rank.read(&inbox)?, &patterned(rank.next(), 0, 4000), ());
        other.synchronize()
    });
}
