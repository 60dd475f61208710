//! An engine that has given its thread up misses nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Rig, value};
use crate::support::until;

fn fall_dormant(rig: &Rig) {
    rig.owner.content.store(true, SeqCst);
    let looks = rig.owner.looks.load(SeqCst);
    until("the engine is dormant", || rig.owner.looks.load(SeqCst) > looks + 1);
}

/// As from a graph that the application replays by itself.
#[test]
fn it_finds_a_descriptor_that_nobody_announced() {
    let mut rig = Rig::new();
    rig.transport.flow();
    for count in 1..=2 {
        fall_dormant(&rig);
        rig.publish(&[value(0)]);
        until("it is complete", || rig.ring.completed() == count);
    }
}

#[test]
fn it_passes_a_fault_on() {
    let rig = Rig::new();
    fall_dormant(&rig);
    rig.owner.content.store(false, SeqCst);
    rig.settle();
}

#[test]
fn it_takes_orders_and_ends() {
    let (rig, guard) = (Rig::new(), Arc::new(()));
    fall_dormant(&rig);
    rig.engine.handle().after_posted(guard.clone());
    until("the guard is dropped", || Arc::strong_count(&guard) == 1);
    fall_dormant(&rig);
    drop(rig.engine);
    assert_eq!(Arc::strong_count(&rig.owner), 1);
}
