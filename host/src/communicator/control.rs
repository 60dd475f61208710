//! Collective calls on the host: comparing arguments, and failing together.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bootstrap::{self, Broken, Departure, Farewell, Link};
use crate::error::{Context, error, name_ranks};
use crate::inspector::Inspector;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Control {
    pub(crate) link: Link,
    pub(crate) timeout: Duration,
    /// "pid 4121 on node-b" for each rank, once known.
    pub(super) addresses: OnceLock<Vec<String>>,
    pub(crate) inspector: OnceLock<Inspector>,
    /// Counts the collective calls, and admits one at a time.
    calls: Mutex<u64>,
    blamed: AtomicBool,
}

/// One collective call, which can take several all-gathers.
pub(crate) struct Collective<'a> {
    control: &'a Control,
    name: &'static str,
    /// What must be equal on all ranks at the next all-gather.
    fields: Vec<(String, String)>,
    /// The deadline of the next all-gather, if not the usual one.
    patience: Option<Duration>,
    number: MutexGuard<'a, u64>,
}

#[derive(Serialize, Deserialize)]
struct Part {
    fields: Vec<(String, String)>,
    outcome: Result<Vec<u8>>,
}

impl Control {
    pub(super) fn new(link: Link, timeout: Duration) -> Self {
        Self {
            link,
            timeout,
            addresses: OnceLock::new(),
            inspector: OnceLock::new(),
            calls: Mutex::new(0),
            blamed: AtomicBool::new(false),
        }
    }

    /// Makes the error of a call that failed only because another rank did.
    pub(crate) fn blame_a_peer(&self, message: String) -> Error {
        self.blamed.store(true, Ordering::Relaxed);
        Error::new(ErrorKind::PeerFailed, message)
    }

    pub(super) fn blamed_a_peer(&self) -> bool {
        self.blamed.load(Ordering::Relaxed)
    }

    pub(crate) fn begin(&self, name: &'static str) -> Collective<'_> {
        let mut number = self.calls.lock();
        *number += 1;
        Collective {
            control: self,
            name,
            fields: vec![("which call comes next".into(), name.into())],
            patience: None,
            number,
        }
    }

    fn address(&self, rank: usize) -> String {
        self.addresses.get().map_or(String::new(), |all| format!(" ({})", all[rank]))
    }

    /// A line for each rank that is connected but does not answer.
    pub(crate) fn describe_silent(&self) -> impl Iterator<Item = String> {
        let describe =
            |rank| format!("rank {rank}{} does not answer; it may be stopped", self.address(rank));
        self.link.silent().into_iter().map(describe)
    }

    /// "rank 1 (pid 4121 on node-b) closed its connection 9.8 s ago"
    pub(crate) fn describe(&self, departure: &Departure) -> String {
        let Departure { rank, how, at, .. } = departure;
        let address = self.address(*rank);
        let ago = format!("{:.1} s ago", at.elapsed().as_secs_f64());
        match how {
            Farewell::Left { after: None } => format!("rank {rank}{address} left the job {ago}"),
            Farewell::Left { after: Some(cause) } => {
                format!("rank {rank}{address} left the job {ago}, after rank {cause} had failed")
            }
            Farewell::Lost => format!("rank {rank}{address} closed its connection {ago}"),
            Farewell::Failed(reason) => format!("rank {rank}{address} failed {ago}: {reason}"),
        }
    }
}

impl Collective<'_> {
    /// The same on every rank, and different for every call.
    pub(crate) fn number(&self) -> u64 {
        *self.number
    }

    pub(crate) fn rank(&self) -> usize {
        self.control.link.rank
    }

    /// Makes the next all-gather fail on all ranks unless they all gave this `value`.
    pub(crate) fn expect(&mut self, field: &str, value: impl Display) -> &mut Self {
        self.fields.push((format!("the {field} in `{}`", self.name), value.to_string()));
        self
    }

    /// Gives the next all-gather another deadline.
    pub(super) fn allow(&mut self, patience: Option<Duration>) {
        self.patience = patience;
    }

    /// Every rank's value. If any rank has an error instead, all get one, so none is left waiting.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        let (link, timeout) =
            (&self.control.link, self.patience.take().unwrap_or(self.control.timeout));
        let outcome = mine.map(|value| bootstrap::encode(&value));
        let part = Part { fields: std::mem::take(&mut self.fields), outcome };
        let call = format!("`{}` on rank {}", self.name, link.rank);
        let parts =
            link.all_gather(&call, bootstrap::encode(&part), timeout).map_err(|why| match why {
                Broken::Other(error) => error,
                Broken::Departed(who) if who.rank == link.rank => {
                    error!(Aborted, "{call} failed: {}", self.control.describe(&who))
                }
                Broken::Departed(who) => self
                    .control
                    .blame_a_peer(format!("{call} failed: {}", self.control.describe(&who))),
            })?;
        let parts =
            parts.iter().map(|part| bootstrap::decode(part).cannot("read a rank's message"));
        let parts: Vec<Part> = parts.collect::<Result<_>>()?;
        if let Some(error) = disagreement(&parts) {
            return Err(error);
        }
        part.outcome?;
        let values = parts.into_iter().enumerate().map(|(rank, part)| match part.outcome {
            Ok(bytes) => bootstrap::decode(&bytes).cannot("read a rank's message"),
            Err(cause) => Err(self
                .control
                .blame_a_peer(format!("`{}` failed on rank {rank}: {cause}", self.name))),
        });
        values.collect()
    }

    /// This rank's value, if every rank has one.
    pub(crate) fn all_ok<T>(&mut self, mine: Result<T>) -> Result<T> {
        self.gather(mine.as_ref().map(drop).map_err(Error::clone))?;
        mine
    }
}

/// Names the first field that differs, and who gave what.
fn disagreement(parts: &[Part]) -> Option<Error> {
    let first = &parts[0].fields;
    let index =
        (0..first.len()).find(|&i| parts.iter().any(|part| part.fields.get(i) != first.get(i)))?;
    let mut camps: Vec<(&str, Vec<usize>)> = Vec::new();
    for (rank, part) in parts.iter().enumerate() {
        let value = part.fields.get(index).map_or("nothing", |(_, value)| value);
        match camps.iter_mut().find(|(other, _)| *other == value) {
            Some((_, ranks)) => ranks.push(rank),
            None => camps.push((value, vec![rank])),
        }
    }
    let camps: Vec<_> = camps
        .iter()
        .take(8)
        .map(|(value, ranks)| format!("{} gave {value}", name_ranks(ranks)))
        .collect();
    Some(error!(Mismatch, "ranks disagree on {}: {}", first[index].0, camps.join("; ")))
}
