//! The inspector: a thread for each rank that reads its kernels' counters and trace events, and writes metrics and a
//! timeline. If neither file is asked for, there is no thread, and kernels record nothing.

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

/// The handle to the inspector's thread, which reads each probe, gauge and window until the caller drops it. Dropping
/// the handle writes the files for the last time.
pub(crate) struct Inspector {
    news: Sender<News>,
    device: Device,
    /// How many events a rank keeps.
    events: usize,
    thread: Option<JoinHandle<()>>,
}

/// A window's name and bytes.
pub(crate) type Listing = Arc<(String, usize)>;

/// Starts the inspector, if there are files to write. It comes after the route's test, whose traffic is not counted.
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
    /// Allocates the block in which a new devcomm's kernels record their counters and trace events.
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
