//! Collective calls on the host: comparing arguments, and failing together.

use std::collections::BTreeMap;
use std::fmt::Display;

use parking_lot::MutexGuard;
use serde::Serialize;
use serde::de::DeserializeOwned;
use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{Answer, Broken, Error, OrCannot, Part, Payload, Result, error};
use warpwire_bootstrap::{reword, with_source};

use crate::control::Control;
use crate::deadline::Deadline;
use crate::report;

/// The most bytes of an argument or an error message that are sent to other ranks.
const LONGEST_TEXT: usize = 8 << 10;

/// One collective call, which can take several all-gathers.
pub struct CollectiveCall<'a> {
    control: &'a Control,
    name: &'static str,
    /// What must be equal on all ranks at the next all-gather.
    fields: Vec<(String, String)>,
    /// The deadline of the next all-gather, if not the usual one.
    patience: Option<Deadline>,
    /// The call's number, whose lock admits one call at a time. A forked child has none, and its first all-gather is
    /// refused.
    number: Option<MutexGuard<'a, u64>>,
}

impl Control {
    pub(crate) fn begin(&self, name: &'static str) -> CollectiveCall<'_> {
        let mut number = (!self.link.is_inherited()).then(|| self.calls.lock());
        number.iter_mut().for_each(|number| **number += 1);
        CollectiveCall {
            control: self,
            name,
            fields: vec![("which call comes next".into(), name.into())],
            patience: None,
            number,
        }
    }
}

impl CollectiveCall<'_> {
    /// Returns the call's number, which is the same on every rank and different for every call.
    pub(crate) fn number(&self) -> u64 {
        self.number.as_deref().copied().unwrap_or(0)
    }

    pub(crate) fn rank(&self) -> usize {
        self.control.link.rank
    }

    /// Makes the next all-gather fail on all ranks unless they all gave this `value`.
    pub fn expect(&mut self, field: &str, value: impl Display) -> &mut Self {
        self.fields.push((format!("the {field} in `{}`", self.name), shorten(value.to_string())));
        self
    }

    /// Gives the next all-gather another deadline.
    pub(crate) fn allow(&mut self, patience: Option<Deadline>) {
        self.patience = patience;
    }

    /// All-gathers: returns every rank's value, in rank order. If any rank has an error instead, all get one, so none
    /// is left waiting. A value that neighbouring ranks have in common is sent once.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, mine: Result<T>) -> Result<Vec<T>> {
        let runs = self.round(mine.map(|value| Payload::ToAll(bootstrap::encode(&value))))?;
        let values = runs.iter().flat_map(|(count, bytes)| std::iter::repeat_n(bytes, *count));
        values.map(|bytes| read(bytes)).collect()
    }

    /// The same for values that differ on every rank, such as addresses. While there is a relay, they do not pass through rank 0.
    pub(crate) fn gather_distinct<T: Serialize + DeserializeOwned>(
        &mut self,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        let Control { relay, link, .. } = self.control;
        if relay.lock().is_none() {
            return self.gather(mine);
        }
        let mine = self.all_ok(mine)?;
        // A relay that fails is closed at once, which ends its partners' waits.
        let relayed = relay.lock().take().and_then(|relay| {
            let all = relay.all_gather((link.rank, link.size), bootstrap::encode(&mine));
            let all = all
                .inspect_err(|cause| tracing::debug!(%cause, "rank 0 takes over from the relay"));
            Some((all.ok()?, relay))
        });
        match (self.gather(Ok(relayed.is_some()))?.contains(&false), relayed) {
            (false, Some((all, kept))) => {
                *relay.lock() = Some(kept);
                all.iter().map(|bytes| read(bytes)).collect()
            }
            _ => self.gather(Ok(mine)),
        }
    }

    /// A sparse all-to-all: sends each listed rank its value, and returns the values sent to this rank, by sender. It
    /// fails as [`gather`](Self::gather) does.
    pub(crate) fn deal<T: Serialize + DeserializeOwned>(
        &mut self,
        mine: Result<Vec<(usize, T)>>,
    ) -> Result<BTreeMap<usize, T>> {
        let encode = |(to, value): (usize, T)| (to, bootstrap::encode(&value));
        let hand =
            self.round(mine.map(|all| Payload::ToEach(all.into_iter().map(encode).collect())))?;
        hand.iter().map(|(from, bytes)| Ok((*from, read(bytes)?))).collect()
    }

    fn round(&mut self, outcome: Result<Payload>) -> Result<Vec<(usize, Vec<u8>)>> {
        self.control.link.refuse_child()?;
        let (link, patience) = (&self.control.link, self.patience.take());
        let deadline = patience.as_ref().unwrap_or(&self.control.deadline);
        let outcome = outcome.map_err(|cause| deadline.advise(cause));
        let own = outcome.as_ref().err().cloned();
        let outcome = outcome.map_err(|cause| reword(cause, |text| shorten(text.to_owned())));
        let part = Part { fields: std::mem::take(&mut self.fields), outcome };
        let call = format!("`{}` on rank {}", self.name, link.rank);
        let explain = |symptom| report::root_cause(self.control, symptom);
        let exchange = || link.exchange(&call, part, deadline.span);
        let answer = match self.control.checked.get() {
            Some(checked) => checked.gather(exchange),
            None => exchange(),
        };
        let answer = answer.map_err(|why| match why {
            Broken::Other(error) => deadline.advise(error),
            Broken::Departed(who) if who.rank == link.rank => {
                error!(Aborted, "{call} failed: {}", self.control.describe(&who))
            }
            Broken::Departed(who) => {
                self.control.blame_a_peer(format!("{call} failed: {}", self.control.describe(&who)))
            }
        });
        match answer.map_err(explain)? {
            Answer::Refused(error) => Err(explain(error)),
            Answer::Failed { rank, cause } => Err(own.unwrap_or_else(|| {
                let message = format!("`{}` failed on rank {rank}: {cause}", self.name);
                with_source(self.control.blame_a_peer(message), cause)
            })),
            Answer::Gathered(values) | Answer::Dealt(values) => Ok(values),
        }
    }

    /// Returns `mine` if every rank has succeeded, and otherwise an error on all ranks.
    pub fn all_ok<T>(&mut self, mine: Result<T>) -> Result<T> {
        self.round(mine.as_ref().map(|_| Payload::ToAll(Vec::new())).map_err(Error::clone))?;
        mine
    }
}

fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    bootstrap::decode(bytes).cannot("read a rank's message")
}

/// Truncates a long text and appends its hash, so that texts that differ still compare unequal.
fn shorten(text: String) -> String {
    if text.len() <= LONGEST_TEXT {
        return text;
    }
    let (start, hash) =
        (&text[..text.floor_char_boundary(LONGEST_TEXT)], blake3::hash(text.as_bytes()));
    format!("{start}... ({} bytes, hash {:.16})", text.len(), hash.to_hex().as_str())
}
