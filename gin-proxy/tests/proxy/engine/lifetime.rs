//! What the engine keeps alive, and when it lets go.

use std::sync::{Arc, Weak};
use std::time::Duration;

use warpwire_proxy::Engine;
use warpwire_proxy::transport::Event;

use super::{DEVCOMM, Rig, WINDOW, put, value};
use crate::support::{HANG, Recorder, until};

fn guard(engine: &Engine) -> Weak<()> {
    let guard = Arc::new(());
    let watch = Arc::downgrade(&guard);
    engine.handle().after_posted(guard);
    watch
}

#[test]
fn a_guard_lives_until_all_that_was_published_is_complete() {
    let mut rig = Rig::new();
    rig.submit(&[put(16)]);
    rig.publish(&[put(16)]);
    let guard = guard(&rig.engine);
    rig.settle();
    rig.submit(&[put(16)]);
    rig.complete(1);
    assert_eq!(guard.strong_count(), 1);
    rig.complete(0);
    assert_eq!(guard.strong_count(), 0);
    rig.complete(2);
}

#[test]
fn a_batch_keeps_a_removed_window_alive() {
    let mut rig = Rig::new();
    rig.submit(&[put(16)]);
    // The host always asks for this before it removes a window.
    guard(&rig.engine);
    rig.windows.remove(WINDOW);
    rig.settle();
    assert_eq!(Arc::strong_count(&rig.window), 2);
    rig.complete(0);
    assert_eq!(Arc::strong_count(&rig.window), 1);
}

#[test]
fn a_closed_context_stays_until_its_work_is_complete() {
    let mut rig = Rig::new();
    rig.engine.handle().close(DEVCOMM + 1);
    rig.settle();
    rig.publish(&[put(16)]);
    rig.engine.handle().close(DEVCOMM);
    rig.settle();
    assert_eq!((rig.transport.work().len(), Arc::strong_count(&rig.owner)), (1, 2));
    rig.transport.flow();
    until("the owner is dropped", || Arc::strong_count(&rig.owner) == 1);
    assert_eq!(rig.ring.completed(), 1);
}

#[test]
fn dropping_the_engine_sends_what_is_left() {
    let mut rig = Rig::new();
    rig.transport.flow();
    rig.publish(&[value(1), value(2)]);
    drop(rig.engine);
    assert_eq!((rig.transport.work().len(), rig.ring.completed()), (2, 2));
}

#[test]
fn dropping_the_engine_gives_up_on_a_stalled_transport() {
    let mut rig = Rig::new();
    rig.submit(&[put(16)]);
    let (guard, handle) = (guard(&rig.engine), rig.engine.handle().clone());
    let dropping = std::thread::spawn(move || drop(rig.engine));
    until("the engine has ended", || dropping.is_finished());
    assert_eq!((guard.strong_count(), rig.ring.completed()), (0, 0));
    let late = Arc::new(());
    handle.after_posted(late.clone());
    assert_eq!(Arc::strong_count(&late), 1);
}

/// Without contexts it has no timer, so a lost wake-up would be for good.
#[test]
fn an_engine_without_contexts_hears_every_order() {
    let engine =
        Engine::spawn(Recorder::default(), Arc::default(), Duration::ZERO, |_, _| {}).unwrap();
    for round in 0..1000 {
        if round % 250 == 0 {
            std::thread::sleep(Duration::from_millis(50));
        }
        let guard = guard(&engine);
        until("the guard is dropped", || guard.strong_count() == 0);
    }
}

#[test]
fn a_lost_peer_is_passed_on() {
    let (transport, (sender, heard)) = (Recorder::default(), std::sync::mpsc::channel());
    transport.report(Event::Lost(2, Some("why".into())));
    let lost =
        move |peer, cause: Option<&str>| sender.send((peer, cause.map(String::from))).unwrap();
    let _engine = Engine::spawn(transport, Arc::default(), Duration::ZERO, lost).unwrap();
    assert_eq!(heard.recv_timeout(HANG), Ok((2, Some("why".into()))));
}

#[test]
fn a_guard_waits_for_what_was_published_behind_an_unfilled_slot() {
    let mut rig = Rig::new();
    rig.transport.flow();
    rig.next += 1;
    rig.publish(&[put(16)]);
    let guard = guard(&rig.engine);
    rig.settle();
    assert_eq!(guard.strong_count(), 1);
    rig.ring.store(0, value(0).encode().0);
    until("the guard is dropped", || guard.strong_count() == 0);
    assert_eq!(rig.transport.work().len(), 2);
}

#[test]
fn a_slot_that_a_fault_left_unfilled_does_not_keep_a_closed_context() {
    let mut rig = Rig::new();
    rig.next += 1;
    rig.publish(&[put(16)]);
    let guard = guard(&rig.engine);
    rig.engine.handle().close(DEVCOMM);
    until("both are dropped", || guard.strong_count() == 0 && Arc::strong_count(&rig.owner) == 1);
    assert_eq!(rig.transport.work(), []);
}
