//! The way to GPU memory, with host memory in its place.

use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};

use parking_lot::Mutex;
use warpwire_rdma::Ordering;
use warpwire_softnic as softnic;
use warpwire_softnic::{CopyEngine, Step};

use crate::rig::*;

struct Pretend {
    ranges: Mutex<Vec<Range<u64>>>,
    runs: AtomicUsize,
}

static GPU: Pretend = Pretend { ranges: Mutex::new(Vec::new()), runs: AtomicUsize::new(0) };
/// A copy of so many bytes fails.
const UNLUCKY: usize = 1313;

impl CopyEngine for Pretend {
    fn holds(&self, address: u64) -> bool {
        self.ranges.lock().iter().any(|range| range.contains(&address))
    }

    /// It goes backwards, so that one copy cannot pass for two.
    unsafe fn run(&self, steps: &[Step], staged: &mut [u8]) -> Result<(), String> {
        self.runs.fetch_add(1, SeqCst);
        for step in steps {
            if step.staged.len() == UNLUCKY {
                return Err("the GPU is lost".into());
            }
            let bytes = &mut staged[step.staged.clone()];
            let unit = if (step.address | bytes.len() as u64).is_multiple_of(4) { 4 } else { 1 };
            for (index, part) in bytes.chunks_mut(unit).enumerate().rev() {
                let at = step.address + (index * unit) as u64;
                // SAFETY: the caller says that it is mapped, and a word is aligned.
                unsafe {
                    match (unit, step.to_gpu) {
                        (1, true) => AtomicU8::from_ptr(at as _).store(part[0], SeqCst),
                        (1, false) => part[0] = AtomicU8::from_ptr(at as _).load(SeqCst),
                        (_, true) => AtomicU32::from_ptr(at as _)
                            .store(bytemuck::pod_read_unaligned(part), SeqCst),
                        (_, false) => part.copy_from_slice(
                            &AtomicU32::from_ptr(at as _).load(SeqCst).to_ne_bytes(),
                        ),
                    }
                }
            }
        }
        Ok(())
    }
}

/// Pages that count as a GPU's.
fn on_gpu(bytes: usize) -> Pages {
    static ATTACH: Once = Once::new();
    ATTACH.call_once(|| softnic::attach(&GPU));
    let pages = Pages::kept(bytes);
    GPU.ranges.lock().push(pages.address()..pages.address() + bytes as u64);
    pages
}

fn node(options: &str) -> Node {
    Node::on(open(softnic::api(), ROCE, options), on_gpu(1 << 20))
}

#[test]
fn queues_and_windows_on_a_gpu_cost_fewer_waits_than_requests() {
    let (a, b) = (node(""), node(""));
    let (mut queue, _theirs) = Queue::connected_in(&a, &b, on_gpu);
    crate::rings::stream(&mut queue, &a, &b);
    assert!((1..queue.written).contains(&GPU.runs.load(SeqCst)));

    let data = noise(700_001);
    b.window.put(5, &data);
    queue.push(READ, &b, 5, data.len() as u32);
    queue.ring();
    assert!(queue.last(1) == [0] && a.window.get(5, data.len()) == data);
}

#[test]
fn a_failed_copy_fails_the_request() {
    let (a, b) = (node(""), Node::new(ROCE, ""));
    a.window.put(0, &[1; UNLUCKY]);
    let (mut queue, _theirs) = Queue::connected(&a, &b);
    queue.push(WRITE, &b, 0, UNLUCKY as u32);
    queue.ring();
    assert_eq!((queue.last(1), b.window.word(0)), (vec![0x05], 0));
    a.said("the GPU is lost");
}

#[test]
fn peermem_can_be_refused() {
    let node = Node::new(ROCE, "no-peermem");
    let error = register(&node.nic, &on_gpu(4096), Ordering::Strict).err().unwrap();
    assert!(error.to_string().contains("peermem is turned off"));
}
