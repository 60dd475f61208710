//! Detects deadlocks that CUDA offers no way out of, and names their cause long before a timeout would blame a peer.
//!
//! In each, a kernel waits for work that cannot start until that kernel has ended. The watchdog looks
//! for them only while a kernel has been waiting for over a second.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use warpwire_bootstrap::Token;

use crate::control::Control;
use crate::cuda::streams::{self, GraphCall};
use crate::cuda::{Gpu, retire};
use crate::network;
use crate::rank::Rank;
use crate::status::StatusPage;

/// The watchdog's ticks between two looks.
const TICKS: u32 = 5;
/// How many looks in a row must find a stall.
const LOOKS_FOR_NIC: u32 = 2;
const LOOKS: u32 = 4;

/// Under MPS, each kernel that has waited long has an empty file here, whose name says whose it is and
/// how many blocks it has. Its owner touches it at each look.
const FOLDER: &str = "/dev/shm";
const STALE: Duration = Duration::from_secs(2);
const ABANDONED: Duration = Duration::from_secs(60);

/// The ranks of this process that have such a kernel, by their mailboxes.
static WAITING: Mutex<Vec<Token>> = Mutex::new(Vec::new());

/// Watches one devcomm on a GPU.
pub(crate) struct Detector {
    gpu: &'static Gpu,
    me: Sharer,
    /// The other ranks on the GPU.
    sharers: Vec<Sharer>,
    has_all_ranks: bool,
    soft_nic: bool,
    /// [`StatusPage::long_wait`] at the last tick, and for how many ticks that has been changing.
    seen: Mutex<(u64, u32)>,
    wait: Mutex<Option<LongWait>>,
}

#[derive(Clone, Copy)]
struct Sharer {
    rank: usize,
    process: Token,
    mailbox: Token,
}

struct LongWait {
    mailbox: Token,
    file: Option<NamedTempFile>,
    /// How many looks in a row have found each stall.
    found: [u32; 4],
}

impl Drop for LongWait {
    fn drop(&mut self) {
        let mut waiting = WAITING.lock();
        if let Some(index) = waiting.iter().position(|mailbox| *mailbox == self.mailbox) {
            waiting.swap_remove(index);
        }
    }
}

impl Detector {
    /// Returns `None` where no such stall can happen.
    pub(crate) fn new(rank: &Rank, soft_nic: bool) -> Option<Arc<Self>> {
        let (gpu, me, topology) = (rank.device.gpu()?, rank.control.link.rank, &rank.topology);
        let sharer = |rank: usize| {
            let place = &topology.places[rank];
            Sharer { rank, process: place.process, mailbox: place.mailbox }
        };
        let sharers = topology.sharers.iter().copied().filter(|&rank| rank != me).map(sharer);
        let sharers: Vec<_> = sharers.collect();
        let has_all_ranks = sharers.len() + 1 == topology.places.len();
        let (seen, wait) = Default::default();
        (soft_nic || gpu.info.mps || !sharers.is_empty()).then(|| {
            Arc::new(Self { gpu, me: sharer(me), sharers, has_all_ranks, soft_nic, seen, wait })
        })
    }

    /// Runs at each watchdog tick. A look calls CUDA, which can block, and so runs on a thread of its own.
    pub(crate) fn tick(self: &Arc<Self>, status: &StatusPage, control: &Weak<Control>) {
        let ((heartbeat, blocks), mut seen) = (status.long_wait(), self.seen.lock());
        *seen = (heartbeat, if seen.0 == heartbeat { 0 } else { seen.1 + 1 });
        if seen.1 == 0 {
            self.wait.try_lock().map(|mut wait| wait.take());
        } else if seen.1 % TICKS == 1 && !self.wait.is_locked() {
            let (detector, control, devcomm) = (self.clone(), control.clone(), status.devcomm);
            let look = move || {
                if let (Some(cause), Some(control)) = (detector.look(blocks), control.upgrade()) {
                    control.link.fail(Some(devcomm), &cause);
                }
            };
            drop(std::thread::Builder::new().name("warpwire-stall".into()).spawn(look));
        }
    }

    fn look(&self, blocks: usize) -> Option<String> {
        let mut wait = self.wait.lock();
        let wait = wait.get_or_insert_with(|| {
            WAITING.lock().push(self.me.mailbox);
            let prefix =
                format!("{}{}-{blocks}-", self.prefix(), u128::from_le_bytes(self.me.process));
            let announce = || tempfile::Builder::new().prefix(&prefix).tempfile_in(FOLDER).ok();
            let file = self.gpu.info.mps.then(announce).flatten();
            LongWait { mailbox: self.me.mailbox, file, found: [0; 4] }
        });
        if let Some(file) = &wait.file {
            let _ = file.as_file().set_modified(SystemTime::now());
        }
        let causes = [
            (self.blocked_nic(), LOOKS_FOR_NIC),
            (self.full_gpu(blocks), LOOKS),
            (self.shared_queue(), LOOKS),
            (self.busy_driver(), LOOKS),
        ];
        causes.into_iter().zip(&mut wait.found).find_map(|((cause, looks), found)| {
            *found = if cause.is_some() { *found + 1 } else { 0 };
            cause.filter(|_| *found >= looks)
        })
    }

    fn blocked_nic(&self) -> Option<String> {
        (self.soft_nic && network::soft_nic_is_blocked(self.gpu)).then(|| {
            "a kernel waits for the software NIC, whose copies the CUDA driver holds up until that kernel \
             has ended. The driver does so while a thread frees GPU memory or loads a kernel, so do those \
             when no kernel waits, or use tcp"
                .to_owned()
        })
    }

