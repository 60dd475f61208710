//! A thread that serves a receive ring, as a GPU would.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use warpwire_abi::{Delivery, ReceiveRingLayout, Slot};
use warpwire_proxy::ReceiveRing;
use warpwire_proxy::transport::tcp::SUBSTREAM_STAGING_BYTES;

use crate::support::Memory;

pub(super) struct Gpu {
    pub(super) receive_ring: Arc<ReceiveRing>,
    paused: Arc<AtomicBool>,
    stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Gpu {
    pub(super) fn new(substreams: usize) -> Self {
        let bytes = ReceiveRingLayout::BYTES + substreams * SUBSTREAM_STAGING_BYTES;
        let memory = Memory::new(bytes as u64);
        // SAFETY: the memory is new and aligned, and the receive ring holds it.
        let receive_ring =
            Arc::new(unsafe { ReceiveRing::new(memory.address, bytes, memory.clone()) });
        let [paused, stopped] = [false; 2].map(|flag| Arc::new(AtomicBool::new(flag)));
        let (pause, stop) = (paused.clone(), stopped.clone());
        let thread = std::thread::spawn(move || {
            let mut next = 0;
            while !stop.load(Ordering::SeqCst) {
                // Looked at after the fetch, so that nothing that comes after a pause gets through.
                match fetch(&memory, next).filter(|_| !pause.load(Ordering::SeqCst)) {
                    Some(delivery) => {
                        // SAFETY: the proxy keeps a delivery's memory alive until it is applied.
                        unsafe { apply(delivery) };
                        next += 1 + delivery.followers();
                        memory
                            .word(ReceiveRingLayout::APPLIED as u64)
                            .store(next.into(), Ordering::Release);
                    }
                    None => std::thread::park_timeout(Duration::from_micros(50)),
                }
            }
        });
        Self { receive_ring, paused, stopped, thread: Some(thread) }
    }

    pub(super) fn pause(&self, paused: bool) {
        self.paused.store(paused, Ordering::SeqCst);
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn fetch(ring: &Memory, position: u32) -> Option<Delivery> {
    let halves = Slot::halves(position, ReceiveRingLayout::SLOTS);
    let load = |word: usize| {
        ring.load((ReceiveRingLayout::FIRST_SLOT + halves[word / 2] + word % 2 * 8) as u64)
    };
    Slot::untagged(std::array::from_fn(load), position, ReceiveRingLayout::SLOTS)
        .map(|slot| Delivery::decode(&slot))
}

/// # Safety
/// The delivery's addresses are valid.
unsafe fn apply(Delivery { to, from, bytes, immediate, add_at, add, .. }: Delivery) {
    let value = from.to_le_bytes();
    let from = if immediate { value[..bytes as usize].as_ptr() } else { from as *const u8 };
    // SAFETY: the caller guarantees that the delivery's addresses are valid.
    unsafe {
        if bytes > 0 {
            (to as *mut u8).copy_from_nonoverlapping(from, bytes as usize);
        }
        if add_at != 0 {
            AtomicU64::from_ptr(add_at as *mut u64).fetch_add(add, Ordering::Release);
        }
    }
}
