//! Plain verbs.

use std::os::fd::AsFd;
use std::time::Duration;

use warpwire_rdma::sys::*;
use warpwire_rdma::{MemoryRegion, Ordering, Source};
use warpwire_softnic as softnic;
use warpwire_softnic::{Dmabuf, Fault, Options};

use crate::rig::*;

const OK: u32 = IBV_WC_SUCCESS;
const FLUSHED: u32 = IBV_WC_WR_FLUSH_ERR;
const LOST: u32 = IBV_WC_RETRY_EXC_ERR;
const PUT: u32 = IBV_WR_RDMA_WRITE;
const GET: u32 = IBV_WR_RDMA_READ;
const SIGNAL: u32 = IBV_WR_ATOMIC_FETCH_AND_ADD;

fn nodes(options: &str) -> (Node, Node) {
    (Node::new(ROCE, options), Node::new(ROCE, ""))
}

#[test]
fn bytes_move_both_ways_on_both_fabrics() {
    for (device, class) in [(ROCE, 106), (INFINIBAND, 3)] {
        let (a, b) = (Node::new(device, "reorder"), Node::new(device, ""));
        let (pair, theirs) = Pair::connected(&a, &b);
        let (data, value) = (noise(1_500_001), *b"inline!");
        a.window.put(17, &data);
        b.window.put(2 << 20, &data);
        b.window.put(0, &40_u64.to_ne_bytes());
        let local = ibv_sge { addr: value.as_ptr() as u64, length: 7, lkey: 0 };
        let flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
        let posts = [
            pair.request(PUT, &b, 17, data.len() as u32),
            pair.request(GET, &b, 2 << 20, data.len() as u32),
            Post { local, flags, ..pair.request(PUT, &b, 9, 7) },
            pair.request(SIGNAL, &b, 0, 8),
        ];
        assert_eq!(pair.run(&posts), [OK; 4]);
        assert!(b.window.get(17, data.len()) == data && a.window.get(2 << 20, data.len()) == data);
        assert_eq!(b.window.get(8, 9), b"\0inline!\0");
        assert_eq!(b.window.get(17 + data.len(), 1), [0]);
        assert_eq!((a.window.word(0), b.window.word(0)), (40, 43));
        assert_eq!(theirs.query().rq_psn, (PSN + 2 * 1465 + 2) & 0xff_ffff);
        assert_eq!(a.control.traffic_classes(), [class].into());
        assert_eq!(a.control.priorities(), [if device == ROCE { 3 } else { 0 }].into());
        assert_eq!([a.control.errors(), b.control.errors()].concat(), [""; 0]);
    }
}

