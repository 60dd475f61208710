//! What descriptors become, and which are refused.

use warpwire_abi::{Descriptor, Local, OWN_DEVCOMM, Slot, Transfer};
use warpwire_proxy::transport::{Opcode, Work};

use super::{
    COUNTERS, DEVCOMM, RANKS, Rig, WINDOW, WINDOW_BYTES, get, put, signal, transfer, value,
};
use crate::support::{at, strong, weak};

#[test]
fn each_kind_becomes_its_work() {
    let mut rig = Rig::new();
    rig.transport.flow();
    let (word, end) = (rig.layout.signal(3).into(), at(WINDOW, WINDOW_BYTES));
    rig.submit(&[
        Descriptor { signal: weak(at(OWN_DEVCOMM, word), 2), ..value(7) },
        Descriptor { signal: strong(at(WINDOW, 8), u64::MAX), ..put(100) },
        get(200),
        transfer(Transfer::Put(Local::Staging(63)), 2048),
        transfer(Transfer::Get(Local::Staging(79)), 9),
        transfer(Transfer::Release(79), 9),
        Descriptor::empty(0),
        Descriptor { remote: end, signal: strong(at(WINDOW, 0), 1), ..put(0) },
    ]);
    let work = |opcode, bytes, add| Work {
        peer: 1,
        window: Work::STAGING,
        opcode,
        remote: at(WINDOW, 512),
        bytes,
        add,
    };
    let in_window = |opcode, bytes, add| Work { window: WINDOW, ..work(opcode, bytes, add) };
    let local = rig.window.address + 64;
    let expected = [
        work(Opcode::Value(7), 8, weak(at(DEVCOMM, word), 2)),
        in_window(Opcode::Write(local), 100, strong(at(WINDOW, 8), u64::MAX)),
        in_window(Opcode::ReadToWindow(local), 200, None),
        work(Opcode::Write(rig.staging(63)), 2048, None),
        work(Opcode::ReadToStaging(rig.staging(15)), 9, None),
        Work { remote: end, ..in_window(Opcode::Write(local), 0, strong(at(WINDOW, 0), 1)) },
    ];
    assert_eq!(rig.transport.work(), expected);
    assert_eq!(rig.ring.completed(), rig.next);
}

#[test]
fn an_inline_put_waits_for_all_of_its_payload_and_is_sent_from_staging() {
    // The payload straddles the ring's end.
    let mut rig = Rig::with(16, 14, false);
    rig.transport.flow();
    rig.ring.store(16, Slot::carrying([3, 4]));
    rig.submit(&[transfer(Transfer::Inline(14), 25)]);
    assert_eq!(rig.transport.work(), []);

    rig.ring.store(15, Slot::carrying([1, 2]));
    rig.next += 2;
    rig.submit(&[value(7)]);
    let work: Vec<_> = rig.transport.work().iter().map(|work| (work.opcode, work.bytes)).collect();
    assert_eq!(work, [(Opcode::Write(rig.staging(14)), 25), (Opcode::Value(7), 8)]);
    let staging = rig.ring.geometry.staging(14) as u64;
    assert_eq!([0, 8, 16, 24].map(|at| rig.ring.memory.load(staging + at)), [1, 2, 3, 4]);
    assert_eq!(rig.ring.completed(), rig.next);
}

#[test]
fn an_inline_put_of_over_a_quarter_of_the_ring_is_refused() {
    assert_refused(false, "65 bytes are too many", |rig| {
        (1..=4).for_each(|ahead| rig.ring.store(rig.next + ahead, Slot::carrying([0; 2])));
        rig.publish(&[transfer(Transfer::Inline(0), 65)]);
        rig.next += 4;
    });
}

/// `fill` publishes something wrong.
#[track_caller]
fn assert_refused(staged: bool, reason: &str, fill: impl FnOnce(&mut Rig)) {
    let mut rig = Rig::with(16, 0, staged);
    rig.transport.flow();
    rig.submit(&[value(1)]);
    fill(&mut rig);
    rig.submit(&[value(2)]);
    let refusals = rig.owner.refusals.lock().clone();
    assert!(matches!(&refusals[..], [only] if only.contains(reason)), "{reason}: {refusals:?}");
    assert_eq!((rig.transport.work().len(), rig.ring.completed()), (1, 1), "{reason}");
}

