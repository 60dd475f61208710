//! Puts and signals.

use std::ffi::{c_int, c_uint, c_void};

use warpwire::Result;
use warpwire_bootstrap::ensure;
use warpwire_capi_common::memory::{buffer, bytes_of};
use warpwire_capi_common::pointers::{below, slice};

use crate::entry::Status;
use crate::group;
use crate::launch::{Stage, Work};
use crate::memory::window_of;
use crate::rank::Rank;
use crate::types::{self, Handle, RawStream, WaitDescriptor};

/// Returns the peer, and the `Rma`'s signal for `signal` of `context`.
fn locate(rank: &Rank, peer: c_int, signal: c_int, context: c_int) -> Result<(usize, usize)> {
    let (signals, contexts) = (rank.options.signals, rank.options.contexts);
    let index = below("ctx", context, contexts)? * signals + below("sigIdx", signal, signals)?;
    Ok((below("peer", peer, rank.comm.size())?, index))
}

calls!(
    fn ncclPutSignal(
        from: *const c_void,
        count: usize,
        datatype: c_int,
        peer: c_int,
        window: Handle,
        offset: usize,
        signal: c_int,
        context: c_int,
        flags: c_uint,
        comm: Handle,
        stream: RawStream,
    ) -> Result<Status> {
        group::operations(comm, stream, |rank| {
            below("flags", flags, 1)?;
            let (peer, signal) = locate(rank, peer, signal, context)?;
            let (window, bytes) = (
                &window_of(rank, window)?.placed.window,
                bytes_of(count, types::dtype(datatype)?.size())?,
            );
            let room = window.len_on(peer).unwrap_or(0);
            ensure!(
                offset.saturating_add(bytes) <= room,
                "{bytes} bytes at offset {offset} are out of bounds: the window has {room} on rank {peer}"
            );
            let (to, from) = (
                window.slice(offset..offset + bytes)?,
                buffer(&rank.comm, "localbuff", from, bytes)?,
            );
            Ok([Work::step(Stage::Puts, move |rank, stream| {
                rank.rma.put_signal(stream, peer, &to, &from, signal)
            })])
        })
    }

    fn ncclSignal(
        peer: c_int,
        signal: c_int,
        context: c_int,
        flags: c_uint,
        comm: Handle,
        stream: RawStream,
    ) -> Result<Status> {
        group::operations(comm, stream, |rank| {
            below("flags", flags, 1)?;
            let (peer, signal) = locate(rank, peer, signal, context)?;
            Ok([Work::step(Stage::Puts, move |rank, stream| rank.rma.signal(stream, peer, signal))])
        })
    }

    fn ncclWaitSignal(
        count: c_int,
        descriptors: *const WaitDescriptor,
        comm: Handle,
        stream: RawStream,
    ) -> Result<Status> {
        group::operations(comm, stream, |rank| {
            let descriptors =
                slice("signalDescs", descriptors, below("nDesc", count, usize::MAX)?)?;
            let wait = |&WaitDescriptor { count, peer, signal, context }| {
                let ((peer, signal), count) =
                    (locate(rank, peer, signal, context)?, below("opCnt", count, usize::MAX)?);
                Ok(Work::step(Stage::Waits, move |rank, stream| {
                    rank.rma.wait_signal(stream, [peer], signal, count as u64)
                }))
            };
            descriptors.iter().map(wait).collect::<Result<Vec<_>>>()
        })
    }
);
