//! What an `ncclComm_t` stands for. It exists before its ranks have connected, and after that has failed.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use warpwire::{Error, Result};
use warpwire_bootstrap::error;
use warpwire_capi_common::handles::Handles;
use warpwire_runtime::lifecycle::meeting::Meeting;

use crate::entry::Status;
use crate::rank::{Phase, Rank};
use crate::types::Handle;

pub(crate) static COMMS: Handles<Comm> = Handles::new("communicator");

pub(crate) struct Comm {
    pub(crate) blocking: bool,
    state: Mutex<State>,
    settled: Condvar,
}

#[derive(Default)]
struct State {
    rank: Option<Arc<Rank>>,
    /// While it connects.
    meeting: Option<Arc<Meeting>>,
    /// How many jobs are running in the background.
    pending: usize,
    /// What ended connecting, or a job in the background.
    error: Option<Error>,
    closed: bool,
}

/// Returns the communicator of `handle` and its rank, once no job of its runs in the background.
pub(crate) fn find(handle: Handle) -> Result<(Arc<Comm>, Arc<Rank>)> {
    let comm = COMMS.get(handle)?;
    let rank = comm.rank()?;
    Ok((comm, rank))
}

fn closed() -> Error {
    error!(Aborted, "the communicator has been aborted or destroyed")
}

impl Comm {
    pub(crate) fn new(blocking: bool) -> Arc<Self> {
        Arc::new(Self { blocking, state: Mutex::default(), settled: Condvar::new() })
    }

    pub(crate) fn rank(&self) -> Result<Arc<Rank>> {
        let mut state = self.state.lock();
        self.settled.wait_while(&mut state, |state| state.pending > 0 && !state.closed);
        state.rank.clone().ok_or_else(|| match &state.error {
            _ if state.closed => closed(),
            Some(error) => error.clone(),
            None => error!(
                Unavailable,
                "the communicator is not connected yet; end the group that makes it first"
            ),
        })
    }

    /// Notes the meeting that an abort must end.
    pub(crate) fn attend(&self, meeting: Meeting) -> Arc<Meeting> {
        let (meeting, mut state) = (Arc::new(meeting), self.state.lock());
        match state.closed {
            true => meeting.abort("it was aborted while it connected"),
            false => state.meeting = Some(meeting.clone()),
        }
        meeting
    }

    /// Takes the outcome of connecting.
    pub(crate) fn connected(&self, outcome: Result<Rank>) -> Result<()> {
        let mut state = self.state.lock();
        state.meeting = None;
        match outcome {
            Ok(_) if state.closed => Err(closed()),
            Ok(rank) => {
                state.rank = Some(Arc::new(rank));
                Ok(())
            }
            Err(error) => Err(state.error.insert(error).clone()),
        }
    }

    pub(crate) fn begin_job(&self) {
        self.state.lock().pending += 1;
    }

    pub(crate) fn end_job(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        state.pending -= 1;
        state.error = state.error.take().or(outcome.err());
        self.settled.notify_all();
    }

    /// What `ncclCommGetAsyncError` reports.
    pub(crate) fn progress(&self) -> Result<Status> {
        let state = self.state.lock();
        let (rank, pending) = (state.rank.clone(), state.pending > 0);
        match &rank {
            Some(rank) if *rank.phase.lock() == Phase::Revoked => {}
            _ => state.error.clone().map_or(Ok(()), Err)?,
        }
        drop(state);
        // What a revoke has ended is no error.
        if let Some(rank) = rank.filter(|rank| *rank.phase.lock() != Phase::Revoked) {
            rank.check_own().and_then(|()| rank.comm.check())?;
        }
        Ok(if pending { Status::InProgress } else { Status::Success })
    }

    /// Returns the rank without waiting for its jobs.
    pub(crate) fn rank_now(&self) -> Option<Arc<Rank>> {
        self.state.lock().rank.clone()
    }

    /// Refuses all later calls, ends connecting, and hands over the rank.
    pub(crate) fn close(&self) -> Option<Arc<Rank>> {
        let mut state = self.state.lock();
        state.closed = true;
        state.meeting.iter().for_each(|meeting| meeting.abort("it was aborted while it connected"));
        self.settled.notify_all();
        state.rank.take()
    }
}
