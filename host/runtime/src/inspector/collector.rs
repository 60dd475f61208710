//! The inspector's thread.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use warpwire_bootstrap::{DepartureKind, Result};
use warpwire_proxy::Gauge;

use super::sink::{Format, Sink};
use super::snapshot::{self, CountersByOp, Failure, Snapshot};
use super::{Listing, Outputs, Probe};
use crate::control::Control;
use crate::device::Device;
use crate::rank::Rank;
use crate::route::Route;

/// Each failure is a Prometheus series of its own, so only this many of the latest are listed.
const MOST_FAILURES: usize = 64;

pub(super) enum News {
    Probe(Arc<Probe>),
    Queue(u32, Arc<Gauge>),
    Window(Listing),
    Close,
}

struct Followed {
    probe: Arc<Probe>,
    /// The probe's counters when they were last read.
    all_op_counters: CountersByOp,
    next_event: u64,
}

/// The state of the inspector's thread. It keeps what the rank has dropped alive until it has read it a last time.
pub(super) struct Collector {
    sinks: Vec<Arc<Sink>>,
    control: Weak<Control>,
    /// The base of each snapshot. Its counters are the totals of the devcomms that have closed.
    past: Snapshot,
    most_events: usize,
    /// Makes the device's clock count from 1970, as a GPU's does already.
    epoch_ns: u64,
    probes: Vec<Followed>,
    queues: Vec<(u32, Arc<Gauge>)>,
    windows: Vec<Listing>,
    /// How many events and failures there were when the trace was last written.
    traced: Option<(u64, usize)>,
    complained: bool,
}

impl Collector {
    pub(super) fn new(
        rank: &Rank,
        route: impl Fn(usize) -> Route,
        outputs: &Outputs,
        most_events: usize,
    ) -> Self {
        let (control, device) = (&rank.control, rank.device);
        let routes = (0..control.link.size).map(|peer| route(peer).to_string()).collect();
        let (all_op_counters, queues, windows, failures, events) = Default::default();
        let past = Snapshot {
            comm: outputs.comm.clone(),
            rank: control.link.rank,
            size: control.link.size,
            number: outputs.number,
            device: device.kind(),
            open: true,
            taken_ns: 0,
            routes,
            all_op_counters,
            queues,
            windows,
            failures,
            events,
            events_lost: 0,
        };
        let emulated = snapshot::wall_ns().saturating_sub(warpwire_device::now_ns());
        Self {
            sinks: outputs.sinks.clone(),
            control: Arc::downgrade(control),
            past,
            most_events,
            epoch_ns: if device == Device::Cpu { emulated } else { 0 },
            probes: Vec::new(),
            queues: Vec::new(),
            windows: Vec::new(),
            traced: None,
            complained: false,
        }
    }

    pub(super) fn run(mut self, news: &Receiver<News>, interval: Duration) {
        let mut due = Instant::now();
        while self.past.open {
            match news.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(News::Probe(probe)) => {
                    self.probes.push(Followed {
                        probe,
                        all_op_counters: CountersByOp::new(),
                        next_event: 0,
                    });
                }
                Ok(News::Queue(context, gauge)) => self.queues.push((context, gauge)),
                Ok(News::Window(window)) => self.windows.push(window),
                Ok(News::Close) | Err(RecvTimeoutError::Disconnected) => self.past.open = false,
                Err(RecvTimeoutError::Timeout) => {}
            }
            let writing = !self.past.open || due <= Instant::now();
            self.collect(writing);
            if writing {
                self.write();
                due = Instant::now() + interval;
            }
        }
    }

    /// Reads and lets go of what the rank has dropped, and reads the rest too if `all`.
    fn collect(&mut self, all: bool) {
        for mut followed in std::mem::take(&mut self.probes) {
            let closed = Arc::strong_count(&followed.probe) == 1;
            if all || closed {
                let outcome = self.read(&mut followed);
                self.complain(outcome);
            }
            match closed {
                true => snapshot::add(&mut self.past.all_op_counters, &followed.all_op_counters),
                false => self.probes.push(followed),
            }
        }
        self.past.queues.values_mut().for_each(|(depth, _)| *depth = 0);
        self.queues.retain(|(context, gauge)| {
            let (open, (now, most)) = (Arc::strong_count(gauge) > 1, gauge.read());
            let (depth, peak) = self.past.queues.entry(*context).or_default();
            (*depth, *peak) = (*depth + if open { now } else { 0 }, most.max(*peak));
            open
        });
        self.windows.retain(|window| Arc::strong_count(window) > 1);
    }

    fn read(
        &mut self,
        Followed { probe, all_op_counters, next_event }: &mut Followed,
    ) -> Result<()> {
        *all_op_counters = probe.all_op_counters()?;
        let (before, kept) = (*next_event, &mut self.past.events);
        let events = probe.events(next_event)?;
        self.past.events_lost += *next_event - before - events.len() as u64;
        kept.extend(events.into_iter().map(|mut event| {
            event.began_ns += self.epoch_ns;
            event.ended_ns += self.epoch_ns;
            (probe.devcomm, event)
        }));
        self.past.events_lost +=
            kept.drain(..kept.len().saturating_sub(self.most_events)).len() as u64;
        Ok(())
    }

    fn write(&mut self) {
        let mut now = Snapshot { taken_ns: snapshot::wall_ns(), ..self.past.clone() };
        self.probes.iter().for_each(|followed| {
            snapshot::add(&mut now.all_op_counters, &followed.all_op_counters)
        });
        for (name, bytes) in self.windows.iter().map(|window| &**window) {
            *now.windows.entry(name.clone()).or_default() += bytes;
        }
        let departures =
            self.control.upgrade().map(|control| control.link.departures(Duration::ZERO, |_| true));
        let (departures, mut failures) = (departures.unwrap_or_default(), BTreeMap::new());
        for who in departures.iter().rev() {
            let reason = match &who.how {
                _ if failures.len() == MOST_FAILURES => break,
                DepartureKind::Left { .. } => continue,
                DepartureKind::Lost => "it closed its connection".to_owned(),
                DepartureKind::Failed(reason) => reason.clone(),
            };
            let at_ns = now.taken_ns.saturating_sub(who.at.elapsed().as_nanos() as u64);
            failures.insert((who.rank, reason.clone()), Failure { peer: who.rank, reason, at_ns });
        }
        now.failures = failures.into_values().collect();

        let contents = (now.events_lost + now.events.len() as u64, departures.len());
        let same_trace = self.traced.replace(contents) == Some(contents) && now.open;
        let now = Arc::new(now);
        for sink in self.sinks.clone() {
            if sink.format != Format::Trace || !same_trace {
                self.complain(sink.update(now.clone()));
            }
        }
    }

    /// Logs only the first error: a full disk must not stop the job, nor flood its log.
    fn complain(&mut self, outcome: Result<()>) {
        if let Err(cause) = outcome
            && !std::mem::replace(&mut self.complained, true)
        {
            tracing::warn!(rank = self.past.rank, %cause, "the inspector's files are incomplete");
        }
    }
}
