//! Groups of calls. A call outside any is a group of its own.

use std::cell::RefCell;
use std::sync::Arc;

use warpwire::{Error, ErrorKind, Result};
use warpwire_bootstrap::{OrCannot, error};
use warpwire_capi_common::boundary::catch;

use crate::comm::{self, Comm};
use crate::entry::Status;
use crate::launch::{self, Lane, Work};
use crate::rank::Rank;
use crate::types::{Handle, RawStream};

/// Work on the host that may wait for other ranks, such as connecting.
type Task = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Default)]
struct Group {
    depth: usize,
    lanes: Vec<Lane>,
    /// Each communicator's tasks, in order.
    jobs: Vec<(Arc<Comm>, Vec<Task>)>,
    /// As in NCCL, a call that is refused spoils its group.
    refusal: Option<Error>,
}

thread_local! {
    static OPEN: RefCell<Option<Group>> = const { RefCell::new(None) };
}

pub(crate) fn is_open() -> bool {
    OPEN.try_with(|group| group.borrow().is_some()).unwrap_or(false)
}

/// Lets `add` add to this thread's open group, or else to one that ends at once.
fn join(add: impl FnOnce(&mut Group) -> Result<()>) -> Result<Status> {
    // A destructor that runs at exit may find the thread's variables gone.
    let mut group = OPEN.try_with(RefCell::take).ok().flatten().unwrap_or_default();
    let added = catch(|| add(&mut group));
    if group.depth == 0 {
        return added.and_then(|()| group.end());
    }
    group.refusal = group.refusal.or(added.clone().err());
    OPEN.set(Some(group));
    added.map(Status::from)
}

/// Adds the operations that `prepare` returns, which are for `stream`.
pub(crate) unsafe fn operations<W: IntoIterator<Item = Work>>(
    handle: Handle,
    stream: RawStream,
    prepare: impl FnOnce(&Rank) -> Result<W>,
) -> Result<Status> {
    join(|Group { lanes, .. }| {
        let (comm, rank) = comm::find(handle)?;
        rank.check_active()?;
        for work in prepare(&rank)? {
            let index =
                lanes.iter().position(|lane| Arc::ptr_eq(&lane.comm, &comm)).unwrap_or_else(|| {
                    lanes.push(Lane::new(comm.clone(), rank.clone()));
                    lanes.len() - 1
                });
            lanes[index].add(stream, work);
        }
        Ok(())
    })
}

/// Adds the task that `prepare` returns, with the communicator that reports its progress.
pub(crate) fn task<T>(prepare: impl FnOnce() -> Result<(Arc<Comm>, T)>) -> Result<Status>
where
    T: FnOnce() -> Result<()> + Send + 'static,
{
    join(|Group { jobs, .. }| {
        let (comm, task) = prepare()?;
        match jobs.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &comm)) {
            Some((_, tasks)) => tasks.push(Box::new(task)),
            None => jobs.push((comm, vec![Box::new(task)])),
        }
        Ok(())
    })
}

/// Runs all `tasks` at once, since they may be ranks that wait for each other. It returns the error that has caused
/// the others.
pub(crate) fn concurrently(mut tasks: Vec<Task>) -> Result<()> {
    let Some(last) = tasks.pop() else { return Ok(()) };
    let threads = Vec::from_iter(tasks.into_iter().map(|task| spawn(|| catch(task))));
    let own = catch(last);
    let others = threads.into_iter().map(|thread| thread?.join().expect("its panics are caught"));
    let errors = Vec::from_iter(others.chain([own]).filter_map(Result::err));
    errors.into_iter().min_by_key(|error| error.kind() == ErrorKind::PeerFailed).map_or(Ok(()), Err)
}

pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name("warpwire-nccl".into()).spawn(work).cannot("start a thread")
}

/// Starts `task`, whose progress `comms` report.
fn in_background(comms: Vec<Arc<Comm>>, task: Task) -> Result<()> {
    comms.iter().for_each(|comm| comm.begin_job());
    let end =
        move |outcome: Result<()>| comms.iter().for_each(|comm| comm.end_job(outcome.clone()));
    let end_there = end.clone();
    spawn(move || end_there(catch(task))).map(drop).inspect_err(|cause| end(Err(cause.clone())))
}

impl Group {
    fn end(self) -> Result<Status> {
        let Self { lanes, jobs, refusal, .. } = self;
        refusal.map_or(Ok(()), Err)?;
        let mut status = Status::Success;
        // On a GPU, launching waits for nobody.
        if jobs.is_empty() && lanes.iter().any(|lane| lane.is_emulated() && !lane.comm.blocking) {
            let comms = lanes.iter().map(|lane| lane.comm.clone()).collect();
            in_background(comms, Box::new(|| launch::launch(lanes)))?;
            return Ok(Status::InProgress);
        }
        launch::launch(lanes)?;
        let mut awaited = Vec::new();
        for (comm, tasks) in jobs {
            let all: Task = Box::new(|| tasks.into_iter().try_for_each(|task| task()));
            if comm.blocking {
                awaited.push(all);
            } else {
                in_background(vec![comm], all)?;
                status = Status::InProgress;
            }
        }
        concurrently(awaited).map(|()| status)
    }
}

/// Closes one level of this thread's group, and returns the group if that was the last.
fn close() -> Result<Option<Group>> {
    let mut group = OPEN
        .take()
        .ok_or_else(|| error!(Unavailable, "this thread has not called ncclGroupStart"))?;
    group.depth -= 1;
    if group.depth == 0 {
        return Ok(Some(group));
    }
    OPEN.set(Some(group));
    Ok(None)
}

calls!(
    fn ncclGroupStart() -> Result<()> {
        OPEN.with_borrow_mut(|group| group.get_or_insert_default().depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() -> Result<Status> {
        close()?.map_or(Ok(Status::Success), Group::end)
    }

    fn ncclGroupSimulateEnd(_estimate: *mut ()) -> Result<()> {
        close()?;
        Err(error!(
            Unavailable,
            "warpwire cannot estimate a group's time; the group was ended without running"
        ))
    }
);
