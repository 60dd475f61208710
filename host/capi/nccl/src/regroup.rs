//! Making a communicator from another: split, shrink and grow.

use std::ffi::c_int;

use warpwire::{Communicator, MAX_RANKS, Result, Transfer};
use warpwire_bootstrap::{ensure, error};
use warpwire_capi_common::pointers::{Out, below, slice};
use warpwire_runtime::layer;
use warpwire_runtime::lifecycle::meeting::Meeting;
use warpwire_runtime::lifecycle::recovery::shrink_within;

use crate::comm::{self, COMMS, Comm};
use crate::entry::Status;
use crate::group;
use crate::init::{Unconnected, builder_here, place, unique_id};
use crate::options::Options;
use crate::rank::{Phase, Rank};
use crate::types::{Config, Handle, Id};

/// `NCCL_SPLIT_NOCOLOR`.
const NO_COLOUR: c_int = -1;
/// `NCCL_SHRINK_ABORT`.
const SHRINK_ABORT: usize = 1;

/// Collective: hands `child` to the caller.
fn adopt(out: &Out<Handle>, child: Communicator, options: Options) -> Result<()> {
    let comm = Comm::new(options.blocking);
    comm.connected(Rank::new(child, options))?;
    out.set(COMMS.insert(comm));
    Ok(())
}

/// Collective among `members`: connects them anew, and leaves the parent as it is. Its other ranks take no part, so
/// the id travels by sends and receives.
fn regroup(parent: &Rank, members: Vec<usize>) -> Result<Communicator> {
    let Rank { comm, collectives, .. } = parent;
    let rank = members.partition_point(|&member| member < comm.rank());
    let id = comm.buffer_from(&if rank == 0 { unique_id()?.0 } else { [0; 128] })?;
    let transfers = match rank {
        0 => members[1..].iter().map(|&member| Transfer::send(&id, member)).collect(),
        _ => vec![Transfer::recv(&id, members[0])],
    };
    let stream = comm.stream()?;
    collectives.batch(&stream, &transfers)?;
    let id = stream.read(&id)?.try_into().expect("it is as long as an id");
    let place = (rank, members.len());
    Meeting::from_parent(comm, members, &id, place, parent.options.patience)?.connect()
}

/// Collective among the ranks that are not `excluded`: ends the parent's operations, and goes on without those.
fn survive(parent: &Rank, excluded: &[usize], members: usize) -> Result<Communicator> {
    *parent.phase.lock() = Phase::Revoked;
    let _released = layer::release_streams(&parent.comm);
    let child = shrink_within(&parent.comm, excluded, parent.options.patience)?;
    parent.drain();
    let is_missing =
        |rank: &usize| !excluded.contains(rank) && !child.parent_ranks().contains(&Some(*rank));
    let missing = Vec::from_iter((0..parent.comm.size()).filter(is_missing));
    match child.size() == members {
        true => Ok(child),
        false => Err(error!(
            PeerFailed,
            "the new communicator would also lack {}, which the list does not exclude",
            warpwire_bootstrap::name_ranks(&missing)
        )),
    }
}

