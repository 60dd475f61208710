//! The `warpwire` command, for its binary and for the Python package. This library is internal.
#![doc(hidden)]

mod config;
mod deep_ep;
mod doctor;
mod launcher;
mod nccl;
mod params;

use std::ffi::OsString;

use anyhow::Result;
use clap::{Parser, Subcommand};
pub use warpwire_harness::console::start_logging;
use warpwire_harness::{bench, certify, console, moe, survey};

/// GPU-initiated networking in Rust, on a GPU or on the CPU emulator.
#[derive(Parser)]
#[command(name = "warpwire", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run, check and time an MoE layer's dispatch and combine
    Moe(moe::Args),
    /// Measure the latency and bandwidth of puts, and the cost of a barrier
    Bench(bench::Args),
    /// Measure this machine's links, and save the figures that collectives are planned by
    Tune(bench::tune::Args),
    /// Start a program as several local processes, one for each rank
    Run(launcher::Args),
    /// Run a program that was written for NCCL on warpwire
    Nccl(nccl::Args),
    /// Run a Python program that was written for DeepEP on warpwire
    DeepEp(deep_ep::Args),
    /// Print nvcc's flags for kernels in CUDA C++
    Config(config::Args),
    /// Try what this machine offers, or measure the links of a job, and say how to mend what does not work
    Doctor(survey::Args),
    /// Check the contract, MoE and collectives on this job's hardware, and write a report to send
    Certify(certify::Args),
    /// Show the settings, their values, and where those came from
    Params(params::Args),
}

/// Runs the command of `args`, the first of which is its name, and gives its exit status.
///
/// # Safety
/// The process has no other thread yet.
pub unsafe fn main(args: impl Iterator<Item = OsString>) -> u8 {
    run(args).unwrap_or_else(|error| {
        console::complain(console::describe(&error));
        1
    })
}

fn run(args: impl Iterator<Item = OsString>) -> Result<u8> {
    let command = match Cli::try_parse_from(args) {
        Ok(cli) => cli.command,
        Err(usage) => return console::usage(&usage),
    };
    if !matches!(command, Command::Run(_) | Command::Nccl(_) | Command::DeepEp(_))
        && matches!(warpwire::Job::from_env(), Ok(None))
    {
        ask_for_queues();
    }
    console::start_logging()?;
    match command {
        Command::Moe(args) => moe::main(&args)?,
        Command::Bench(args) => bench::main(&args)?,
        Command::Tune(args) => bench::tune::main(&args)?,
        Command::Nccl(args) => nccl::main(&args)?,
        Command::DeepEp(args) => deep_ep::main(&args)?,
        Command::Config(args) => config::main(&args)?,
        Command::Doctor(args) if args.name_a_job()? => survey::main(&args)?,
        Command::Doctor(args) => doctor::main(args.json())?,
        Command::Certify(args) => certify::main(&args)?,
        Command::Params(args) => params::main(&args)?,
        // SAFETY: the caller guarantees that the process has no other thread, and none has been started since.
        Command::Run(args) => return unsafe { launcher::main(&args) },
    }
    Ok(0)
}

/// Ranks that are threads on one GPU need a hardware queue each, and CUDA makes only 8. Ranks that are
/// processes must not ask: under MPS they would take all that there are.
fn ask_for_queues() {
    const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if std::env::var_os(QUEUES).is_none() {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var(QUEUES, "32") };
    }
}
