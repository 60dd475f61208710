//! Send rings, doorbells and CQEs.

use warpwire_softnic::Fault;

use crate::rig::*;

const MALFORMED: u8 = 0x02;
const FLUSHED: u8 = 0x05;

/// Puts with signals, until the 16-bit counter has wrapped.
pub(crate) fn stream(queue: &mut Queue<'_>, from: &Node, to: &Node) {
    let mut signals = 0;
    while queue.written < 66_000 {
        let data = noise(queue.written % 100 + 1);
        from.window.put(64, &data);
        for _ in 0..31 {
            queue.push(WRITE, to, 64, data.len() as u32);
            queue.push(ADD, to, 0, 8);
        }
        queue.ring();
        signals += 31;
        assert_eq!(queue.last(62), [0; 62]);
        assert_eq!((to.window.word(0), from.window.word(0)), (signals, signals - 1));
        assert_eq!(to.window.get(64, data.len()), data);
    }
    assert_eq!([from.control.errors(), to.control.errors()].concat(), [""; 0]);
}

#[test]
fn a_queue_goes_past_65536_requests() {
    let (a, b) = (Node::new(INFINIBAND, ""), Node::new(INFINIBAND, ""));
    stream(&mut Queue::connected(&a, &b).0, &a, &b);
}

#[test]
fn nothing_is_read_before_its_doorbell_of_either_form() {
    let (a, b) = (Node::new(ROCE, ""), Node::new(ROCE, ""));
    let (mut queue, _theirs) = Queue::connected(&a, &b);
    queue.push(NOP, &b, 0, 0);
    queue.write([0xee; 64]);
    queue.ring_with(2, queue.doorbell(1));
    assert_eq!(eventually(|| queue.outcome(0)), 0);
    assert_eq!((queue.outcome(1), a.control.requests()), (None, 1));

    queue.written = 1;
    let mut inline = queue.request(WRITE, &b, 3, 1 << 31 | 28);
    inline[7] = 4;
    inline[36..].copy_from_slice(&noise(28));
    queue.write(inline);
    queue.ring_with(2, *inline.first_chunk().unwrap());
    assert_eq!((queue.last(1), b.window.get(3, 28)), (vec![0], noise(28)));
    assert_eq!((a.control.errors(), a.control.traffic_classes()), (vec![], [104].into()));
    assert_eq!(a.control.priorities(), [3].into());
}

#[test]
fn a_bad_doorbell_is_an_error() {
    let (a, b) = (Node::new(ROCE, ""), Node::new(ROCE, ""));
    let cases: [(fn(&Queue<'_>), _); 6] = [
        (|queue| queue.ring_with(0, queue.doorbell(1)), "says 1, and its record 0"),
        (|queue| queue.ring_with(65, queue.doorbell(1)), "says 1, and its record 65"),
        (|queue| queue.ring_with(65, queue.doorbell(65)), "from 0 to 65"),
        (|queue| queue.ring_with(1, queue.doorbell(0xffff)), "from 0 to 65535"),
        (|queue| queue.ring_with(1, [0, 0, 1, 0, 0, 0, 9, 0]), "names another QP"),
        (
            |queue| {
                let mut doorbell = queue.doorbell(0);
                doorbell[7] = 1;
                queue.ring_with(1, doorbell);
            },
            "not the start of the last request",
        ),
    ];
    for (ring, words) in cases {
        let (mut queue, _theirs) = Queue::connected(&a, &b);
        queue.push(ADD, &b, 0, 8);
        ring(&queue);
        assert_eq!(queue.last(1), [MALFORMED], "{words}");
        a.said(words);
    }
    let mut early = Queue::new(&a, Pages::new(Queue::BYTES)).unwrap();
    early.push(NOP, &b, 0, 0);
    early.ring();
    assert_eq!((early.last(1), b.window.word(0)), (vec![MALFORMED], 0));
    a.said("a doorbell in Init");
}

#[test]
fn a_malformed_request_fails_in_its_turn() {
    let (a, b) = (Node::new(ROCE, ""), Node::new(ROCE, ""));
    let cases = [
        (ADD, 0, 1, "ctrl has reserved"),
        (ADD, 2, 1, "the index 0"),
        (ADD, 3, 1, "opcode 0x13"),
        (ADD, 6, 1, "the QPN"),
        (ADD, 7, 7, "ds is 3"),
        (WRITE, 7, 7, "ds is 4"),
        (NOP, 7, 1, "ds is 0"),
        (ADD, 9, 1, "ctrl has reserved"),
        (ADD, 11, 0x04, "fm_ce_se is 0xc"),
        (ADD, 11, 0xe0, "fm_ce_se is 0xe8"),
        (ADD, 15, 1, "ctrl has reserved"),
        (ADD, 31, 1, "raddr has reserved"),
        (ADD, 47, 1, "compare"),
        (WRITE, 35, 8, "2 GiB"),
        (READ, 32, 0x80, "only a write"),
    ];
    for (opcode, byte, flip, words) in cases {
        let (mut queue, _theirs) = Queue::connected(&a, &b);
        queue.push(ADD, &b, 0, 8);
        let mut slot = queue.request(opcode, &b, 0, 8);
        slot[byte] ^= flip;
        queue.write(slot);
        queue.push(ADD, &b, 0, 8);
        queue.ring();
        assert_eq!(queue.last(3), [0, MALFORMED, FLUSHED], "{words}");
        assert!(a.control.errors().pop().unwrap().contains(words), "{words}");
    }
    assert_eq!(b.window.word(0), cases.len() as u64);
}

#[test]
fn every_syndrome_can_be_injected() {
    let (a, b) = (Node::new(ROCE, ""), Node::new(ROCE, ""));
    let syndromes = [0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22];
    for syndrome in syndromes {
        let (mut queue, _theirs) = Queue::connected(&a, &b);
        a.control.inject(1, Fault::Syndrome(syndrome));
        (0..3).for_each(|_| queue.push(ADD, &b, 0, 8));
        queue.ring();
        assert_eq!(queue.last(3), [0, syndrome, FLUSHED]);
        queue.push(NOP, &b, 0, 0);
        queue.ring();
        assert_eq!(queue.last(1), [FLUSHED]);
    }
    assert_eq!(b.window.word(0), syndromes.len() as u64);
}

#[test]
fn only_a_fenced_dump_makes_a_late_read_visible() {
    let (a, b) = (Node::new(ROCE, "late-reads"), Node::new(ROCE, ""));
    let (mut queue, _theirs) = Queue::connected(&a, &b);
    let mut visible = |value: u64, fence| {
        b.window.put(0, &value.to_ne_bytes());
        queue.push(READ, &b, 0, 8);
        let mut dump = queue.request(DUMP, &b, 4096, 1);
        dump[11] |= fence;
        queue.write(dump);
        queue.ring();
        assert_eq!(queue.last(2), [0, 0]);
        let visible = a.window.word(0) == value;
        eventually(|| (a.window.word(0) == value).then_some(()));
        visible
    };
    assert!((1..50).all(|value| visible(value, FENCE)));
    // It lands by itself in the end, and this thread may be held up for that long.
    assert!((50..100).any(|value| !visible(value, 0)));
}