calls!(
    fn ncclCommSplit(
        comm: Handle,
        colour: c_int,
        key: c_int,
        child: *mut Handle,
        config: *const Config,
    ) -> Result<Status> {
        group::task(|| {
            let (out, (comm, parent)) = (Out::new("newcomm", child)?, comm::find(comm)?);
            out.set(std::ptr::null_mut());
            let colour = (colour != NO_COLOUR).then_some(colour.cast_unsigned() as usize);
            let options = Options::read(config, Some(parent.options))?;
            Ok((comm, move || {
                parent.await_ranks("ncclCommSplit")?;
                parent
                    .comm
                    .split(colour, key.into())?
                    .map_or(Ok(()), |child| adopt(&out, child, options))
            }))
        })
    }

    fn ncclCommShrink(
        comm: Handle,
        excluded: *const c_int,
        count: c_int,
        child: *mut Handle,
        config: *const Config,
        flags: c_int,
    ) -> Result<Status> {
        group::task(|| {
            let (out, comm) = (Out::new("newcomm", child)?, COMMS.get(comm)?);
            out.set(std::ptr::null_mut());
            let aborts = below("shrinkFlags", flags, 2)? == SHRINK_ABORT;
            // The job in progress may be what the caller gives up on.
            let parent = comm.rank_now().filter(|_| aborts).map_or_else(|| comm.rank(), Ok)?;
            let (me, ranks) = (parent.comm.rank(), parent.comm.size());
            let excluded =
                slice("excludeRanksList", excluded, below("excludeRanksCount", count, MAX_RANKS)?)?;
            let excluded = excluded.iter().map(|&rank| below("excludeRanksList", rank, ranks));
            let excluded = excluded.collect::<Result<Vec<_>>>()?;
            ensure!(!excluded.contains(&me), "rank {me} is excluded, and must not call this");
            let members = Vec::from_iter((0..ranks).filter(|rank| !excluded.contains(rank)));
            let options = Options::read(config, Some(parent.options))?;
            Ok((comm, move || {
                let size = members.len();
                // A survivor whose parent has failed aborts it, which sends the others the same way.
                let beside = (!aborts && parent.check_active().is_ok())
                    .then(|| regroup(&parent, members).ok());
                adopt(
                    &out,
                    beside.flatten().map_or_else(|| survive(&parent, &excluded, size), Ok)?,
                    options,
                )
            }))
        })
    }

    fn ncclCommGetUniqueId(comm: Handle, id: *mut Id) -> Result<()> {
        comm::find(comm)?;
        Out::new("uniqueId", id)?.set(unique_id()?);
        Ok(())
    }

    fn ncclCommGrow(
        comm: Handle,
        ranks: c_int,
        id: *const Id,
        rank: c_int,
        grown: *mut Handle,
        config: *const Config,
    ) -> Result<Status> {
        group::task(|| {
            let (out, id) = (Out::new("newcomm", grown)?, id.as_ref().copied());
            out.set(std::ptr::null_mut());
            let parent =
                (!comm.is_null()).then(|| comm::find(comm)).transpose()?.map(|(_, parent)| parent);
            let options = Options::read(config, parent.as_ref().map(|parent| parent.options))?;
            let attend: Box<dyn FnOnce() -> Result<Meeting> + Send> = match parent {
                None => {
                    let (place, id) = (
                        place(rank, ranks)?,
                        id.ok_or_else(|| error!(Invalid, "a new rank needs the `uniqueId`"))?,
                    );
                    let builder = builder_here(&options, place.1)?;
                    Box::new(move || Meeting::new(&builder, &id.0, place, options.patience))
                }
                Some(parent) => {
                    let (old, (_, ranks)) = (parent.comm.size(), place(0, ranks)?);
                    ensure!(
                        rank == -1,
                        "`rank` is {rank}, and a rank of the old communicator gives -1"
                    );
                    ensure!(
                        ranks > old,
                        "`nRanks` is {ranks}, and the communicator has {old} already"
                    );
                    Box::new(move || {
                        parent.await_ranks("ncclCommGrow")?;
                        let given =
                            parent.comm.all_gather(id.as_ref().map_or(&[][..], |id| &id.0))?;
                        let id = given.into_iter().find_map(|id| id.try_into().ok());
                        let id = id.ok_or_else(|| {
                            error!(Invalid, "no rank of the old communicator gave the `uniqueId`")
                        })?;
                        Meeting::from_parent(
                            &parent.comm,
                            (0..old).collect(),
                            &id,
                            (parent.comm.rank(), ranks),
                            options.patience,
                        )
                    })
                }
            };
            let new = Unconnected::new(out, options);
            Ok((new.comm.clone(), move || new.connect(attend())))
        })
    }
);
