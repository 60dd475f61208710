//! What the library and a communicator say about themselves.

use std::ffi::c_int;

use warpwire::Result;
use warpwire_bootstrap::error;
use warpwire_capi_common::pointers::Out;

use crate::comm::{self, COMMS};
use crate::entry::{self, Status};
use crate::rank::Rank;
use crate::types::{EncryptionConfig, Handle, Header, Properties, VERSION, Versioned};

unsafe fn answer(
    comm: Handle,
    name: &str,
    out: *mut c_int,
    read: fn(&Rank) -> usize,
) -> Result<()> {
    Out::new(name, out)?.set(read(&comm::find(comm)?.1) as c_int);
    Ok(())
}

calls!(
    fn ncclGetVersion(version: *mut c_int) -> Result<()> {
        Out::new("version", version).map(|out| out.set(VERSION))
    }

    fn ncclCommCount(comm: Handle, count: *mut c_int) -> Result<()> {
        answer(comm, "count", count, |rank| rank.comm.size())
    }

    fn ncclCommUserRank(comm: Handle, rank: *mut c_int) -> Result<()> {
        answer(comm, "rank", rank, |rank| rank.comm.rank())
    }

    fn ncclCommCuDevice(comm: Handle, device: *mut c_int) -> Result<()> {
        answer(comm, "device", device, Rank::device)
    }

    fn ncclCommGetAsyncError(comm: Handle, status: *mut Status) -> Result<()> {
        let (out, comm) = (Out::new("asyncError", status)?, COMMS.get(comm)?);
        out.set(
            comm.progress().unwrap_or_else(|error| entry::report("ncclCommGetAsyncError", &error)),
        );
        Ok(())
    }

    fn ncclCommQueryProperties(comm: Handle, properties: *mut Properties) -> Result<()> {
        let (_, rank) = comm::find(comm)?;
        let header =
            Properties::read(properties)?.ok_or_else(|| error!(Invalid, "`props` is null"))?.header;
        // Kernels that were built with NVIDIA's device headers cannot run here, so all of that is reported absent.
        let known = Properties {
            header,
            rank: rank.comm.rank() as c_int,
            ranks: rank.comm.size() as c_int,
            cuda_device: rank.device() as c_int,
            nvml_device: -1,
            lsa_teams: rank.comm.size() as c_int,
            host_rma: [1, 0, 0, 0],
            hash: rank.hash,
            ..Properties::default()
        };
        let bytes = properties.cast::<u8>();
        bytes.add(size_of::<Header>()).write_bytes(0, header.size - size_of::<Header>());
        bytes.copy_from_nonoverlapping(
            (&raw const known).cast(),
            header.size.min(size_of::<Properties>()),
        );
        Ok(())
    }

    fn ncclSetEncryption(config: *const EncryptionConfig) -> Result<()> {
        match EncryptionConfig::read(config)?
            .ok_or_else(|| error!(Invalid, "`config` is null"))?
            .mode
        {
            0 => Ok(()),
            _ => Err(error!(
                Unavailable,
                "warpwire authenticates its connections, but cannot encrypt them"
            )),
        }
    }
);

// NCCL reads its logging variables again. Ours are read once, at the first communicator.
symbols!(
    fn ncclResetDebugInit() {}

    fn ncclResetDebugInitInternal() {}
);
