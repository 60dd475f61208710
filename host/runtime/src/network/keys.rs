//! Registers memory with a NIC, and exchanges the keys.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use warpwire_abi::gdaki::Segment;
use warpwire_bootstrap::{OrCannot, Result, error};
use warpwire_proxy::transport::verbs::Ports;
use warpwire_rdma::{Keys, MemoryRegion, Nic, Ordering, Source};
use warpwire_softnic::Dmabuf;

use crate::collective::CollectiveCall;
use crate::cuda::{Gpu, cu, sys};
use crate::device::Device;
use crate::memory::{Location, Memory};

/// Calls `register` with each way in which the operating system might find the `bytes` of `memory`, until one works.
/// GPU memory is found through a dma-buf, or else by nvidia-peermem. Host segments are mapped for the CPU too, and
/// are found like any host memory.
pub(crate) fn find<T>(
    memory: &Memory,
    bytes: Range<usize>,
    register: impl Fn(Source<'_>) -> io::Result<T>,
) -> Result<T> {
    let (address, len) = (memory.address + bytes.start as u64, bytes.len());
    let on_host = matches!(memory.stretches(bytes.start, len)[..], [(_, Location::Host)]);
    let Some(gpu) = memory.device.gpu().filter(|_| !on_host) else {
        return register(Source::Address(address))
            .cannot(format_args!("register {len} bytes with the NIC (is `ulimit -l` enough?)"));
    };
    let page = rustix::param::page_size() as u64;
    let pages = address / page * page..(address + len as u64).next_multiple_of(page);
    let by_dma_buf = export(gpu, pages.clone()).and_then(|fd| {
        // SAFETY: the descriptor stands for those pages. Only a software NIC needs telling.
        let _known = unsafe {
            Dmabuf::describe(fd.as_fd(), pages.start, (pages.end - pages.start) as usize)
        };
        register(Source::DmaBuf(fd.as_fd(), address - pages.start)).cannot("use a dma-buf")
    });
    by_dma_buf.or_else(|first| {
        let _current = gpu.enter()?;
        register(Source::Address(address)).map_err(|second| {
            error!(
                Unavailable,
                "the NIC cannot reach GPU memory: {first}; and by nvidia-peermem, {second}"
            )
        })
    })
}

fn export(gpu: &Gpu, Range { start, end }: Range<u64>) -> Result<OwnedFd> {
    let (_current, mut fd) = (gpu.enter()?, -1);
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    // SAFETY: the context is current, the driver checks the range, and the descriptor is new.
    unsafe {
        cu!(cuMemGetHandleForAddressRange(
            (&raw mut fd).cast(),
            start,
            (end - start) as usize,
            kind,
            0
        ))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Registers the `bytes` of one segment of `memory`. The NIC knows them by their offsets plus
/// [`base`].
///
/// # Safety
/// `memory` outlives the result.
pub(crate) unsafe fn register(
    nic: &Arc<Nic>,
    memory: &Memory,
    bytes: Range<usize>,
    ordering: Ordering,
) -> Result<MemoryRegion> {
    let addresses = base(memory) + bytes.start as u64..base(memory) + bytes.end as u64;
    // SAFETY: the caller guarantees that `memory` outlives the region.
    find(memory, bytes, |source| unsafe {
        MemoryRegion::new(nic, source, addresses.clone(), ordering)
    })
}

/// Returns the NIC's address (IOVA) for the start of `memory`. It must have the same offset in a page as the CPU's.
pub(crate) fn base(memory: &Memory) -> u64 {
    memory.address % rustix::param::page_size() as u64
}

/// Collective: lets every port reach the bytes `open` of `memory`, and tells peers the keys of those that they address.
///
/// # Safety
/// `memory` outlives the result.
pub(super) unsafe fn exchange(
    call: &mut CollectiveCall<'_>,
    ports: &Ports,
    memory: &Memory,
    open: Range<usize>,
) -> Result<Vec<Keys>> {
    // SAFETY: the caller guarantees that `memory` outlives the result.
    let all = ports.nics.iter().map(|nic| unsafe { register_segments(nic, memory, open.clone()) });
    let all = all.collect::<Result<Vec<_>>>();
    let offered = all
        .as_ref()
        .map(|all| Vec::from_iter(all[..ports.targets()].iter().map(|(_, remote)| remote.clone())));
    let (offers, me) = (call.gather_distinct(offered.map_err(Clone::clone))?, call.rank());
    let segments = |theirs: &[RemoteSegment]| {
        endless(
            theirs
                .iter()
                .map(|&(end, base, key, strict_key)| Segment { end, base, key, strict_key })
                .collect(),
        )
    };
    let complete = |(port, (keys, own)): (usize, (Keys, Vec<_>))| {
        let mut remote = Vec::from_iter(
            offers.iter().map(|offer| offer.get(port).map_or(Vec::new(), |one| segments(one))),
        );
        remote[me] = segments(&own);
        Keys { remote, ..keys }
    };
    Ok(all?.into_iter().enumerate().map(complete).collect())
}

/// A [`Segment`] with its remote keys, as it travels.
type RemoteSegment = (u64, u64, u32, u32);

/// Registers the bytes `open` of `memory` with one port. The keys have no rank's remote ones yet.
///
/// Any bytes of a window can be a signal, so each segment is registered twice: with relaxed ordering for data, and
/// strict ordering for signals. A GPU's data in host memory is strictly ordered too, or a signal in GPU memory could
/// overtake it.
///
/// # Safety
/// `memory` outlives the result.
unsafe fn register_segments(
    nic: &Arc<Nic>,
    memory: &Memory,
    open: Range<usize>,
) -> Result<(Keys, Vec<RemoteSegment>)> {
    let (mut regions, mut local, mut remote) = (Vec::new(), Vec::new(), Vec::new());
    for segment in memory.segments() {
        let bytes = segment.bytes.start.max(open.start)..segment.bytes.end.min(open.end);
        if bytes.is_empty() {
            continue;
        }
        // SAFETY: the caller guarantees that `memory` outlives the result, which holds the regions.
        let with = |ordering| unsafe { register(nic, memory, bytes.clone(), ordering) };
        let strict = with(Ordering::Strict)?;
        let relaxed = (!segment.on_host || memory.device == Device::Cpu)
            .then(|| with(Ordering::Relaxed))
            .transpose()?;
        let (data, end, base) =
            (relaxed.as_ref().unwrap_or(&strict), bytes.end as u64, base(memory));
        local.push(Segment { end, base, key: data.local_key(), strict_key: strict.local_key() });
        remote.push((end, base, data.remote_key(), strict.remote_key()));
        regions.extend(relaxed.into_iter().chain([strict]));
    }
    Ok((Keys { local: endless(local), remote: Vec::new(), regions }, remote))
}

/// Extends the last segment to `u64::MAX`, so that a search for an offset always ends. The NIC checks the bounds.
fn endless(mut segments: Vec<Segment>) -> Vec<Segment> {
    let last = segments.pop().unwrap_or_default();
    segments.push(Segment { end: u64::MAX, ..last });
    segments
}

/// The keys as rank `me`'s kernels look them up. See [`Segment`].
pub(super) fn table(keys: &Keys, me: usize) -> Vec<u64> {
    let (ranks, most) = (keys.remote.len(), keys.remote.iter().map(Vec::len).fold(0, usize::max));
    let of = |column: usize| {
        if column == me { &keys.local } else { keys.remote.get(column).unwrap_or(&keys.remote[me]) }
    };
    let segments = (0..most).flat_map(|row| {
        (0..=ranks).map(move |column| of(column).get(row).copied().unwrap_or_default())
    });
    segments
        .flat_map(|one| [one.end, one.base, u64::from(one.key) | u64::from(one.strict_key) << 32])
        .collect()
}
