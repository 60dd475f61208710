//! What our own `nccl_device.h` calls. `nccl_device/host.h` and `types.h` declare the same structs.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use warpwire::{Requirements, Result};
use warpwire_bootstrap::{ensure, error};
use warpwire_capi_common::pointers::{Out, below, give};
use warpwire_capi_common::windows::{Placed, addresses};
use warpwire_runtime::foreign::{self, ForeignComm};

use crate::entry::Status;
use crate::rank::{Created, DEVCOMMS, WINDOWS};
use crate::types::Handle;
use crate::{comm, group};

#[repr(C)]
struct Facts {
    rank: c_int,
    ranks: c_int,
    cuda_device: c_int,
    lsa_size: c_int,
    is_gdaki: c_int,
}

/// The signals and counters are each context's.
#[repr(C)]
#[derive(Clone, Copy)]
struct Request {
    contexts: i64,
    signals: i64,
    counters: i64,
    barriers: i64,
    bytes: i64,
    queue_depth: i64,
    traffic_class: i64,
    multimem: i64,
}

#[repr(C)]
struct DevComm {
    ours: ForeignComm,
    handle: Handle,
    resource_window: Handle,
    rank: c_int,
    ranks: c_int,
    lsa_rank: c_int,
    lsa_size: c_int,
}

fn count(name: &str, number: i64) -> Result<usize> {
    number
        .try_into()
        .map_err(|_| error!(Invalid, "the requirements have a negative number of {name}"))
}

impl Request {
    fn requirements(self) -> Result<Requirements> {
        ensure!(self.multimem == 0, "warpwire has no multimem");
        let contexts = count("contexts", self.contexts)?;
        let mut wanted = Requirements::new()
            .contexts(contexts)
            .signals(count("signals", self.signals)?.saturating_mul(contexts))
            .counters(count("counters", self.counters)?.saturating_mul(contexts))
            .barriers(count("barriers", self.barriers)?);
        if let depth @ 1.. = count("queue slots", self.queue_depth)? {
            wanted = wanted.queue_depth(depth.next_power_of_two().max(4));
        }
        // A program for NCCL 2.28 has no such field, and leaves it zero.
        if self.traffic_class > 0 {
            wanted = wanted.traffic_class(below("ginTrafficClass", self.traffic_class, 256)? as u8);
        }
        Ok(wanted)
    }
}

calls!(
    fn warpwireNcclQuery(comm: Handle, version: c_uint, facts: *mut Facts) -> Result<()> {
        foreign::check_version(version)?;
        let (_, rank) = comm::find(comm)?;
        let known = Facts {
            rank: rank.comm.rank() as c_int,
            ranks: rank.comm.size() as c_int,
            cuda_device: rank.device() as c_int,
            lsa_size: rank.lsa.len() as c_int,
            is_gdaki: foreign::is_gdaki(&rank.comm).into(),
        };
        give("props", facts, known)
    }

    fn warpwireNcclDevCommCreate(
        comm: Handle,
        version: c_uint,
        request: *const Request,
        out: *mut DevComm,
    ) -> Result<Status> {
        group::task(|| {
            foreign::check_version(version)?;
            let request = *request
                .as_ref()
                .ok_or_else(|| error!(Invalid, "`reqs` or `outDevComm` is null"))?;
            let (out, (comm, rank)) = (Out::new("outDevComm", out)?, comm::find(comm)?);
            let (wanted, bytes) = (request.requirements()?, count("bytes", request.bytes)?);
            rank.check_active()?;
            Ok((comm, move || {
                rank.await_ranks("ncclDevCommCreate")?;
                let devcomm = rank.comm.devcomm(wanted.timeout(rank.options.patience))?;
                let register = || {
                    let window = rank.comm.window::<u8>("resources", bytes)?;
                    rank.register(Arc::new(Placed {
                        addresses: addresses(&window.local()),
                        window,
                    }))
                };
                let resource_window = (bytes > 0).then(register).transpose()?.unwrap_or_default();
                let ours = foreign::export(&devcomm);
                let created = Created {
                    devcomm,
                    resource_window: resource_window.addr(),
                    owner: rank.owner(),
                };
                out.set(DevComm {
                    ours,
                    handle: DEVCOMMS.insert(created),
                    resource_window,
                    rank: rank.comm.rank() as c_int,
                    ranks: rank.comm.size() as c_int,
                    lsa_rank: (rank.comm.rank() - rank.lsa.start) as c_int,
                    lsa_size: rank.lsa.len() as c_int,
                });
                Ok(())
            }))
        })
    }

    fn warpwireNcclDevCommDestroy(comm: Handle, handle: Handle) -> Result<()> {
        let owner = comm::find(comm)?.1.owner();
        ensure!(
            DEVCOMMS.get(handle)?.owner == owner,
            "the devcomm belongs to another communicator"
        );
        let created = DEVCOMMS.remove(handle)?;
        if created.resource_window != 0 {
            WINDOWS.remove(created.resource_window as Handle)?;
        }
        // With WARPWIRE_ON_FAULT=continue, this may be the program's last chance to hear of a fault.
        created.devcomm.check()
    }

    fn warpwireNcclPointer(
        window: Handle,
        offset: usize,
        peer: c_int,
        is_lsa: bool,
        pointer: *mut *mut c_void,
    ) -> Result<()> {
        let window = WINDOWS.get(window)?;
        let all = foreign::addresses(&window.placed.window);
        let peer = match is_lsa {
            true => window.lsa.start + below("lsaRank", peer, window.lsa.len())?,
            false => below("peer", peer, all.len())?,
        };
        below("offset", offset, window.placed.window.len_on(peer).unwrap_or(0) + 1)?;
        let address = if window.lsa.contains(&peer) { all[peer] as usize + offset } else { 0 };
        give("outPtr", pointer, address as *mut _)
    }
);