    fn full_gpu(&self, blocks: usize) -> Option<String> {
        let waiters = if self.gpu.info.mps { self.announced() } else { return None };
        let everyone = Vec::from_iter(self.sharers.iter().chain([&self.me]).map(|one| one.process));
        let absent = crowded_out(&waiters, &everyone, blocks, self.gpu.all_sms())?;
        let rank = self.sharers.iter().find(|one| one.process == absent)?.rank;
        Some(format!(
            "its kernel and those of another job or group under the same MPS server are all waiting, and \
             leave rank {rank} no SMs on which to start. Give a GPU to one job at a time, or let all \
             ranks' CUDA_MPS_ACTIVE_THREAD_PERCENTAGE add up to at most 100"
        ))
    }

    /// Detects a rank whose stream is stuck in a shared hardware queue. It reports nothing while any rank is merely
    /// late, since that rank's arrival could end the waits.
    fn shared_queue(&self) -> Option<String> {
        let waiting = WAITING.lock().clone();
        let others = self.sharers.iter().filter(|one| !waiting.contains(&one.mailbox));
        let (blocked, late): (Vec<&Sharer>, Vec<_>) =
            others.partition(|one| streams::is_blocked(one.mailbox));
        let rank = blocked.first().filter(|_| late.is_empty() && self.has_all_ranks)?.rank;
        let (streams, queues) = (retire::streams_on(self.gpu), self.gpu.hardware_queues().ok()?);
        Some(format!(
            "its kernel waits, and rank {rank}'s work cannot start. The process has {streams} streams on \
             {queues} hardware queues, and work behind a waiting kernel holds up all streams of its queue. \
             Use fewer, or set CUDA_DEVICE_MAX_CONNECTIONS, up to 32, before the process starts"
        ))
    }

    fn busy_driver(&self) -> Option<String> {
        let (waiting, late) = (WAITING.lock().clone(), |one: &&Sharer| {
            streams::is_in(one.mailbox, GraphCall::Preparing)
        });
        let rank =
            self.sharers.iter().filter(late).find(|one| !waiting.contains(&one.mailbox))?.rank;
        streams::is_in(self.me.mailbox, GraphCall::Replaying).then(|| {
            format!(
                "its kernel waits and its stream is full of replays, and meanwhile the CUDA driver holds up \
                 rank {rank}'s capture or first replay of a graph. Let ranks that are threads replay a new \
                 graph once, and meet at a barrier, before they queue more"
            )
        })
    }

    fn prefix(&self) -> String {
        format!("warpwire-waiting-{:032x}-", u128::from_be_bytes(self.gpu.info.uuid))
    }

    /// The process and the blocks of each of this user's kernels that have waited long on the GPU.
    fn announced(&self) -> Vec<(Token, usize)> {
        let (prefix, user) = (self.prefix(), rustix::process::geteuid().as_raw());
        let read = |entry: std::fs::DirEntry| {
            let name = entry.file_name();
            let mut words = name.to_str()?.strip_prefix(&prefix)?.split('-');
            let file = entry.metadata().ok().filter(|file| file.uid() == user)?;
            let age = file.modified().ok()?.elapsed().unwrap_or_default();
            if age > ABANDONED {
                let _ = std::fs::remove_file(entry.path());
            }
            let process = words.next()?.parse::<u128>().ok()?.to_le_bytes();
            (age < STALE).then_some((process, words.next()?.parse().ok()?))
        };
        std::fs::read_dir(FOLDER).into_iter().flatten().flatten().filter_map(read).collect()
    }
}

/// Returns the process of one of `ranks` that is not among the `waiters`, if waiters of other jobs leave it too few
/// of the `sms` for its `blocks`.
fn crowded_out(
    waiters: &[(Token, usize)],
    ranks: &[Token],
    blocks: usize,
    sms: usize,
) -> Option<Token> {
    let taken: usize = waiters.iter().map(|(_, blocks)| blocks).sum();
    let strangers = waiters.iter().any(|(process, _)| !ranks.contains(process));
    let is_absent = |process: &Token| {
        waiters.iter().filter(|one| one.0 == *process).count()
            < ranks.iter().filter(|one| *one == process).count()
    };
    ranks.iter().copied().find(is_absent).filter(|_| strangers && taken + blocks > sms)
}

#[cfg(test)]
mod tests {
    use super::crowded_out;

    #[test]
    fn only_strangers_that_fill_the_gpu_crowd_a_rank_out() {
        let [me, peer, stranger] = [[0; 16], [1; 16], [2; 16]];
        let check = |waiters: &[_], ranks: &[_]| crowded_out(waiters, ranks, 66, 132);
        assert_eq!(check(&[(me, 66), (stranger, 66)], &[peer, me]), Some(peer));
        assert_eq!(check(&[(me, 66), (stranger, 1)], &[me, me]), Some(me));
        assert_eq!(check(&[(me, 66)], &[peer, me]), None, "the peer is merely late");
        assert_eq!(check(&[(me, 66), (me, 66)], &[peer, me]), None);
        assert_eq!(check(&[(me, 66), (peer, 66), (stranger, 66)], &[peer, me]), None);
        assert_eq!(crowded_out(&[(me, 32), (stranger, 32)], &[peer, me], 32, 132), None);
    }
}
