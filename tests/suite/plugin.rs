//! Builds the example plugins, for their routes.

use std::fs::{self, File};
use std::os::fd::IntoRawFd;
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::{MemfdFlags, memfd_create};

pub(crate) const SOURCE: &str = include_str!("../../examples/plugin/unix.c");

/// The library of the `plugin` route.
pub(crate) static LIBRARY: LazyLock<String> =
    LazyLock::new(|| std::env::var("WARPWIRE_TEST_PLUGIN").unwrap_or_else(|_| build(SOURCE)));

/// That of the `one-sided` routes.
pub(crate) static ONE_SIDED: LazyLock<String> =
    LazyLock::new(|| build(include_str!("../../examples/plugin/datagrams.c")));

/// The path of a library that lasts as long as this process, and leaves nothing behind.
pub(crate) fn build(source: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let header = include_str!("../../host/include/warpwire_plugin.h");
    fs::write(folder.path().join("warpwire_plugin.h"), header).unwrap();
    fs::write(folder.path().join("plugin.c"), source).unwrap();
    let arguments = "-shared -fPIC -std=c11 -Wall -Wextra -Werror plugin.c -o plugin.so".split(' ');
    let built = Command::new("cc").args(arguments).current_dir(&folder).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut kept = File::from(memfd_create("plugin", MemfdFlags::CLOEXEC).unwrap());
    std::io::copy(&mut File::open(folder.path().join("plugin.so")).unwrap(), &mut kept).unwrap();
    format!("/proc/self/fd/{}", kept.into_raw_fd())
}
