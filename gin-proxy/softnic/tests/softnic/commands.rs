//! DEVX commands, each spoilt in one place on its way to the NIC.

use std::cell::Cell;
use std::ffi::c_void;

use warpwire_rdma::sys::*;
use warpwire_softnic as softnic;

use crate::rig::*;

thread_local! {
    /// An opcode, and the bit to flip in its commands.
    static FLIP: Cell<(u16, usize)> = const { Cell::new((0, 0)) };
}

unsafe fn spoil(input: *const c_void, bytes: usize) -> Vec<u8> {
    // SAFETY: the caller passes a command.
    let mut command = unsafe { std::slice::from_raw_parts(input.cast::<u8>(), bytes) }.to_vec();
    let (opcode, bit) = FLIP.get();
    if command[..2] == opcode.to_be_bytes() {
        command[bit / 8] ^= 0x80 >> (bit % 8);
    }
    command
}

unsafe extern "C" fn create(
    context: *mut ibv_context,
    input: *const c_void,
    bytes: usize,
    output: *mut c_void,
    room: usize,
) -> *mut mlx5dv_devx_obj {
    call!(mlx5dv_devx_obj_create(context, spoil(input, bytes).as_ptr().cast(), bytes, output, room))
}

unsafe extern "C" fn modify(
    object: *mut mlx5dv_devx_obj,
    input: *const c_void,
    bytes: usize,
    output: *mut c_void,
    room: usize,
) -> i32 {
    call!(mlx5dv_devx_obj_modify(object, spoil(input, bytes).as_ptr().cast(), bytes, output, room))
}

#[test]
fn one_wrong_bit_is_refused_and_named() {
    let api = Api {
        mlx5dv_devx_obj_create: Some(create),
        mlx5dv_devx_obj_modify: Some(modify),
        ..*softnic::api()
    };
    let node = Node::on(open(&api, ROCE, "no-dedicated-uar"), Pages::new(4096));
    let connect = || {
        let queue = Queue::new(&node, Pages::new(Queue::BYTES))?;
        queue.pair.connect(&node.nic.address, queue.pair.endpoint, None).map(|()| queue)
    };
    let (cqc, qpc, path) = (0x80, 0xc0, 0x180);
    for (opcode, bit, words) in [
        (0x400, cqc + 0x0a, "bit 0x8a"),
        (0x400, cqc + 0x0e, "oi is 0"),
        (0x400, cqc + 0x20, "dbr_umem_id"),
        (0x400, cqc + 0x68, "no UAR"),
        (0x400, cqc + 0xbf, "c_eqn"),
        (0x400, cqc + 0x1ff, "8-aligned"),
        (0x400, 0x280 + 57, "4096-aligned"),
        (0x400, 0x280 + 50, "leave the umem"),
        (0x400, 0x2e0, "cq_umem_valid"),
        (0x500, qpc + 0x0f, "bit 0xcf"),
        (0x500, qpc + 0x28, "no PD"),
        (0x500, qpc + 0x3e8, "cqn_snd"),
        (0x500, qpc + 0x567, "rq_type"),
        (0x500, 0x800 + 51, "overlaps another queue"),
        (0x502, 0x5f, "qpn is"),
        (0x502, qpc + 0x13, "pm_state"),
        (0x502, qpc + 0x48f, "atomic_mode 0"),
        (0x502, path + 0x12f, "no port 0"),
        (0x503, 0x9f, "opt_param_mask"),
        (0x503, qpc + 0x40, "MTU"),
        (0x503, qpc + 0x47, "log_msg_max is 31"),
        (0x503, qpc + 0x488, "max_dest_rd_atomic"),
        (0x503, path + 0x4f, "RoCE v1"),
        (0x503, path + 0x80, "cannot reach"),
        (0x503, path + 0x110, "udp_sport"),
        (0x503, path + 0x15f, "rmac_31_0"),
        (0x504, qpc + 0x388, "max_rd_atomic"),
        (0x504, 0x87f, "bit 0x87f"),
    ] {
        FLIP.set((opcode, bit));
        let error = connect().err().expect(words).to_string();
        assert!(error.contains(words) && error.contains("status is 0x3"), "{words}: {error}");
    }
    FLIP.take();
    let queue = connect().unwrap();
    let again =
        queue.pair.connect(&node.nic.address, queue.pair.endpoint, None).unwrap_err().to_string();
    assert!(again.contains("from Rts to Rtr") && again.contains("status is 0x10"), "{again}");
}

#[test]
fn the_set_up_copes_with_a_real_time_clock() {
    let (a, b) = (Node::new(ROCE, "real-time-clock"), Node::new(ROCE, ""));
    let (mut queue, _theirs) = Queue::connected(&a, &b);
    queue.push(ADD, &b, 0, 8);
    queue.ring();
    assert_eq!((queue.last(1), b.control.errors()), (vec![0], vec![]));
    a.said("ts_format is 0x0");
}
