//! The thread that looks after a rank's queues. It makes no CUDA call, so nothing can hold it up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use warpwire_abi::mlx5::Syndrome;
use warpwire_proxy::{Idler, Waker};

use super::{Devcomms, Queues};
use crate::Result;
use crate::error::Context;
use crate::network::Losses;

/// While it is busy with doorbells, it looks for failures this often.
const TENDING: Duration = Duration::from_millis(1);

pub(super) struct Watcher {
    stop: Arc<AtomicBool>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub(super) fn start(
        devcomms: Arc<Devcomms>,
        port: String,
        losses: Losses,
        alert: Duration,
    ) -> Result<Self> {
        let (mut idler, stop) =
            (Idler::new(alert).cannot("make an event")?, Arc::new(AtomicBool::new(false)));
        let (waker, stopped) = (idler.waker(), stop.clone());
        let run = move || {
            let mut tended = Instant::now();
            while !stopped.load(Ordering::Relaxed) {
                let all = devcomms.all();
                let doorbells = all.iter().flat_map(|queues| &queues.assisted);
                // SAFETY: the queues hold the memory.
                let rang =
                    doorbells.fold(false, |rang, doorbell| unsafe { doorbell.serve() } | rang);
                if tended.elapsed() >= TENDING {
                    tended = Instant::now();
                    all.iter().for_each(|queues| tend(queues, &port, &losses));
                }
                let watching = !all.is_empty();
                drop(all);
                if rang { idler.worked() } else { idler.rest(None, watching, None) }
            }
        };
        let thread = std::thread::Builder::new().name("warpwire-gdaki".into()).spawn(run);
        Ok(Self { stop, waker, thread: Some(thread.cannot("start GDAKI's thread")?) })
    }

    pub(super) fn wake(&self) {
        self.waker.wake();
    }
}

/// Passes on a kernel's fault, and the peers that its queues found silent.
fn tend(queues: &Queues, port: &str, losses: &Losses) {
    queues.owner.tend();
    for peer in 0..queues.shape.ranks {
        let word = queues.unanswered(peer);
        if let syndrome @ 1.. = word.load(Ordering::Relaxed) {
            word.store(0, Ordering::Relaxed);
            losses.lose(peer, Some(&format!("port {port} reports {}", Syndrome(syndrome as u16))));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}
