//! A stack overflow on the emulator names its kernel, and other crashes stay what they were.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use warpwire::Grid;
use warpwire_device::prelude::*;

use super::children::{CHILD, child_case};
use crate::common::Setup;

fn descend(depth: u64) -> u64 {
    if black_box(true) { black_box(descend(depth + 1)) + black_box([depth; 64])[0] } else { 0 }
}

#[kernel(emulator_only)]
fn bottomless(block: Block, _: DevComm, case: usize) -> Result<()> {
    match (block.index(), block.thread_rank(), case) {
        (1, 7, 0) => drop(descend(0)),
        // SAFETY: it is not, and the process is meant to crash.
        (1, 7, _) => unsafe { std::ptr::dangling_mut::<u64>().write_volatile(1) },
        _ => {}
    }
    Ok(())
}

#[test]
fn it_names_its_kernel_and_thread() {
    if let Some(case) = child_case() {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        Setup::emulated().run(1, |rank| rank.compute(Grid::new(2, 32), bottomless(case)));
        return;
    }
    for (case, signal) in [libc::SIGABRT, libc::SIGSEGV].into_iter().enumerate() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child
            .args(["--exact", "host::overflow::it_names_its_kernel_and_thread"])
            .env(CHILD, case.to_string());
        let output = child.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(signal), "{said}");
        let named = said.contains(
            "thread 7 of block 1 has overflowed its 1536 KiB of stack in kernel `bottomless`",
        );
        assert_eq!(named, case == 0, "{said}");
    }
}
