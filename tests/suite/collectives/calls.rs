//! Many calls in flight, graphs, barriers and the caller's own memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use warpwire::{Algorithm, Buffer, Collectives, DType, Operand, ReduceOp, Stream, Transfer};

use super::{ALGORITHMS, cramped};
use crate::common::{Setup, assert_same, layer_job, patterned};

#[test]
fn a_graph_of_all_kinds_is_replayed_on_new_data() {
    const PART: usize = 500;
    layer_job(3, |rank| {
        let (me, stream) = (rank.rank(), &rank.stream);
        let collectives = cramped(rank, Algorithm::LowLatency)?;
        let two_hops = cramped(rank, Algorithm::TwoHops)?;
        let [data, passed, dealt] = [(); 3].map(|()| rank.buffer::<u32>(3 * PART).unwrap());
        let sums = rank.window::<u32>("sums", 3 * PART)?;
        // An odd number of steps and epochs, so that replays start on either bank.
        let graph = stream.capture(|| {
            let ring =
                [Transfer::recv(&passed, rank.previous()), Transfer::send(&data, rank.next())];
            collectives.batch(stream, &ring)?;
            collectives.all_to_all_uneven(stream, &dealt, &passed, &[PART; 3], &[PART; 3])?;
            two_hops.all_reduce(stream, &sums, &dealt, ReduceOp::Sum)?;
            collectives.broadcast(stream, &data.slice(..5)?, 1)?;
            collectives.barrier(stream)
        })?;
        for round in 0..3 {
            stream.write(&data, &patterned(me, round, 3 * PART))?;
            stream.replay(&graph)?;
            let sums_of = |from: usize| {
                let words = patterned((from + 2) % 3, round, 3 * PART);
                (0..PART).map(move |at| {
                    (0..3).fold(0, |sum: u32, to| sum.wrapping_add(words[to * PART + at]))
                })
            };
            let expected: Vec<_> = (0..3).flat_map(sums_of).collect();
            assert_same(&rank.read(&sums.local())?, &expected, round);
            assert_same(&rank.read(&data.slice(..5)?)?, &patterned(1, round, 5), round);
        }
        Ok(())
    });
}

#[test]
fn calls_of_changing_sizes_need_nothing_between_them() {
    Setup::mapped().run(4, |rank| {
        for algorithm in ALGORITHMS {
            let collectives = cramped(rank, algorithm)?;
            // The longest are too long to be flagged, and the shortest leave a block out.
            let lens = [1, 5000, 0, 300, 300, 5, 5000, 77].repeat(2);
            let data = |(round, &len)| rank.buffer_from(&patterned(rank.rank(), round, len));
            let buffers: Vec<_> = lens.iter().enumerate().map(data).collect::<Result<_, _>>()?;
            for buffer in &buffers {
                collectives.all_reduce(&rank.stream, buffer, buffer, ReduceOp::Max)?;
            }
            for (round, buffer) in buffers.iter().enumerate() {
                let all = (0..4).map(|from| patterned(from, round, buffer.len()));
                let most = all.reduce(|a, b| a.iter().zip(b).map(|(a, b)| b.max(*a)).collect());
                assert_same(&rank.read(buffer)?, &most.unwrap(), (algorithm, round));
            }
        }
        Ok(())
    });
}

#[test]
fn a_barrier_waits_for_the_last_rank() {
    Setup::any_route().main().each(3, |_, setup| {
        let arrived = AtomicBool::new(false);
        setup.run(3, |rank| {
            let collectives = Collectives::new(rank)?;
            if rank.rank() == 2 {
                std::thread::sleep(Duration::from_millis(30));
                arrived.store(true, Ordering::SeqCst);
            }
            collectives.barrier(&rank.stream)?;
            rank.stream.synchronize()?;
            assert!(arrived.load(Ordering::SeqCst));
            Ok(())
        });
    });
}

#[test]
fn foreign_memory_is_reduced_on_a_foreign_stream() {
    Setup::mapped().run(2, |rank| {
        let (collectives, owner) =
            (Collectives::new(rank)?, rank.buffer_from(&[9_i16, 1, -2, 3, 9])?);
        // SAFETY: the rank's stream and `owner` outlive their wrappers and the call.
        let (stream, tensor) = unsafe {
            let stream = rank
                .stream
                .as_raw()
                .map_or_else(|| rank.stream(), |raw| Stream::from_raw(rank, raw));
            (stream?, Buffer::from_raw_parts(rank, owner.as_ptr().add(1).cast::<u8>(), 6)?)
        };
        let tensor = Operand::from(&tensor).with_dtype(DType::I16);
        collectives.all_reduce(&stream, &tensor, &tensor, ReduceOp::Product)?;
        assert_eq!(stream.read(&owner)?, [9, 1, 4, 9, 9]);
        Ok(())
    });
}

/// Their splits take two launches to store, and their transfers three.
#[test]
fn seventeen_ranks_exchange_uneven_parts_and_messages() {
    Setup::emulated().run(17, |rank| {
        let (me, collectives) = (rank.rank(), cramped(rank, Algorithm::OneHop)?);
        let sends: Vec<_> = (0..17).collect();
        let input: Vec<u8> = sends.iter().flat_map(|&to| vec![me as u8; to]).collect();
        let (input, output) = (rank.buffer_from(&input)?, rank.buffer::<u8>(17 * me)?);
        collectives.all_to_all_uneven(&rank.stream, &output, &input, &[me; 17], &sends)?;
        let expected: Vec<_> = (0..17).flat_map(|from| vec![from; me]).collect();
        assert_eq!(rank.read(&output)?, expected);
        super::pairs::everyone_to_everyone(rank, &collectives, 1500)
    });
}
