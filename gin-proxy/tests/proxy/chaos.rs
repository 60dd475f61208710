//! Chaos mode breaks every order but those that signals promise.

use warpwire_proxy::Transport;
use warpwire_proxy::transport::{Chaos, Event, Opcode, Token, Work};

use crate::support::{Recorder, at, strong, until, weak};

const SOURCE: u64 = 1 << 20;

fn token(context: u64, batch: u64) -> Token {
    Token { context, batch }
}

fn post(chaos: &mut Chaos<Recorder>, token: Token, batch: &[Work]) {
    // SAFETY: the recorder touches no address.
    unsafe { chaos.post(token, batch) };
}

/// Work number `id` has that as its window, which its parts keep.
fn random_work(id: u32, random: &mut fastrand::Rng) -> Work {
    let add = [None, weak(at(id, 0), 1), strong(at(id, 0), 1)][random.usize(..3)];
    let (opcode, bytes, add) = match random.u8(..6) {
        0 => (Opcode::None, 0, add),
        1 => (Opcode::Value(id.into()), 8, add),
        2 => (Opcode::ReadToWindow(SOURCE), random.u64(..1000), None),
        _ => (Opcode::Write(SOURCE), random.u64(..1000), add),
    };
    Work { peer: random.u32(..2), window: Work::STAGING, opcode, remote: at(id, 0), bytes, add }
}

#[test]
fn it_reorders_all_but_what_a_signal_promises() {
    let (mut weak_overtakes, mut data_overtakes) = (0, 0);
    for seed in 0..10 {
        let (recorder, random) = (Recorder::default(), &mut fastrand::Rng::with_seed(seed));
        recorder.flow();
        let (mut chaos, mut events, mut sent) =
            (Chaos::new(recorder.clone(), seed), vec![], vec![]);
        for number in 0..20 {
            let batch: Vec<_> =
                (0..5).map(|index| random_work(5 * number + index, random)).collect();
            let context = random.u64(..2);
            post(&mut chaos, token(context, number.into()), &batch);
            sent.extend(batch.into_iter().map(|work| (context, work)));
            chaos.poll(&mut events);
        }
        until("all batches are done", || {
            chaos.poll(&mut events);
            events.len() >= 20
        });
        assert!(events.len() == 20 && chaos.close());

        let parts = recorder.work();
        let position = |id: usize, add: bool| {
            parts
                .iter()
                .rposition(|part| part.remote.window == id as u32 && part.add.is_some() == add)
        };
        for (id, (context, work)) in sent.iter().enumerate() {
            assert_tiled(work, &parts);
            let (data, add) = (position(id, false), position(id, true));
            assert!(add.is_none() || add > data, "a signal overtook its own put");
            for (earlier, (their_context, theirs)) in sent[..id].iter().enumerate() {
                let is_read = matches!(theirs.opcode, Opcode::ReadToWindow(_));
                if is_read || (their_context, theirs.peer) != (context, work.peer) {
                    continue;
                }
                let last = position(earlier, false).max(position(earlier, true));
                data_overtakes += usize::from(data.is_some() && data < last);
                match work.add {
                    Some(signal) if signal.weak => weak_overtakes += usize::from(add < last),
                    Some(_) => assert!(add > last, "signal {id} overtook work {earlier}"),
                    None => {}
                }
            }
        }
    }
    assert!(weak_overtakes > 0 && data_overtakes > 0);
}

/// The parts of `work` move each of its bytes once, and add once.
fn assert_tiled(work: &Work, parts: &[Work]) {
    let mut parts: Vec<_> =
        parts.iter().filter(|part| part.remote.window == work.remote.window).collect();
    parts.sort_by_key(|part| (part.remote.offset, part.bytes));
    let adds: Vec<_> = parts.iter().filter_map(|part| part.add).collect();
    assert_eq!(adds, Vec::from_iter(work.add.and_then(|add| strong(add.at, add.value))));
    let mut moved = 0;
    for part in parts.into_iter().filter(|part| part.opcode != Opcode::None) {
        let opcode = match work.opcode {
            Opcode::Write(from) => Opcode::Write(from + moved),
            Opcode::ReadToWindow(to) => Opcode::ReadToWindow(to + moved),
            whole => whole,
        };
        assert_eq!((part.peer, part.opcode, part.remote.offset), (work.peer, opcode, moved));
        moved += part.bytes;
    }
    assert_eq!(moved, work.bytes);
}

#[test]
fn a_batch_ends_once_with_its_last_part() {
    let (recorder, ours) = (Recorder::default(), token(1, 0));
    let (mut chaos, mut events) = (Chaos::new(recorder.clone(), 7), Vec::new());
    let write = Work {
        peer: 1,
        window: Work::STAGING,
        opcode: Opcode::Write(SOURCE),
        remote: at(1, 0),
        bytes: 64,
        add: None,
    };
    let read = Work { opcode: Opcode::ReadToStaging(SOURCE), ..write };
    post(&mut chaos, ours, &[Work { add: strong(at(1, 64), 1), ..write }, read]);
    assert!(!chaos.close());
    until("all parts are posted", || {
        chaos.poll(&mut events);
        chaos.next_timer().is_none()
    });
    for (index, part) in recorder.tokens().into_iter().enumerate() {
        assert_eq!(events, []);
        recorder.report(if index == 1 { Event::ReadFailed(part, 1) } else { Event::Done(part) });
        chaos.poll(&mut events);
    }
    recorder.report(Event::Lost(1, None));
    post(&mut chaos, token(1, 1), &[]);
    chaos.poll(&mut events);
    assert_eq!(
        events,
        [Event::ReadFailed(ours, 1), Event::Done(token(1, 1)), Event::Lost(1, None)]
    );
}
