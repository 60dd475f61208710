//! The threads of the lanes that carry large transfers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Sender, TryRecvError};

use super::connection::Order;
use super::lane::Lane;
use crate::{Idler, Waker};

/// A lane with its own thread.
pub(super) struct Bulk {
    orders: Option<Sender<(u32, Order)>>,
    waker: Waker,
    abandon: Arc<AtomicBool>,
    /// It has made progress since the engine last asked. An engine that is ending waits on that.
    moved: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Bulk {
    pub(super) fn spawn(mut lane: Lane, alert: Duration) -> io::Result<Self> {
        let (mut idler, (orders, queued)) = (Idler::new(alert)?, crossbeam_channel::unbounded());
        let (waker, abandon) = (idler.waker(), Arc::new(AtomicBool::new(false)));
        let moved = Arc::new(AtomicBool::new(false));
        let (abandoned, has_moved) = (abandon.clone(), moved.clone());
        let run = move || {
            while !abandoned.load(Ordering::Relaxed) {
                match queued.try_recv() {
                    Ok((peer, order)) => {
                        lane.order(peer, order);
                        continue;
                    }
                    Err(TryRecvError::Disconnected) if lane.close() => return,
                    Err(_) => {}
                }
                if lane.poll() {
                    has_moved.store(true, Ordering::Relaxed);
                    idler.worked();
                } else {
                    idler.rest(Some(lane.readiness()), lane.is_watching(), None);
                }
            }
        };
        let thread = std::thread::Builder::new().name("warpwire-tcp".into()).spawn(run)?;
        Ok(Self { orders: Some(orders), waker, abandon, moved, thread: Some(thread) })
    }

    pub(super) fn wake(&self) {
        self.waker.wake();
    }

    /// Whether it has made progress since the last call.
    pub(super) fn has_moved(&self) -> bool {
        self.moved.load(Ordering::Relaxed) && self.moved.swap(false, Ordering::Relaxed)
    }

    /// Lets the thread end once its lane has closed, and says whether it has.
    pub(super) fn close(&mut self) -> bool {
        if let Some(orders) = self.orders.take() {
            // In this order, or the lane could find the channel open and go back to sleep.
            drop(orders);
            self.waker.wake();
        }
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub(super) fn order(&self, peer: u32, order: Order) {
        match &self.orders {
            Some(orders) => drop(orders.send((peer, order))),
            None => order.abandon(peer),
        }
        self.waker.wake();
    }
}

impl Drop for Bulk {
    /// The thread has to end before the memory that it reads is freed.
    fn drop(&mut self) {
        self.abandon.store(true, Ordering::Relaxed);
        self.waker.wake();
        self.thread.take().map(JoinHandle::join);
    }
}