#[test]
fn a_bad_request_fails_touches_nothing_and_flushes_the_rest() {
    let (a, b) = nodes("");
    a.window.put(0, &noise(a.window.len()));
    let (relaxed, size) = (register(&b.nic, &b.window, Ordering::Relaxed).unwrap(), 4 << 20);
    let other_domain = call!(ibv_alloc_pd(b.nic.context()));
    let strange = call!(ibv_reg_mr_iova2(other_domain, b.window.address() as _, 4096, 0, 15));
    // SAFETY: it is registered.
    let strange_key = unsafe { (*strange).rkey };
    let (pair, theirs) = Pair::connected(&a, &b);
    let (put, add) = (pair.request(PUT, &b, 0, 1 << 20), pair.request(SIGNAL, &b, 0, 8));
    let from = |addr, length, lkey| Post { local: ibv_sge { addr, length, lkey }, ..put };
    let lkey = a.region.local_key();
    for (post, status, node, words) in [
        (Post { remote: size - (1 << 20) + 1, ..put }, IBV_WC_REM_ACCESS_ERR, &b, "leave rkey"),
        (Post { remote: u64::MAX, ..put }, IBV_WC_REM_ACCESS_ERR, &b, "leave rkey"),
        (Post { rkey: b.region.local_key(), ..put }, IBV_WC_REM_ACCESS_ERR, &b, "is no rkey"),
        (Post { rkey: strange_key, ..add }, IBV_WC_REM_ACCESS_ERR, &b, "another protection"),
        (Post { rkey: relaxed.remote_key(), ..add }, IBV_WC_REM_ACCESS_ERR, &b, "RemoteAtomic"),
        (Post { remote: 4, ..add }, IBV_WC_REM_INV_REQ_ERR, &b, "misaligned"),
        (from(size - 1, 2, lkey), IBV_WC_LOC_PROT_ERR, &a, "leave lkey"),
        (from(0, 1, a.region.remote_key()), IBV_WC_LOC_PROT_ERR, &a, "is no lkey"),
        (from(0, (1 << 30) + 1, lkey), IBV_WC_LOC_LEN_ERR, &a, "more than a message"),
        (pair.request(SIGNAL, &b, 0, 4), IBV_WC_LOC_LEN_ERR, &a, "a result of 4"),
    ] {
        pair.connect(&b.nic.address, theirs.number(), |_| {});
        theirs.connect(&a.nic.address, pair.number(), |_| {});
        assert_eq!(pair.run(&[post, Post { flags: 0, ..add }]), [status, FLUSHED], "{words}");
        assert_eq!(pair.run(&[add]), [FLUSHED]);
        assert_eq!(pair.query().qp_state, IBV_QPS_ERR);
        node.said(words);
        // What is still on its way must not meet the next connection.
        let (probe, _theirs) = Pair::connected(&a, &b);
        assert_eq!(probe.run(&[probe.request(GET, &b, 3 << 20, 1)]), [OK]);
    }
    assert!(b.window.get(0, size as usize).iter().all(|byte| *byte == 0));
    assert_eq!(call!(ibv_dealloc_pd(other_domain)), libc::EBUSY);
    assert_eq!([call!(ibv_dereg_mr(strange)), call!(ibv_dealloc_pd(other_domain))], [0, 0]);
}

#[test]
fn both_ends_must_agree() {
    let (a, b) = nodes("");
    let cases: [(fn(&mut ibv_qp_attr), _, _); 5] = [
        (|to| to.rq_psn = 7, LOST, "expects PSN"),
        (|to| to.dest_qp_num += 1, LOST, "not connected"),
        (|to| to.path_mtu = IBV_MTU_512, LOST, "another MTU"),
        (|to| to.max_dest_rd_atomic = 2, IBV_WC_REM_INV_REQ_ERR, "max_dest_rd_atomic is 2"),
        (|to| to.qp_access_flags = 0, IBV_WC_REM_INV_REQ_ERR, "does not allow RemoteRead"),
    ];
    for (change, status, words) in cases {
        let (pair, _theirs) = Pair::connected_but(&a, &b, change);
        assert_eq!(pair.run(&[pair.request(GET, &b, 0, 8)]), [status], "{words}");
        b.said(words);
    }
    let (_ours, mute) = Pair::connected_but(&a, &b, |to| to.max_rd_atomic = 0);
    assert_eq!(mute.run(&[mute.request(GET, &a, 0, 8)]), [IBV_WC_LOC_QP_OP_ERR]);
}

#[test]
fn states_go_in_order_and_take_exactly_their_attributes() {
    let node = Node::new(ROCE, "");
    let pair = Pair::new(&node);
    let (to, put) =
        (pair.attributes(&node.nic.address, pair.number()), pair.request(PUT, &node, 0, 8));
    for (step, (state, mask)) in Pair::STEPS.into_iter().enumerate() {
        assert_eq!(pair.post(&[put]), libc::EINVAL);
        for (later, mask) in &Pair::STEPS[step + 1..] {
            assert_eq!(pair.modify(to, *later, *mask), libc::EINVAL);
        }
        for bit in (1..32).map(|bit| 1 << bit).filter(|bit| bit & (mask | IBV_QP_QKEY) != 0) {
            assert_eq!(pair.modify(to, state, mask ^ bit), libc::EINVAL);
        }
        if state == IBV_QPS_RTR {
            assert_eq!(
                pair.modify(ibv_qp_attr { path_mtu: IBV_MTU_4096, ..to }, state, mask),
                libc::EINVAL
            );
            let mut version_1 = to;
            version_1.ah_attr.grh.sgid_index = 2;
            assert_eq!(pair.modify(version_1, state, mask), libc::EINVAL);
        }
        assert_eq!(pair.modify(to, state, mask), 0);
    }
    assert_eq!(pair.run(&[put, Post { rkey: 0, ..put }]), [OK, IBV_WC_REM_ACCESS_ERR]);
    assert_eq!(call!(ibv_destroy_cq(pair.cq)), libc::EBUSY);
}

