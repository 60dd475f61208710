//! What the process holds, and whether that has grown.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use warpwire::Communicator;

/// Things are freed in the background. They get this many pauses for it.
const TRIES: usize = 100;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Holdings {
    /// A page that is mapped several times counts once, where the system can tell.
    pub(super) resident_bytes: usize,
    /// Of the whole GPU.
    pub(super) gpu_bytes: usize,
    pub(super) descriptors: usize,
    pub(super) threads: usize,
    pub(super) mappings: usize,
    /// Those of memfds, which the emulator's windows are.
    pub(super) shared_mappings: usize,
}

impl Holdings {
    fn now(comm: &Communicator) -> Result<Self> {
        // SAFETY: it can be called at any time. Free pages of the heap would count otherwise.
        unsafe { libc::malloc_trim(0) };
        let entries = |folder| fs::read_dir(folder).map(Iterator::count);
        let kib = |file, key| {
            let text = fs::read_to_string(file).ok()?;
            let line = text.lines().find_map(|line| line.strip_prefix(key))?;
            line.split_whitespace().next()?.parse::<usize>().ok()
        };
        let resident = kib("/proc/self/smaps_rollup", "Pss:");
        let resident = resident.or_else(|| kib("/proc/self/status", "VmRSS:"));
        let maps = fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
        let maps = String::from_utf8_lossy(&maps);
        Ok(Self {
            resident_bytes: resident.context("/proc does not say how much is resident")? << 10,
            gpu_bytes: warpwire_runtime::layer::gpu_bytes_in_use(comm)?,
            descriptors: entries("/proc/self/fd")?,
            threads: entries("/proc/self/task")?,
            mappings: maps.lines().count(),
            shared_mappings: maps.matches("/memfd:").count(),
        })
    }

    /// Fails if anything has grown by more than the caches of allocators and drivers explain, in a
    /// process with so many `ranks`.
    fn check_against(self, before: Self, ranks: usize) -> Result<()> {
        let counts = |all: Self| {
            [
                ("MiB of resident memory", all.resident_bytes >> 20, 16 + 8 * ranks),
                ("MiB of GPU memory", all.gpu_bytes >> 20, 32),
                ("descriptors", all.descriptors, 4),
                ("threads", all.threads, 2),
                ("mappings", all.mappings, 48 * ranks),
                ("shared mappings", all.shared_mappings, 4),
            ]
        };
        for ((what, now, slack), (_, before, _)) in counts(self).into_iter().zip(counts(before)) {
            if now > before + slack {
                bail!(
                    "growth: there were {before} {what} after the warm-up, and now there are {now}"
                );
            }
        }
        Ok(())
    }
}

/// Has large allocations go straight back to the system. By default glibc learns to keep up to 64 MiB
/// for each thread, out of `malloc_trim`'s reach, which would pass for growth or hide it.
pub(super) fn keep_no_spare_heap() {
    // SAFETY: it takes the allocator's lock.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10) };
}

/// Looks at this process for the first of its ranks, and at nothing for the others.
pub(super) struct Watch<'a> {
    pub(super) comm: &'a Communicator,
    pub(super) ranks_per_process: usize,
}

impl Watch<'_> {
    /// Collective: what is held once all ranks have been idle for a moment.
    pub(super) fn look(&self) -> Result<Holdings> {
        // GPU memory is freed when a call finds every stream idle.
        let stream = self.comm.stream()?;
        self.comm.barrier()?;
        std::thread::sleep(PAUSE);
        stream.synchronize()?;
        self.comm.barrier()?;
        let looks = self.comm.rank().is_multiple_of(self.ranks_per_process);
        let holdings = if looks { Holdings::now(self.comm)? } else { Holdings::default() };
        self.comm.barrier()?;
        Ok(holdings)
    }

    /// Collective: what is held, once every process is back at about what it held `before`.
    pub(super) fn check(&self, before: Holdings) -> Result<Holdings> {
        let mut tries = 0;
        loop {
            let now = self.look()?;
            let verdict = now.check_against(before, self.ranks_per_process);
            let grown = self.comm.all_gather(&[u8::from(verdict.is_err())])?.concat().contains(&1);
            tries += 1;
            if !grown || (tries >= TRIES && verdict.is_err()) {
                return verdict.map(|()| now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::any::Any;
    use std::sync::mpsc;

    use memmap2::MmapMut;
    use warpwire::DeviceKind;

    use super::*;

    /// Other tests come and go meanwhile, so each leak is large, and only its own count is judged.
    #[test]
    fn each_kind_of_leak_shows() -> Result<()> {
        type Leak = fn(&Communicator) -> Box<dyn Any>;
        type Count = fn(&mut Holdings) -> &mut usize;
        let leaks: [(&str, Count, Leak); 5] = [
            ("resident", |all| &mut all.resident_bytes, |_| Box::new(vec![1_u8; 1 << 19])),
            ("descriptors", |all| &mut all.descriptors, |_| Box::new(tempfile::tempfile())),
            (
                "threads",
                |all| &mut all.threads,
                |_| {
                    let (sender, receiver) = mpsc::channel::<()>();
                    std::thread::spawn(move || receiver.recv());
                    Box::new(sender)
                },
            ),
            // Neighbours with the same rights would be merged.
            (
                "mappings",
                |all| &mut all.mappings,
                |_| {
                    Box::new([(); 10].map(|()| {
                        (
                            MmapMut::map_anon(1),
                            MmapMut::map_anon(1).and_then(MmapMut::make_read_only),
                        )
                    }))
                },
            ),
            (
                "shared",
                |all| &mut all.shared_mappings,
                |comm| Box::new(comm.window::<u8>("leak", 1)),
            ),
        ];
        Communicator::builder().device(DeviceKind::Cpu).run_threads(1, |comm| {
            for (what, count, leak) in leaks {
                let before = Holdings::now(comm)?;
                before.check_against(before, 1)?;
                let _held = Vec::from_iter((0..200).map(|_| leak(comm)));
                let mut after = before;
                *count(&mut after) = *count(&mut Holdings::now(comm)?);
                let complaint = after.check_against(before, 1).unwrap_err().to_string();
                assert!(complaint.contains(what), "{complaint}");
            }
            anyhow::Ok(())
        })?;
        let fuller = Holdings { gpu_bytes: 33 << 20, ..Holdings::default() };
        assert!(fuller.check_against(Holdings::default(), 1).is_err());
        Ok(())
    }
}
