//! Credit, completion and back-pressure.

use std::time::Duration;

use warpwire_abi::{Descriptor, Local, Transfer};
use warpwire_proxy::transport::{Event, Opcode};

use super::{Rig, WINDOW, get, put, signal, transfer, value};
use crate::support::{at, strong, until};

#[test]
fn slots_are_free_at_once_but_complete_only_in_order() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| rig.submit(&[put(16), put(16)]));
    assert_eq!((rig.ring.credit().slot, rig.ring.completed()), (6, 0));
    for (batch, completed) in [(1, 0), (0, 4), (2, 6)] {
        rig.complete(batch);
        assert_eq!(rig.ring.completed(), completed);
    }
}

#[test]
fn a_counter_ticks_with_its_own_batch() {
    let mut rig = Rig::new();
    let counted = |id| Descriptor { counter: Some(id), ..put(16) };
    rig.submit(&[counted(0)]);
    rig.submit(&[counted(1), counted(1), put(16)]);
    assert_eq!([rig.counter(0), rig.counter(1)], [0, 0]);
    rig.complete(1);
    assert_eq!([rig.counter(0), rig.counter(1)], [0, 2]);
    rig.complete(0);
    assert_eq!([rig.counter(0), rig.counter(1)], [1, 2]);
}

#[test]
fn staging_is_free_once_its_put_and_all_before_are_complete() {
    let first = u32::MAX - 2;
    let mut rig = Rig::with(16, first, true);
    rig.submit(&[transfer(Transfer::Put(Local::Staging(first)), 129)]);
    rig.submit(&[transfer(Transfer::Put(Local::Staging(u32::MAX)), 384)]);
    rig.complete(1);
    assert_eq!(rig.ring.credit().unit, first);
    rig.complete(0);
    assert_eq!(rig.ring.credit().unit, 2);
}

#[test]
fn the_staging_of_a_get_stays_taken_until_its_release() {
    let mut rig = Rig::with(16, 0, true);
    rig.transport.flow();
    rig.submit(&[transfer(Transfer::Get(Local::Staging(0)), 200)]);
    assert_eq!((rig.ring.completed(), rig.ring.credit().unit), (1, 0));
    rig.submit(&[transfer(Transfer::Release(0), 200)]);
    assert_eq!((rig.ring.completed(), rig.ring.credit().unit), (2, 2));
}

#[test]
fn a_failed_get_is_reported_and_never_completes() {
    let mut rig = Rig::new();
    rig.submit(&[get(16)]);
    rig.submit(&[put(16)]);
    rig.transport.report(Event::ReadFailed(rig.transport.tokens()[0], 1));
    rig.complete(1);
    assert_eq!((rig.owner.failed_gets.lock().clone(), rig.ring.completed()), (vec![1], 0));
}

#[test]
fn half_a_long_descriptor_waits_for_the_rest() {
    let rig = Rig::with(4, u32::MAX, false);
    rig.transport.flow();
    let long = signal(strong(at(WINDOW, 8), 1 << 40));
    let (first, second) = long.encode();
    rig.ring.store(u32::MAX, first);
    rig.settle();
    assert_eq!((rig.ring.credit().slot, rig.transport.work()), (u32::MAX, vec![]));
    rig.ring.store(0, second.unwrap());
    rig.settle();
    assert_eq!((rig.ring.completed(), rig.transport.work()[0].add), (1, long.signal));
}

fn assert_values_in_order(rig: &Rig, count: u64) {
    let opcodes = rig.transport.work().into_iter().map(|work| work.opcode);
    assert!(opcodes.eq((0..count).map(Opcode::Value)));
}

#[test]
fn a_small_ring_passes_each_operation_once_across_every_wrap() {
    for edge in [1_u32 << 16, 1 << 31, 0] {
        let mut rig = Rig::with(8, edge.wrapping_sub(100), false);
        rig.transport.flow();
        for index in 0..200 {
            let long = strong(at(WINDOW, 8), 1).filter(|_| index % 3 == 0);
            rig.publish(&[Descriptor { signal: long, deferred: index % 5 == 0, ..value(index) }]);
        }
        until("all is complete", || rig.ring.completed() == rig.next);
        assert_values_in_order(&rig, 200);
    }
}

#[test]
fn a_stalled_transport_stops_the_credit_and_loses_nothing() {
    let mut rig = Rig::with(4096, 0, false);
    let mut count = 0;
    while rig.ring.credit().slot == rig.next {
        assert!(count < 1 << 20, "the transport's queue has no bound");
        rig.submit(&(count..count + 4096).map(value).collect::<Vec<_>>());
        count += 4096;
    }
    assert_eq!(rig.ring.completed(), 0);
    rig.transport.flow();
    until("all is complete", || rig.ring.completed() == rig.next);
    assert_values_in_order(&rig, count);
}

#[test]
fn a_deferred_operation_goes_even_if_no_doorbell_follows() {
    let mut rig = Rig::new();
    rig.transport.flow();
    rig.publish(&[Descriptor { deferred: true, ..value(0) }]);
    until("it is complete", || rig.ring.completed() == 1);
    assert_values_in_order(&rig, 1);
}

/// Publishes one operation on the engine's own thread, and a second at the first poll after the engine has
/// read that. Gives the number of batches, and the time between the two.
fn batches_for_a_pair(deferred: bool) -> (usize, Duration) {
    let rig = Rig::new();
    rig.transport.flow();
    let (ring, times) =
        (rig.ring.clone(), std::sync::Arc::new(parking_lot::Mutex::new(Vec::new())));
    let noted = times.clone();
    rig.transport.0.lock().on_poll = Some(Box::new(move || {
        let mut noted = noted.lock();
        let index = noted.len() as u32;
        if index < 2 && ring.credit().slot == index {
            noted.push(std::time::Instant::now());
            let deferred = deferred && index == 0;
            ring.store(index, Descriptor { deferred, ..value(index.into()) }.encode().0);
        }
    }));
    until("both are complete", || {
        rig.engine.handle().wake();
        rig.ring.completed() == 2
    });
    assert_values_in_order(&rig, 2);
    // The engine takes this lock while it holds the transport's, so it must be free again before `tokens`.
    let times = times.lock().clone();
    (rig.transport.tokens().len(), times[1] - times[0])
}

#[test]
fn a_deferred_operation_waits_20_microseconds_for_the_doorbell() {
    assert_eq!(batches_for_a_pair(false).0, 2);
    let trials = Vec::from_iter((0..100).map(|_| batches_for_a_pair(true)));
    // An engine that loses its core at the wrong moment rightly stops waiting, but none may do so sooner.
    for &(batches, gap) in &trials {
        assert!(
            batches == 1 || gap >= Duration::from_micros(20),
            "it was sent alone after {gap:?}"
        );
    }
    assert!(trials.iter().any(|&(batches, _)| batches == 1));
}

#[test]
fn an_idle_engine_naps_and_still_finds_work_unprompted() {
    let mut rig = Rig::new();
    rig.transport.flow();
    rig.settle();
    let rounds = || rig.owner.idle_rounds.load(std::sync::atomic::Ordering::SeqCst);
    std::thread::sleep(Duration::from_millis(200));
    let (before, start) = (rounds(), std::time::Instant::now());
    std::thread::sleep(Duration::from_millis(200));
    // Load can only lower the rate. Spinning would make it hundreds of times this.
    assert!((rounds() - before) as u128 <= 2 * start.elapsed().as_millis(), "the engine spins");
    rig.publish(&[value(0)]);
    until("it is complete", || rig.ring.completed() == 1);
}
