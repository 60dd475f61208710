//! The inspector: a thread for each rank that reads what its kernels have noted, and writes metrics and
//! a timeline. Without either file there is none, and kernels note nothing.

mod collector;
mod metrics;
mod outputs;
mod probe;
mod sink;
mod snapshot;
mod trace;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

pub(crate) use outputs::Outputs;
pub(crate) use probe::Probe;
use warpwire_abi::CommHeader;
use warpwire_bootstrap::{OrCannot, Result};
use warpwire_proxy::Gauge;

use self::collector::{Collector, News};
use self::sink::Format;
use crate::device::Device;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings;

/// Tells the thread what to follow. It follows each thing until the caller has dropped that.
/// Dropping it writes the files for the last time.
pub(crate) struct Inspector {
    news: Sender<News>,
    device: Device,
    /// How many events a rank keeps.
    events: usize,
    thread: Option<JoinHandle<()>>,
}

/// A window's name and bytes.
pub(crate) type Listing = Arc<(String, usize)>;

/// Starts it, if there are files to write. That is after the trial of the route, which is not counted.
pub(crate) fn start(
    rank: &Rank,
    route: impl Fn(usize) -> Route,
    outputs: &Outputs,
) -> Result<Option<Inspector>> {
    if outputs.sinks.is_empty() {
        return Ok(None);
    }
    let traced = outputs.sinks.iter().any(|sink| sink.format == Format::Trace);
    let events = if traced { rank.settings.value(&settings::TRACE_EVENTS)? } else { 0 };
    let interval = rank.settings.value(&settings::INSPECTOR_INTERVAL_MS)?.0;
    let (collector, (news, told)) = (Collector::new(rank, route, outputs, events), mpsc::channel());
    let thread = std::thread::Builder::new().name("warpwire-inspect".into());
    let thread = thread.spawn(move || collector.run(&told, interval));
    let thread = Some(thread.cannot("start the inspector's thread")?);
    Ok(Some(Inspector { news, device: rank.device, events, thread }))
}

impl Inspector {
    /// Gives a new devcomm the block in which its kernels note what they do.
    pub(crate) fn probe(&self, devcomm: u64, header: &mut CommHeader) -> Result<Arc<Probe>> {
        let probe =
            self.follow(Probe::new(self.device, devcomm, header, self.events)?, News::Probe);
        header.inspection = probe.address();
        Ok(probe)
    }

    pub(crate) fn gauge(&self, context: u32) -> Arc<Gauge> {
        self.follow(Gauge::default(), |gauge| News::Queue(context, gauge))
    }

    pub(crate) fn list_window(&self, name: &str, bytes: usize) -> Listing {
        self.follow((name.to_owned(), bytes), News::Window)
    }

    fn follow<T>(&self, thing: T, news: impl FnOnce(Arc<T>) -> News) -> Arc<T> {
        let thing = Arc::new(thing);
        let _ = self.news.send(news(thing.clone()));
        thing
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        let _ = self.news.send(News::Close);
        self.thread.take().map(JoinHandle::join);
    }
}
