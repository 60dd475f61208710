//! Making a communicator from an id.

use std::ffi::c_int;
use std::sync::Arc;

use warpwire::{Builder, Job, MAX_RANKS, Result};
use warpwire_bootstrap::{check_place, ensure};
use warpwire_capi_common::pointers::{Out, below, slice};
use warpwire_runtime::lifecycle::builder::current_gpu;
use warpwire_runtime::lifecycle::meeting::{self, Meeting};

use crate::comm::{COMMS, Comm};
use crate::entry::Status;
use crate::options::Options;
use crate::rank::Rank;
use crate::types::{Config, Handle, Id};
use crate::{environment, group, teardown};

/// A communicator that has been handed to the caller, and is yet to connect.
pub(crate) struct Unconnected {
    pub(crate) comm: Arc<Comm>,
    options: Options,
    handle: usize,
    /// A blocking call that fails, or never runs, takes its handle back.
    out: Option<Out<Handle>>,
}

impl Unconnected {
    pub(crate) fn new(out: Out<Handle>, options: Options) -> Self {
        let comm = Comm::new(options.blocking);
        let handle = COMMS.insert(comm.clone());
        out.set(handle);
        teardown::leave_at_exit();
        Self { comm, options, handle: handle.addr(), out: options.blocking.then_some(out) }
    }

    pub(crate) fn connect(mut self, meeting: Result<Meeting>) -> Result<()> {
        let connected = meeting.and_then(|meeting| self.comm.attend(meeting).connect());
        self.comm.connected(connected.and_then(|comm| Rank::new(comm, self.options)))?;
        self.out = None;
        Ok(())
    }
}

impl Drop for Unconnected {
    fn drop(&mut self) {
        if let Some(out) = &self.out {
            out.set(std::ptr::null_mut());
            let _ = COMMS.remove(self.handle as Handle);
        }
    }
}

pub(crate) fn unique_id() -> Result<Id> {
    environment::start()?;
    meeting::unique_id(&environment::builder(1, None, None)?.settings()).map(Id)
}

pub(crate) fn place(rank: c_int, ranks: c_int) -> Result<(usize, usize)> {
    let ranks = below("nranks", ranks, MAX_RANKS + 1)?;
    check_place(0, ranks)?;
    Ok((below("rank", rank, ranks)?, ranks))
}

/// Returns the builder of a new rank, which takes the calling thread's GPU.
pub(crate) fn builder_here(options: &Options, ranks: usize) -> Result<Builder> {
    let builder = options.builder(ranks)?;
    Ok(current_gpu(&builder)?.into_iter().fold(builder, Builder::gpu))
}

/// The ranks meet at the first id, or where `NCCL_COMM_ID` says.
unsafe fn init(
    out: *mut Handle,
    rank: c_int,
    ranks: c_int,
    ids: Result<&[Id]>,
    config: *const Config,
) -> Result<Status> {
    group::task(|| {
        let out = Out::new("comm", out)?;
        out.set(std::ptr::null_mut());
        let ((rank, ranks), ids, options) =
            (place(rank, ranks)?, ids?, Options::read(config, None)?);
        ensure!((1..=ranks).contains(&ids.len()), "there are {} ids for {ranks} ranks", ids.len());
        let (first, unused) = (ids[0], ids.get(rank).copied().filter(|id| id.0 != ids[0].0));
        let (builder, new) = (builder_here(&options, ranks)?, Unconnected::new(out, options));
        Ok((new.comm.clone(), move || {
            // Its maker may be gone, which does no harm.
            unused.inspect(|id| drop(meeting::withdraw(&id.0)));
            new.connect(match environment::text("NCCL_COMM_ID") {
                Some(root) => {
                    Meeting::at(&builder, &Job::new(rank, ranks, root, ""), options.patience)
                }
                None => Meeting::new(&builder, &first.0, (rank, ranks), options.patience),
            })
        }))
    })
}

calls!(
    fn ncclGetUniqueId(id: *mut Id) -> Result<()> {
        let out = Out::new("uniqueId", id)?;
        out.set(if environment::text("NCCL_COMM_ID").is_some() {
            Id([0; 128])
        } else {
            unique_id()?
        });
        Ok(())
    }

    fn ncclCommInitRank(comm: *mut Handle, ranks: c_int, id: Id, rank: c_int) -> Result<Status> {
        init(comm, rank, ranks, Ok(&[id]), std::ptr::null())
    }

    fn ncclCommInitRankConfig(
        comm: *mut Handle,
        ranks: c_int,
        id: Id,
        rank: c_int,
        config: *const Config,
    ) -> Result<Status> {
        init(comm, rank, ranks, Ok(&[id]), config)
    }

    fn ncclCommInitRankScalable(
        comm: *mut Handle,
        ranks: c_int,
        rank: c_int,
        count: c_int,
        ids: *const Id,
        config: *const Config,
    ) -> Result<Status> {
        let ids = below("nId", count, MAX_RANKS + 1).and_then(|count| slice("commIds", ids, count));
        init(comm, rank, ranks, ids, config)
    }

    fn ncclCommInitAll(comms: *mut Handle, count: c_int, devices: *const c_int) -> Result<()> {
        let ((_, ranks), options) = (place(0, count)?, Options::read(std::ptr::null(), None)?);
        Out::new("comm", comms)?;
        let builder = options.builder(ranks)?;
        let is_emulated = current_gpu(&builder)?.is_none();
        let builder_of = |rank: usize| match devices.is_null() {
            _ if is_emulated => Ok(builder.clone()),
            true => Ok(builder.clone().gpu(rank)),
            false => below("devlist", devices.add(rank).read(), usize::MAX)
                .map(|gpu| builder.clone().gpu(gpu)),
        };
        let builders = (0..ranks).map(builder_of).collect::<Result<Vec<_>>>()?;
        // All ranks are in this process, so nobody else needs to reach the id.
        let id = meeting::unique_id(&Builder::default().interfaces("127.0.0.1").settings())?;
        let mut tasks = Vec::<Box<dyn FnOnce() -> Result<()> + Send>>::new();
        for (rank, builder) in builders.into_iter().enumerate() {
            let new = Unconnected::new(Out::new("comm", comms.add(rank))?, options);
            tasks.push(Box::new(move || {
                new.connect(Meeting::new(&builder, &id, (rank, ranks), options.patience))
            }));
        }
        group::concurrently(tasks)
    }
);
