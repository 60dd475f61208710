//! `warpwire deep-ep`: runs a program in which `import deep_ep` gives warpwire's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::nccl::{preload, prepend, replace_process};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also run the program on warpwire's libnccl.so.2, as `warpwire nccl` does
    #[arg(long)]
    nccl: bool,
    /// The folder of the Python package, which passes it itself
    #[arg(long, hide = true)]
    package: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Becomes the program, and so returns only if that cannot be started.
pub(crate) fn main(args: &Args) -> Result<()> {
    let package = args.package.as_ref().context(
        "this command came without the Python package; install the wheel, and run `python -m warpwire deep-ep`",
    )?;
    let aliases = package.join("_aliases");
    ensure!(
        !aliases.as_os_str().as_encoded_bytes().contains(&b':'),
        "PYTHONPATH cannot name {}, since its path has a colon",
        aliases.display()
    );
    let mut command = Command::new(&args.command[0]);
    // vLLM otherwise asks NCCL for its GIN, which only DeepEP's own kernels need.
    command.args(&args.command[1..]).env("EP_DISABLE_GIN", "1");
    prepend(&mut command, "PYTHONPATH", aliases.as_os_str());
    if args.nccl {
        preload(&mut command, &package.join("lib/libnccl.so.2"))?;
    }
    replace_process(&mut command)
}
