//! NICs, memory and both kinds of queue pair.

mod pair;
mod queue;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
pub(crate) use pair::*;
pub(crate) use queue::*;
use warpwire_rdma::sys::*;
use warpwire_rdma::{Choice, MemoryRegion, Nic, Ordering, Port, Source, Tuning};
use warpwire_softnic as softnic;

pub(crate) const ROCE: &str = "softnic0";
pub(crate) const INFINIBAND: &str = "softnic1";
pub(crate) const PSN: u32 = 0xff_fffe;

/// Calls a function of the table.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass live objects, and memory that outlives them.
        unsafe { warpwire_softnic::api().$name.unwrap()($($argument),*) }
    };
}
pub(crate) use call;

pub(crate) fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_micros(20));
    }
}

pub(crate) struct Pages(Arc<MmapRaw>);

impl Pages {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(MmapOptions::new().len(bytes).no_reserve_swap().map_anon().unwrap().into()))
    }

    /// They are never unmapped, so their addresses are never used again.
    pub(crate) fn kept(bytes: usize) -> Self {
        let pages = Self::new(bytes);
        std::mem::forget(pages.0.clone());
        pages
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn put(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.len());
        // SAFETY: the range was just checked.
        unsafe { self.0.as_mut_ptr().add(offset).copy_from(data.as_ptr(), data.len()) }
    }

    pub(crate) fn get(&self, offset: usize, bytes: usize) -> Vec<u8> {
        assert!(offset + bytes <= self.len());
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(offset), bytes).to_vec() }
    }

    pub(crate) fn word(&self, offset: usize) -> u64 {
        bytemuck::pod_read_unaligned(&self.get(offset, 8))
    }

    fn atomic(&self, offset: usize) -> &AtomicU32 {
        assert!(offset + 4 <= self.len() && offset.is_multiple_of(4));
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }
}

/// A NIC with one registered window, at iova 0.
pub(crate) struct Node {
    pub(crate) region: MemoryRegion,
    pub(crate) nic: Arc<Nic>,
    pub(crate) control: softnic::Nic,
    pub(crate) window: Pages,
}

pub(crate) fn open(api: &Api, device: &str, options: &str) -> (Arc<Nic>, softnic::Nic) {
    let choice = Choice { filter: device.parse().unwrap(), devx: true, ..Choice::default() };
    let tuning = Tuning {
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        ack_timeout: 24,
        retries: 6,
        service_level: Some(3),
        traffic_class: 0,
    };
    let (nic, mut controls) = softnic::with(options.parse().unwrap(), || {
        Nic::open(api, &Port::usable(api, &choice).unwrap()[0], &choice, tuning).unwrap()
    });
    assert_eq!(controls.len(), 1);
    (nic, controls.remove(0))
}

pub(crate) fn register(
    nic: &Arc<Nic>,
    pages: &Pages,
    ordering: Ordering,
) -> std::io::Result<MemoryRegion> {
    // SAFETY: the tests drop regions before their pages.
    unsafe {
        MemoryRegion::new(nic, Source::Address(pages.address()), 0..pages.len() as u64, ordering)
    }
}

impl Node {
    pub(crate) fn new(device: &str, options: &str) -> Self {
        Self::on(open(softnic::api(), device, options), Pages::new(4 << 20))
    }

    pub(crate) fn on((nic, control): (Arc<Nic>, softnic::Nic), window: Pages) -> Self {
        Self { region: register(&nic, &window, Ordering::Strict).unwrap(), nic, control, window }
    }

    pub(crate) fn said(&self, words: &str) {
        let errors = self.control.errors();
        assert!(errors.iter().any(|error| error.contains(words)), "no `{words}` in {errors:?}");
    }
}

pub(crate) fn noise(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
    data
}
