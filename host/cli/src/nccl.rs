//! `warpwire nccl`: runs a program with our `libnccl.so.2` in place of NCCL's.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

/// Where the library is from the command's folder: in cargo's target folder, and in the C package.
const PLACES: [&str; 2] = ["libnccl.so", "../lib/warpwire/libnccl.so.2"];
/// These engines open NCCL by its path.
const ENGINES: [&str; 2] = ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// warpwire's libnccl.so.2 [default: the one that came with this command]
    #[arg(long, value_name = "FILE", overrides_with = "library")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Becomes the program, and so returns only if that cannot be started.
pub(crate) fn main(args: &Args) -> Result<()> {
    let mut command = Command::new(&args.command[0]);
    preload(command.args(&args.command[1..]), &args.library.clone().map_or_else(installed, Ok)?)?;
    replace_process(&mut command)
}

/// Makes `command` load `library` in place of NCCL's.
pub(crate) fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let library =
        library.canonicalize().with_context(|| format!("cannot find {}", library.display()))?;
    let has = |byte: u8| library.as_os_str().as_encoded_bytes().contains(&byte);
    ensure!(
        !has(b':'),
        "the dynamic loader cannot preload {}, since its path has a colon",
        library.display()
    );

    command.envs(ENGINES.map(|name| (name, &library)));
    // The loader splits LD_PRELOAD at spaces, but not LD_LIBRARY_PATH.
    match (library.parent(), library.file_name()) {
        (Some(folder), Some(file)) if has(b' ') => {
            prepend(command, "LD_LIBRARY_PATH", folder.as_os_str());
            prepend(command, "LD_PRELOAD", file);
        }
        _ => prepend(command, "LD_PRELOAD", library.as_os_str()),
    }
    Ok(())
}

pub(crate) fn replace_process(command: &mut Command) -> Result<()> {
    Err(command.exec())
        .with_context(|| format!("cannot run {}", Path::new(command.get_program()).display()))
}

fn installed() -> Result<PathBuf> {
    let command = env::current_exe().context("cannot find this command's folder")?;
    PLACES.iter().map(|place| command.with_file_name(place)).find(|path| path.is_file()).ok_or_else(|| {
        anyhow!("this command came without libnccl.so.2; the wheel and scripts/c-package have it, or give --library")
    })
}

pub(crate) fn prepend(command: &mut Command, name: &str, first: &OsStr) {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty());
    command.env(
        name,
        Vec::from_iter([first].into_iter().chain(rest.as_deref())).join(OsStr::new(":")),
    );
}
