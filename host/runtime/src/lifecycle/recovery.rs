//! Aborting, asking what has failed, and going on with the survivors.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use warpwire_bootstrap::{Departure, DepartureKind, Outcome, Result, ensure, error, name_ranks};

use super::founding::Survivors;
use crate::communicator::Communicator;
use crate::communicator::lineage::Roster;
use crate::hold::Released;
use crate::report;

/// A shrink starts again if a rank fails meanwhile, up to this many times in all.
const ATTEMPTS: usize = 4;

impl Communicator {
    /// Aborts the communicator, like `ncclCommRevoke`, or `ncclCommAbort` without the freeing. All waits, here and on
    /// the peers, end with an error that gives `reason`, and so do later launches and collective calls. Only
    /// [`shrink`](Self::shrink) works afterwards. Any thread can call this, and other communicators are undisturbed.
    pub fn abort(&self, reason: &str) {
        self.0.lineage.aborts.fetch_add(1, Ordering::Relaxed);
        self.0.control.link.fail(None, reason);
    }

    /// Returns the first failure known so far, if any, like `ncclCommGetAsyncError`. It waits for no kernel and no
    /// collective call, so a watchdog thread can poll it. A rank that has merely left is no failure.
    ///
    /// # Errors
    /// - The error of [`DevComm::check`](crate::devcomm::DevComm::check), if one of this rank's devcomms is poisoned.
    /// - `Aborted` if this rank has aborted.
    /// - `PeerFailed` if another rank has aborted or died, or has had a fault on a devcomm that this rank still
    ///   holds.
    /// - `Timeout` if a collective call has timed out.
    /// - `Invalid` in a forked child.
    pub fn check(&self) -> Result<()> {
        self.0.control.link.refuse_child()?;
        let (control, mut live) = (&self.0.control, self.0.control.statuses());
        live.retain(|status| !status.dropped.load(Ordering::Relaxed));
        live.iter().try_for_each(|status| report::check(control, status))?;
        let matters =
            |who: &Departure| who.devcomm.is_none() || live.iter().any(|one| one.concerns(who));
        match self.failures().into_iter().find(matters) {
            Some(who) if who.rank == self.rank() => {
                Err(error!(Aborted, "{}", control.describe(&who)))
            }
            Some(who) => Err(control.blame_a_peer(control.describe(&who))),
            None => control.link.check().map_err(|cause| control.deadline.advise(cause)),
        }
    }

    /// Returns the ranks that have died or aborted, as far as this one has heard, in ascending order. NCCL has no
    /// equivalent.
    pub fn failed_ranks(&self) -> Vec<usize> {
        let whole = self.failures().into_iter().filter(|who| who.devcomm.is_none());
        Vec::from_iter(whole.map(|who| who.rank).collect::<BTreeSet<_>>())
    }

    fn failures(&self) -> Vec<Departure> {
        let mut all = self.0.control.link.departures(Duration::ZERO, |_| true);
        all.retain(|who| !matches!(who.how, DepartureKind::Left { .. }));
        all
    }

    /// Collective among the survivors: aborts this communicator, and returns a new one of all the ranks that call
    /// this, in their old order, like `ncclCommShrink` with `NCCL_SHRINK_ABORT`. Any rank can have died, rank 0 too,
    /// and all ranks that get a communicator get the same one. It needs new windows and devcomms.
    ///
    /// Ranks whose process has ended, or that have dropped this communicator, cost no time. Those that are merely
    /// silent are awaited until the timeout, unless some caller names them in `without`.
    ///
    /// ```
    /// let sizes = warpwire::Communicator::builder().run_threads(3, |comm| match comm.rank() {
    ///     0 => Ok(0),
    ///     _ => comm.shrink(&[]).map(|survivors| survivors.size()),
    /// })?;
    /// assert_eq!(sizes, [0, 2, 2]);
    /// # Ok::<(), warpwire::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `Invalid` if `without` names this rank or one that is out of range, or in a forked child.
    /// - `PeerFailed` if this rank comes after the others have shrunk without it.
    /// - `Timeout` if the silent ranks outnumber the callers, or are as many and include the lowest rank. They may be
    ///   alive beyond a broken network, and shrinking too.
    /// - `Aborted` if another thread calls [`abort`](Self::abort) meanwhile.
    /// - `Unavailable` if a recovery listener on another machine was unreachable at connect, as behind a firewall.
    /// - The [errors of connecting](crate::lifecycle::Builder#errors), if four attempts fail.
    pub fn shrink(&self, without: &[usize]) -> Result<Self> {
        self.shrink_within(without, self.timeout())
    }

    fn shrink_within(&self, without: &[usize], timeout: Duration) -> Result<Self> {
        self.0.control.link.refuse_child()?;
        let (me, size, lineage) = (self.rank(), self.size(), &self.0.lineage);
        let Roster { recovery_listeners, candidates } = &lineage.roster;
        for &rank in without {
            ensure!(rank < size, "cannot shrink without rank {rank}: there are {size}");
            ensure!(rank != me, "rank {me} cannot shrink without itself");
        }
        let aborts = lineage.aborts.load(Ordering::Relaxed);
        let cause = self.failures().into_iter().find(|who| who.rank != me);
        let cause = cause.map(|who| format!(", after rank {} had failed", who.rank));
        self.0.control.link.fail(None, &format!("it began to shrink{}", cause.unwrap_or_default()));

        let _released = Released::all(&self.0.control);
        let rank_of = |candidate: &usize| candidates.binary_search(candidate).ok();
        let mut attempt = 0;
        loop {
            attempt += 1;
            let named = without.iter().map(|&rank| candidates[rank]).collect();
            let interrupted = || lineage.aborts.load(Ordering::Relaxed) != aborts;
            let (members, link) = match recovery_listeners.agree(named, timeout, interrupted)? {
                Outcome::Agreed(members, link) => (members, link),
                Outcome::LeftOut => {
                    let message = format!("the other ranks have shrunk without rank {me}");
                    return Err(self.0.control.blame_a_peer(message));
                }
                Outcome::Interrupted => {
                    return Err(error!(Aborted, "`shrink` on rank {me} was aborted"));
                }
                Outcome::Outnumbered(silent) => {
                    return Err(error!(
                        Timeout,
                        "`shrink` on rank {me} heard nothing from {} in {:?}, and too few are left \
                         to rule out a broken network; name those that are gone for good; {}",
                        name_ranks(&Vec::from_iter(silent.iter().filter_map(rank_of))),
                        timeout,
                        self.0.control.deadline.advice()
                    ));
                }
            };
            let parent_ranks = members.iter().map(rank_of).collect();
            let roster =
                Roster { recovery_listeners: recovery_listeners.clone(), candidates: members };
            let survivors = Some(Survivors { roster, parent_ranks });
            match link.and_then(|link| self.config().found(link, survivors)) {
                Ok(comm) => {
                    tracing::info!(was = ?self, now = ?comm, "shrunk");
                    return Ok(comm);
                }
                Err(cause) if attempt == ATTEMPTS => {
                    return Err(self.0.control.deadline.advise(cause));
                }
                Err(cause) => tracing::info!(rank = me, %cause, "shrinking again"),
            }
        }
    }
}

/// Shrinks as [`Communicator::shrink`] does, but awaits silent ranks for `patience`.
pub fn shrink_within(
    comm: &Communicator,
    without: &[usize],
    patience: Duration,
) -> Result<Communicator> {
    comm.shrink_within(without, patience)
}
