//! Looking for signals from the host. No kernel waits, so an idle server holds no SM, and a timeout poisons nothing.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_abi::Status;
use warpwire_bootstrap::{Result, ensure};
use warpwire_kernels::rma::{meet, op};
use warpwire_task::clock::Instant;

use super::Rma;
use crate::memory::Buffer;
use crate::queue::Grid;
use crate::stream::{Sequence, Stream};

/// A wait looks without a pause for this long. After that it sleeps for an eighth of the time waited so far, and at
/// most this long.
const EAGER: Duration = Duration::from_millis(1);

/// How [`Rma::wait_any`] ended. Each index is a position in its list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitOutcome {
    /// This signal has come, and has been consumed.
    Signal(usize),
    /// No signal has come, and the sender of this one has failed or left.
    PeerGone(usize),
    /// No signal came in time.
    TimedOut,
}

#[derive(Default)]
pub(super) struct Polling {
    /// A stream of its own, so that a look queues behind none of the caller's work, and the kernel's list.
    tools: Mutex<Option<(Stream, Buffer<u64>)>>,
    /// Where in its list the next wait starts, so that a busy sender starves no other.
    turn: AtomicUsize,
}

impl Rma {
    /// Returns how many times `peer` has sent `signal`, less what waits have consumed so far, like
    /// `nvshmem_signal_fetch` from the host. It consumes nothing, and waits for no peer and none of your streams. Work
    /// that is enqueued afterwards sees the puts that came before those signals.
    ///
    /// # Errors
    /// `Invalid` if `peer` or `signal` is out of range, and the [common errors](Rma#errors).
    pub fn poll_signal(&self, peer: usize, signal: usize) -> Result<u64> {
        self.check_peer(peer)?;
        self.check_signal(signal)?;
        Ok(self.look(&[(peer, signal)], 0, None)?[0])
    }

    /// Blocks the calling thread until one of `signals`, each a peer and a signal's number, has come `count` more times
    /// than waits have consumed, and consumes those. It is like `nvshmem_uint64_wait_until_any` from the host. Work
    /// that is enqueued afterwards sees the puts that came before those signals.
    ///
    /// It gives up after `timeout`, which can be zero, or if nothing has come and one of the peers is gone. Neither
    /// consumes or poisons anything. A [`wait_signal`](Self::wait_signal) that is still on a stream is served first.
    ///
    /// # Errors
    /// `Invalid` if `signals` is empty, if a peer or signal is out of range, or if `count` is zero. See also the
    /// [common errors](Rma#errors).
    pub fn wait_any(
        &self,
        signals: &[(usize, usize)],
        count: u64,
        timeout: Duration,
    ) -> Result<WaitOutcome> {
        ensure!(!signals.is_empty(), "`wait_any` needs at least one signal to wait for");
        ensure!(count > 0, "`wait_any` needs a count of at least 1");
        for &(peer, signal) in signals {
            self.check_peer(peer)?;
            self.check_signal(signal)?;
        }
        let began = Instant::now();
        loop {
            // Before the look, which then finds all that such a peer has delivered.
            let gone = signals.iter().position(|&(peer, _)| self.is_gone(peer));
            if let Some(index) = self.take_any(signals, count)? {
                return Ok(WaitOutcome::Signal(index));
            }
            let waited = began.elapsed();
            match gone {
                Some(index) => return Ok(WaitOutcome::PeerGone(index)),
                None if waited >= timeout => return Ok(WaitOutcome::TimedOut),
                None if waited < EAGER => {}
                None => std::thread::sleep((waited / 8).min(EAGER).min(timeout - waited)),
            }
        }
    }

    fn is_gone(&self, peer: usize) -> bool {
        // This acquires the stores of the status page's watcher.
        self.devcomm.resources.status.word(Status::gone(peer as u32)).load(Ordering::Acquire) != 0
    }

    fn take_any(&self, signals: &[(usize, usize)], count: u64) -> Result<Option<usize>> {
        self.check()?;
        let come = if signals.len() == 1 { vec![count] } else { self.look(signals, 0, None)? };
        let first = self.polling.turn.load(Ordering::Relaxed) % signals.len();
        for index in (first..signals.len()).chain(0..first).filter(|&index| come[index] >= count) {
            let (peer, signal) = signals[index];
            let waits = &self.waits_for(signal, peer..peer + 1)[0];
            if self.look(&[(peer, signal)], count, Some(waits))?[0] >= count {
                self.polling.turn.store(index + 1, Ordering::Relaxed);
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Returns how many of each signal had come, and takes `count` of it as one of `waits`. Those that are still on a
    /// stream have the first claim, so it then finds none.
    fn look(
        &self,
        signals: &[(usize, usize)],
        count: u64,
        waits: Option<&Sequence>,
    ) -> Result<Vec<u64>> {
        self.check()?;
        let (comm, words) = (&self.devcomm.comm, 2 * signals.len());
        let mut tools = self.polling.tools.lock();
        if waits.is_some_and(Sequence::is_busy) {
            return Ok(vec![0; signals.len()]);
        }
        let new_list = || comm.host_buffer(words.next_power_of_two());
        let (stream, list) = match tools.take() {
            Some((stream, list)) if list.len() >= words => (stream, list),
            Some((stream, _)) => (stream, new_list()?),
            None => (comm.stream()?, new_list()?),
        };
        let pairs = list.as_ptr().cast::<[u64; 2]>();
        for (index, &(peer, signal)) in signals.iter().enumerate() {
            // SAFETY: this is host memory with room for every pair, and the last kernel that used it is over.
            unsafe { pairs.add(index).write([peer as u64, signal as u64]) };
        }
        let call = meet(op::LOOK, 0, 0, 0, count, &list.first(words).cast::<u32>()?);
        let launch = || self.devcomm.launch(&stream, Grid::new(1, 32).for_call("wait_any"), &call);
        waits.map_or_else(launch, |waits| waits.run(&stream, launch))?;
        stream.synchronize()?;
        // SAFETY: as above.
        let come = (0..signals.len()).map(|index| unsafe { pairs.add(index).read() }[0]).collect();
        // Only now, so that a list is not used again if its kernel may still be running.
        *tools = Some((stream, list));
        Ok(come)
    }
}
