//! The communicator.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use warpwire::{Communicator, Settings};
use warpwire_bootstrap::{Mailbox, Token};
use warpwire_runtime::layer;

use crate::error::{InvalidError, OrRaise, unsigned};
use crate::waiting::{Owned, collective};

/// A rank, the job's size, rank 0's address, and the key.
pub(crate) type JobParts = (usize, usize, String, String);

/// It is empty once it has been used.
#[pyclass(frozen)]
pub(crate) struct Invitation(Owned<Mutex<Option<warpwire::Invitation>>>);

#[pymethods]
impl Invitation {
    fn jobs(&self) -> PyResult<Vec<JobParts>> {
        let parts = |job: warpwire::Job| {
            let key = warpwire_bootstrap::key_of(&job).or_raise()?;
            Ok((job.rank(), job.size(), job.root().to_owned(), key))
        };
        self.0.lock().iter().flat_map(warpwire::Invitation::jobs).map(parts).collect()
    }
}

#[pyclass(frozen)]
pub(crate) struct Comm(pub(crate) Owned<Communicator>);

impl From<Communicator> for Comm {
    fn from(comm: Communicator) -> Self {
        Self(comm.into())
    }
}

#[pymethods]
impl Comm {
    /// Its rank, size, GPU, share of the SMs, and deadline in seconds.
    fn facts(&self) -> (usize, usize, Option<usize>, usize, f64) {
        let (comm, gpu) = (&self.0, self.0.gpu().map(|gpu| gpu.ordinal));
        (comm.rank(), comm.size(), gpu, comm.sms(), comm.timeout().as_secs_f64())
    }

    fn route(&self, peer: usize) -> Option<String> {
        self.0.route(peer).map(|route| route.to_string())
    }

    fn direct_mailboxes(&self) -> Option<Vec<Token>> {
        layer::direct_mailboxes(&self.0)
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        collective(py, &self.0, || self.0.barrier())
    }

    fn all_gather(&self, py: Python<'_>, part: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        collective(py, &self.0, || self.0.all_gather(part))
    }

    fn split(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = unsigned)] colour: Option<usize>,
        key: i64,
    ) -> PyResult<Option<Self>> {
        Ok(collective(py, &self.0, || self.0.split(colour, key))?.map(Self::from))
    }

    fn shrink(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = unsigned)] without: Vec<usize>,
    ) -> PyResult<Self> {
        collective(py, &self.0, || self.0.shrink(&without)).map(Self::from)
    }

    fn invite(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = unsigned)] count: usize,
        at: Option<(String, String)>,
    ) -> PyResult<Invitation> {
        let invitation = collective(py, &self.0, || match at {
            Some((root, key)) => self.0.invite_at(count, &root, &key),
            None => self.0.invite(count),
        })?;
        Ok(Invitation(Mutex::new(Some(invitation)).into()))
    }

    fn grow(
        &self,
        py: Python<'_>,
        invitation: &Invitation,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let taken = invitation.0.lock().take();
        let taken = taken.ok_or_else(|| InvalidError::new_err("the invitation has been used"))?;
        let invitation = timeout.into_iter().fold(taken, warpwire::Invitation::timeout);
        collective(py, &self.0, || self.0.grow(invitation)).map(Self::from)
    }

    fn parent_ranks(&self) -> Vec<Option<usize>> {
        self.0.parent_ranks().to_vec()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.abort(reason));
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.check()).or_raise()
    }

    fn failed_ranks(&self) -> Vec<usize> {
        self.0.failed_ranks()
    }

    fn check_present(&self, ranks: Vec<usize>) -> PyResult<()> {
        layer::check_present(&self.0, &ranks).or_raise()
    }

    fn count(
        &self,
        #[pyo3(from_py_with = unsigned)] transfers: Vec<(bool, usize)>,
    ) -> PyResult<()> {
        layer::link(&self.0).map(|link| link.count(&transfers)).or_raise()
    }

    fn count_signals(
        &self,
        sends: bool,
        #[pyo3(from_py_with = unsigned)] peers: Vec<usize>,
        #[pyo3(from_py_with = unsigned)] count: u64,
    ) -> PyResult<()> {
        layer::link(&self.0).map(|link| link.count_signals(sends, &peers, count)).or_raise()
    }

    fn close_ledger(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| layer::link(&self.0).map(|link| link.close_ledger())).or_raise()
    }
}

/// Whether the rank of this machine that has this mailbox is still there.
#[pyfunction]
pub(crate) fn mailbox_exists(name: Token) -> bool {
    Mailbox::exists(name)
}

/// Says that the process is exiting. With `failed`, its status will not be 0.
#[pyfunction]
pub(crate) fn exiting(failed: bool) {
    warpwire_bootstrap::exiting(failed);
}

/// A setting's name, value, source and help.
type Row = (&'static str, Option<String>, String, &'static str);

/// The settings of `comm`, or else of the environment.
#[pyfunction]
pub(crate) fn settings(comm: Option<&Comm>) -> Vec<Row> {
    let settings = comm.map_or_else(Settings::from_env, |comm| comm.0.settings().clone());
    settings.iter().map(|one| (one.name, one.value, one.source.to_string(), one.help)).collect()
}