#[test]
fn only_polling_frees_a_slot() {
    let (a, b) = nodes("");
    let (pair, _theirs) = Pair::connected(&a, &b);
    let add = pair.request(SIGNAL, &b, 0, 8);
    let mut chain = [Post { flags: 0, ..add }; Pair::DEPTH as usize];
    chain[9] = add;
    assert_eq!(pair.post(&chain), 0);
    eventually(|| (b.window.word(0) == 64 * Pair::ADDEND).then_some(()));
    assert_eq!(pair.post(&[add]), libc::ENOMEM);
    assert_eq!(eventually(|| pair.poll().unwrap()).wr_id, 9);
    assert_eq!([pair.post(&chain[..10]), pair.post(&[add])], [0, libc::ENOMEM]);
}

#[test]
fn a_lost_acknowledgement_hides_an_add_that_was_applied() {
    let (a, b) = nodes("lose-add-ack@0");
    let (pair, theirs) = Pair::connected(&a, &b);
    let posts = [pair.request(PUT, &b, 8, 8), pair.request(SIGNAL, &b, 0, 8)];
    assert_eq!(pair.run(&posts), [OK, LOST]);
    assert_eq!(theirs.modify(Default::default(), IBV_QPS_ERR, 0), 0);
    assert_eq!((b.window.word(0), theirs.query().rq_psn), (Pair::ADDEND, 0));
}

#[test]
fn a_flaky_nic_executes_what_the_responders_psn_says() {
    let (a, b) = nodes("flaky=5,seed=1");
    let (mut executed, mut acknowledged) = (0, 0);
    for _ in 0..40 {
        let (pair, theirs) = Pair::connected(&a, &b);
        let statuses = pair.run(&[pair.request(SIGNAL, &b, 0, 8); 4]);
        acknowledged += statuses.iter().filter(|status| **status == OK).count() as u64;
        assert_eq!(theirs.modify(Default::default(), IBV_QPS_ERR, 0), 0);
        executed += u64::from(theirs.query().rq_psn.wrapping_sub(PSN) & 0xff_ffff);
    }
    assert_eq!(b.window.word(0), executed * Pair::ADDEND);
    assert!(0 < acknowledged && acknowledged < executed && executed < 160);
}

#[test]
fn a_port_goes_down_and_comes_back() {
    let (a, b) = nodes("");
    let (pair, theirs) = Pair::connected(&a, &b);
    let add = pair.request(SIGNAL, &b, 0, 8);
    let reconnect = || {
        pair.connect(&b.nic.address, theirs.number(), |_| {});
        theirs.connect(&a.nic.address, pair.number(), |_| {});
    };
    for node in [&a, &b] {
        node.control.set_port(false);
        assert!(!node.nic.is_up());
        assert_eq!(pair.run(&[add]), [LOST]);
        node.control.set_port(true);
        reconnect();
    }
    a.control.inject(0, Fault::Outage(Duration::from_millis(5)));
    assert_eq!(pair.run(&[add]), [LOST]);
    eventually(|| a.nic.is_up().then_some(()));
    reconnect();
    assert_eq!((pair.run(&[add]), b.window.word(0)), (vec![OK], Pair::ADDEND));
}

#[test]
fn the_longest_message_crosses_4_gib() {
    let window = || Pages::new(5 << 30);
    let [a, b] = [0; 2].map(|_| Node::on(open(softnic::api(), INFINIBAND, ""), window()));
    // It lands on one small file, mapped again and again, so that it costs no memory.
    let (start, piece, file) = (7_usize << 29, 8 << 20, tempfile());
    file.set_len(piece as u64).unwrap();
    for offset in (start..start + (1 << 30)).step_by(piece) {
        let (at, access) =
            ((b.window.address() + offset as u64) as _, libc::PROT_READ | libc::PROT_WRITE);
        let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: this replaces a part of the window, which nothing has touched.
        assert_eq!(unsafe { libc::mmap(at, piece, access, flags, fd, 0) }, at);
    }
    let (end, data) = (start + (1 << 30), noise(piece));
    a.window.put(end - piece, &data);
    a.window.put(end, &[1]);
    let (pair, _theirs) = Pair::connected(&a, &b);
    assert_eq!(pair.run(&[pair.request(PUT, &b, start as u64, 1 << 30)]), [OK]);
    assert!(b.window.get(end - piece, piece) == data && b.window.get(end, 1) == [0]);
}

