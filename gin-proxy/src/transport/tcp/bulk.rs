//! The tasks of the substreams that carry large transfers.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use warpwire_task::{Idler, Runner, Step, Task};

use super::Socket;
use super::connection::Order;
use super::substream::Substream;

/// What a substream is given for a peer.
enum Errand {
    Send(Order),
    Join(Socket),
}

/// A substream with its own task.
pub(super) struct Bulk {
    orders: Option<Sender<(u32, Errand)>>,
    abandon: Arc<AtomicBool>,
    /// It has made progress since the engine last asked. An engine that is ending waits on that.
    moved: Arc<AtomicBool>,
    runner: Runner,
}

struct Worker {
    substream: Substream,
    orders: Receiver<(u32, Errand)>,
    abandon: Arc<AtomicBool>,
    moved: Arc<AtomicBool>,
}

impl Task for Worker {
    fn name(&self) -> &'static str {
        "warpwire-tcp"
    }

    #[inline]
    fn step(&mut self) -> Step {
        loop {
            if self.abandon.load(Ordering::Relaxed) {
                return Step::Finished;
            }
            match self.orders.try_recv() {
                Ok((peer, Errand::Send(order))) => self.substream.order(peer, order),
                Ok((peer, Errand::Join(socket))) => self.substream.join(peer, socket),
                Err(TryRecvError::Disconnected) if self.substream.close() => return Step::Finished,
                Err(_) => break,
            }
        }
        if self.substream.poll() {
            self.moved.store(true, Ordering::Relaxed);
            return Step::Worked;
        }
        Step::Idle { watching: self.substream.is_watching(), timer: None }
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        Some(self.substream.readiness())
    }

    fn has_work(&mut self) -> bool {
        self.substream.has_work()
    }
}

impl Bulk {
    pub(super) fn spawn(substream: Substream, alert: Duration) -> io::Result<Self> {
        let (orders, queued) = crossbeam_channel::unbounded();
        let [abandon, moved] = [false; 2].map(|flag| Arc::new(AtomicBool::new(flag)));
        let worker =
            Worker { substream, orders: queued, abandon: abandon.clone(), moved: moved.clone() };
        let runner = Runner::start(worker, Idler::new(alert)?)?;
        Ok(Self { orders: Some(orders), abandon, moved, runner })
    }

    pub(super) fn wake(&self) {
        self.runner.wake();
    }

    /// Whether it has made progress since the last call.
    pub(super) fn has_moved(&self) -> bool {
        self.moved.load(Ordering::Relaxed) && self.moved.swap(false, Ordering::Relaxed)
    }

    /// Lets the task end once its substream has closed, and says whether it has.
    pub(super) fn close(&mut self) -> bool {
        if let Some(orders) = self.orders.take() {
            // In this order, or the substream could find the channel open and go back to sleep.
            drop(orders);
            self.wake();
        }
        self.runner.is_finished()
    }

    pub(super) fn join(&self, peer: u32, socket: Socket) {
        if let Some(orders) = &self.orders {
            drop(orders.send((peer, Errand::Join(socket))));
        }
        self.wake();
    }

    pub(super) fn order(&self, peer: u32, order: Order) {
        match &self.orders {
            Some(orders) => drop(orders.send((peer, Errand::Send(order)))),
            None => order.abandon(peer),
        }
        self.wake();
    }
}

impl Drop for Bulk {
    /// The task has to end before the memory that it reads is freed.
    fn drop(&mut self) {
        self.abandon.store(true, Ordering::Relaxed);
    }
}
