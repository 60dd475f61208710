//! Reads the system's limits on this process.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use rustix::process::{Resource, getrlimit};

/// The most descriptors that this process may have open.
pub(crate) fn descriptors() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |most| most as usize)
}

/// The most mappings that a process may have.
pub fn mappings() -> Option<usize> {
    fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
}

/// Names the resource limit that made a call fail with `errno`, if there is one.
pub(crate) fn behind(errno: i32) -> Option<String> {
    match errno {
        libc::EMFILE | libc::ETOOMANYREFS => {
            Some(format!("this process may have {} file descriptors (`ulimit -n`)", descriptors()))
        }
        libc::ENOMEM => {
            let held = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n');
            let (held, most) = (held.map_while(Result::ok).count(), mappings()?);
            (held >= most)
                .then(|| format!("this process may have {most} mappings (vm.max_map_count)"))
        }
        _ => None,
    }
}
