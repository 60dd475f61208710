//! The processes below this one. It is their subreaper, so none can leave by losing its parent.

use std::collections::HashMap;
use std::fs;

use rustix::process::{self, Pid, Signal, WaitOptions};

/// The children of every process.
fn families() -> HashMap<Pid, Vec<Pid>> {
    let mut families = HashMap::<_, Vec<_>>::new();
    // The /proc of another PID namespace has other processes under our numbers.
    let me = std::process::id().to_string();
    if !fs::read_link("/proc/self").is_ok_and(|shown| shown.as_os_str() == &*me) {
        return families;
    }
    let parse = |text: &str| Pid::from_raw(text.parse().ok()?);
    let relate = |entry: fs::DirEntry| {
        let pid = parse(entry.file_name().to_str()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent follow the name, which can hold any bytes.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        Some((parse(fields.split_whitespace().nth(1)?)?, pid))
    };
    for (parent, pid) in fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(relate) {
        families.entry(parent).or_default().push(pid);
    }
    families
}

pub(super) fn children() -> Vec<Pid> {
    families().remove(&process::getpid()).unwrap_or_default()
}

/// Parents come before their children.
pub(super) fn all() -> Vec<Pid> {
    let (mut families, mut found, mut next) = (families(), vec![process::getpid()], 0);
    while let Some(parent) = found.get(next) {
        found.extend(families.remove(parent).unwrap_or_default());
        next += 1;
    }
    found.split_off(1)
}

/// Kills and reaps them all, but for the `spared` children and those that this user may not signal.
///
/// It goes by generations. A child keeps its pid until it is reaped here, and by then its own children
/// have become ours, so even a process that keeps forking is caught.
pub(super) fn kill(spared: &[Pid]) {
    loop {
        let mut killed = children();
        killed.retain(|pid| {
            !spared.contains(pid) && process::kill_process(*pid, Signal::KILL).is_ok()
        });
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
