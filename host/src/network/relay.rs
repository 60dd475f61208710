//! Launches a short kernel to serve the inbox when none of the application's does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use warpwire_kernels::relay::{THREADS, relay};
use warpwire_proxy::Inbox;

use super::Network;
use crate::devcomm::Resources;
use crate::error::Context;
use crate::{Grid, Result, Stream};

/// How long the application's own waits get to take a delivery.
const GRACE: Duration = Duration::from_micros(100);
/// The thread parks after this many quiet looks. Until then, waking it costs the proxy nothing.
const LOOKS_BEFORE_PARKING: u32 = 50;

pub(super) struct Relay {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub(super) fn start(network: &Network, inbox: Arc<Inbox>) -> Result<Self> {
        let resources = Arc::new(Resources::for_relay(
            network.device,
            network.proxy,
            network.inbox_memory.clone(),
        )?);
        let (stream, stop) = (Stream::on(network.device)?, Arc::new(AtomicBool::new(false)));
        let (stopped, control, watched) = (stop.clone(), network.control.clone(), inbox.clone());
        let run = move || {
            let mut quiet = 0;
            while !stopped.load(Ordering::Relaxed) {
                let pushed = watched.pushed();
                if quiet >= LOOKS_BEFORE_PARKING && watched.has_applied(pushed) {
                    std::thread::park();
                    quiet = 0;
                    continue;
                }
                std::thread::sleep(GRACE);
                quiet = if watched.pushed() == pushed { quiet + 1 } else { 0 };
                if watched.has_applied(pushed) {
                    continue;
                }
                let launched = stream.enqueue(&resources, Grid::new(1, THREADS), &relay());
                if let Err(cause) = launched.and_then(|()| stream.synchronize()) {
                    let reason = format!("its relay kernel failed: {cause}");
                    return control
                        .upgrade()
                        .iter()
                        .for_each(|control| control.link.fail(None, &reason));
                }
            }
        };
        let thread = std::thread::Builder::new()
            .name("warpwire-relay".into())
            .spawn(run)
            .cannot("start the relay's thread")?;
        inbox.set_relay(thread.thread().clone());
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