#[test]
fn a_wrong_descriptor_is_refused_and_nothing_follows_it() {
    let from = |place| transfer(Transfer::Put(Local::Window(place)), 16);
    let to = |place| transfer(Transfer::Get(Local::Window(place)), 16);
    let last = WINDOW_BYTES - 15;
    let cases = [
        ("no rank 3", Descriptor { peer: RANKS, ..put(16) }),
        ("no window 9", from(at(9, 0))),
        ("no window 9", Descriptor { remote: at(9, 0), ..put(16) }),
        ("no window 9", signal(strong(at(9, 0), 1))),
        ("outside window 2", from(at(WINDOW, last))),
        ("outside window 2", to(at(WINDOW, last))),
        ("outside window 2", from(at(WINDOW, u64::MAX - 7))),
        ("outside window 2", Descriptor { remote: at(WINDOW, last), ..put(16) }),
        ("outside window 2", Descriptor { remote: at(WINDOW, WINDOW_BYTES + 1), ..put(0) }),
        ("outside window 2", put(u64::MAX)),
        ("outside window 2", signal(strong(at(WINDOW, WINDOW_BYTES), 1))),
        ("outside window 2", signal(strong(at(WINDOW, 4), 1))),
        ("outside window 1", signal(strong(at(OWN_DEVCOMM, 0), 1))),
        ("9 bytes are too many", transfer(Transfer::Value(0), 9)),
        ("2049 bytes are too many", transfer(Transfer::Put(Local::Staging(0)), 2049)),
        ("2049 bytes are too many", transfer(Transfer::Get(Local::Staging(0)), 2049)),
        ("get cannot carry a signal", Descriptor { signal: strong(at(WINDOW, 0), 1), ..get(16) }),
        ("no counter 2", Descriptor { counter: Some(COUNTERS), ..put(16) }),
    ];
    for (reason, wrong) in cases {
        assert_refused(false, reason, |rig| rig.publish(&[wrong]));
    }
}

#[test]
fn with_an_receive_ring_the_cpu_is_never_pointed_at_a_window_or_a_counter() {
    assert_refused(true, "window 2", |rig| rig.publish(&[put(16)]));
    assert_refused(true, "counter 0", |rig| {
        rig.publish(&[Descriptor { counter: Some(0), ..value(1) }]);
    });
}

#[test]
fn an_unknown_version_is_refused() {
    let Slot([head, rest @ ..]) = Descriptor::empty(0).encode().0;
    for (reason, head) in [("Version(0)", 0), ("Version(7)", head | 7)] {
        assert_refused(false, reason, |rig| {
            rig.ring.store(rig.next, Slot([head, rest[0], rest[1], rest[2]]));
            rig.next += 1;
        });
    }
}

#[test]
fn adjacent_signals_merge_and_are_weak_only_if_all_were() {
    let word = at(WINDOW, 8);
    let cases = [
        (weak(word, 1), weak(word, 2), weak(word, 3)),
        (weak(word, 1), strong(word, 2), strong(word, 3)),
        (strong(word, 1), weak(word, 2), strong(word, 3)),
        (strong(word, u64::MAX), strong(word, 3), strong(word, 2)),
    ];
    for (first, second, merged) in cases {
        for carrier in [Descriptor::empty(1), put(16)] {
            let mut rig = Rig::new();
            rig.transport.flow();
            let counted = Descriptor { counter: Some(1), ..signal(second) };
            rig.submit(&[Descriptor { signal: first, ..carrier }, counted]);
            let work: Vec<_> =
                rig.transport.work().iter().map(|work| (work.bytes, work.add)).collect();
            assert_eq!(work, [(carrier.bytes, merged)]);
            assert_eq!((rig.ring.completed(), rig.counter(1)), (rig.next, 1));
        }
    }
}

#[test]
fn a_signal_merges_neither_across_data_nor_with_another_word_or_peer() {
    let mut rig = Rig::with(32, 0, false);
    rig.transport.flow();
    let offset = rig.layout.signal(0).into();
    let one = strong(at(WINDOW, offset), 1);
    let apart = [
        signal(one),
        put(16),
        signal(one),
        Descriptor { signal: one, ..put(16) },
        Descriptor { peer: 2, ..signal(one) },
        signal(one),
        signal(strong(at(DEVCOMM, offset), 1)),
        signal(strong(at(DEVCOMM, offset + 8), 1)),
    ];
    rig.submit(&apart);
    let work: Vec<_> = rig.transport.work().iter().map(|work| (work.peer, work.add)).collect();
    assert_eq!(work, apart.map(|descriptor| (descriptor.peer, descriptor.signal)));
}

#[test]
fn the_remote_side_is_checked_against_the_peers_own_size() {
    const ENDS: [u64; 3] = [1024, 520, 4096];
    let uneven = |rig: &Rig| {
        rig.windows.insert(7, rig.window.region(0..ENDS[0]).with_ends(&ENDS));
    };
    let store = |peer, offset| Descriptor { peer, remote: at(7, offset), ..value(1) };
    let mut rig = Rig::new();
    uneven(&rig);
    rig.transport.flow();
    let add = Descriptor { peer: 2, ..signal(strong(at(7, 4088), 1)) };
    rig.submit(&[store(1, 504), store(1, 512), store(0, 1016), store(2, 4088), add]);
    assert_eq!((rig.transport.work().len(), rig.ring.completed()), (5, rig.next));

    // Each follows a good one that is like it.
    let add = Descriptor { peer: 1, ..signal(strong(at(7, 520), 1)) };
    for wrong in [store(1, 513), store(0, 1017), store(2, 4089), add] {
        assert_refused(false, "outside window 7", |rig| {
            uneven(rig);
            rig.publish(&[store(2, 0), wrong]);
        });
    }
}
