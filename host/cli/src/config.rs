//! `warpwire config`: prints nvcc's flags for kernels in CUDA C++.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use warpwire::__private::FUNCTION_REGISTERS;
use warpwire_harness::console;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    wanted: Wanted,
    /// For a program that was written for NCCL's device API
    #[arg(long)]
    nccl: bool,
    /// The folder that has include/ and lib/ [default: the package of this command]
    #[arg(long, value_name = "FOLDER", overrides_with = "prefix")]
    prefix: Option<PathBuf>,
    /// warpwire's libnccl.so.2 [default: the one in that folder]
    #[arg(long, value_name = "FILE", overrides_with = "library")]
    library: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Wanted {
    /// The flags that compile your kernels
    #[arg(long)]
    cflags: bool,
    /// The flags that link your program
    #[arg(long)]
    libs: bool,
    /// The arguments that compile warpwire's device functions for an architecture, such as sm_90, into an object that you link too
    #[arg(long, value_name = "ARCH", value_parser = architecture, conflicts_with_all = ["cflags", "libs"])]
    functions: Option<u32>,
}

fn architecture(name: &str) -> Result<u32> {
    let number =
        name.strip_prefix("sm_").and_then(|rest| rest.trim_end_matches(['a', 'f']).parse().ok());
    number.filter(|number| *number >= 80).context("it must be sm_80 or a later one")
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let command = env::current_exe().context("cannot find this command's folder")?;
    let prefix = args.prefix.clone().unwrap_or_else(|| command.with_file_name(".."));
    let find = |path: PathBuf| -> Result<String> {
        ensure!(
            path.exists(),
            "{} is missing; {}",
            path.display(),
            match path.ends_with("libwarpwire.so") {
                true =>
                    "scripts/c-package has the C API, and with the wheel, Python or NCCL's API is the host",
                false => "the wheel and scripts/c-package have it",
            }
        );
        let folder = path.parent().unwrap_or(&path).canonicalize()?;
        folder.into_os_string().into_string().ok().context("the package's path is not UTF-8")
    };
    let mut words = Vec::new();
    if let Some(arch) = args.wanted.functions {
        let file = format!("warpwire_device_sm_{}.ptx", if arch < 90 { 80 } else { 90 });
        let folder = find(prefix.join("lib").join(&file))?;
        words.extend(["-dc".into(), "-maxrregcount".into(), FUNCTION_REGISTERS.to_string()]);
        words.push(format!("{folder}/{file}"));
    }
    if args.wanted.cflags {
        let header =
            if args.nccl { "include/warpwire/nccl_device.h" } else { "include/warpwire.cuh" };
        words.extend(["-rdc".into(), "true".into(), format!("-I{}", find(prefix.join(header))?)]);
    }
    if args.wanted.libs {
        let nccl = args.library.clone().unwrap_or_else(|| prefix.join("lib/warpwire/libnccl.so.2"));
        let (file, flag) = match args.nccl {
            true => (nccl, "-l:libnccl.so.2"),
            false => (prefix.join("lib/libwarpwire.so"), "-lwarpwire"),
        };
        let folder = find(file)?;
        words.extend([format!("-L{folder}"), flag.into()]);
        words.extend(["-Xlinker", "-rpath", "-Xlinker", &folder].map(String::from));
    }
    console::print(&(shlex::try_join(words.iter().map(String::as_str))? + "\n"))
}