fn tempfile() -> std::fs::File {
    // SAFETY: the name ends in NUL, and the descriptor is new.
    unsafe {
        std::os::fd::FromRawFd::from_raw_fd(libc::memfd_create(c"test".as_ptr(), libc::MFD_CLOEXEC))
    }
}

#[test]
fn registration_is_checked() {
    let (a, b) = nodes("no-dmabuf");
    let (start, file) = (b.window.address(), tempfile());
    let refusal = |node: &Node, source, addresses| {
        // SAFETY: the region is dropped at once.
        let made = unsafe { MemoryRegion::new(&node.nic, source, addresses, Ordering::Strict) };
        made.err().map_or(String::new(), |cause| cause.to_string())
    };
    assert!(refusal(&b, Source::Address(start + 8), 0..8).contains("differently in their pages"));
    assert!(refusal(&b, Source::Address(start), 0..0).contains("0 bytes"));
    assert!(refusal(&b, Source::Address(0), 0..8).contains("not all mapped"));
    let dmabuf = Source::DmaBuf(file.as_fd(), 4096);
    assert!(refusal(&b, dmabuf, 0..8).contains("no known dma-buf"));
    // SAFETY: the window outlives its regions.
    let _known = unsafe { Dmabuf::describe(file.as_fd(), start, 8192) };
    assert!(refusal(&b, dmabuf, 0..4097).contains("of a dma-buf of 8192"));
    assert!(refusal(&a, dmabuf, 0..8).contains("turned off"));
    // SAFETY: as above.
    let region = unsafe { MemoryRegion::new(&b.nic, dmabuf, 0..4096, Ordering::Strict) }.unwrap();
    let (pair, _theirs) = Pair::connected(&a, &b);
    assert_eq!(
        pair.run(&[Post { rkey: region.remote_key(), ..pair.request(SIGNAL, &b, 8, 8) }]),
        [OK]
    );
    assert_eq!(b.window.word(4096 + 8), Pair::ADDEND);
}

#[test]
fn a_bad_option_is_named() {
    for word in ["late", "fail=0x00@1", "fail=13@1", "flaky=0", "lose-ack@", "outage=-1@0"] {
        let error = format!("log,{word}").parse::<Options>().unwrap_err();
        assert!(error.starts_with(&format!("`{word}` is none of")), "{error}");
    }
}

#[test]
fn with_adaptive_routing_writes_pass_each_other_and_an_add_passes_none() {
    const WRITES: u64 = 32;
    let (a, b) = nodes("adaptive-routing");
    let (pair, theirs) = Pair::connected(&a, &b);
    (1..=WRITES).for_each(|word| a.window.put(8 * word as usize, &word.to_ne_bytes()));
    let write = |from: u64, to: u64| Post { remote: 8 * to, ..pair.request(PUT, &b, 8 * from, 8) };

    // In order, the last of the writes to one word would always win.
    let rivals = Vec::from_iter((1..=WRITES).map(|word| write(word, 1)));
    let is_passed = |_| pair.run(&rivals) == [OK; WRITES as usize] && b.window.word(8) != WRITES;
    assert!((0..100).any(is_passed));

    // An add that passed a write to its word would be overwritten.
    let before = theirs.query().rq_psn;
    let add = |word: u64| Post { remote: 8 * word, ..pair.request(SIGNAL, &b, 0, 8) };
    let both = Vec::from_iter((1..=WRITES).flat_map(|word| [write(word, word), add(word)]));
    assert_eq!(pair.run(&both), [OK; 2 * WRITES as usize]);
    assert!((1..=WRITES).all(|word| b.window.word(8 * word as usize) == word + Pair::ADDEND));
    assert_eq!(theirs.query().rq_psn, (before + 2 * WRITES as u32) & 0xff_ffff);
    assert_eq!([a.control.errors(), b.control.errors()].concat(), [""; 0]);
}
