//! `warpwire moe`: dispatch, a stand-in expert and combine, checked and timed.

mod check;
mod decode;
mod fp8;
mod input;
mod job;
pub(crate) mod layer;
mod memory;
mod prefill;
mod report;
mod tokens;
mod workload;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use clap::ValueEnum;
use safetensors::tensor::TensorView;
use warpwire_kernels::moe::{MAX_EXPERTS, MAX_TOPK};

use self::workload::Workload;
use crate::console;
use crate::output::Output;
use crate::ranks::{Flags, Ranks, from_one_to, name_of};

/// The most that the flags take for the hidden size or SMs.
const LARGEST: usize = 1 << 24;

/// The arguments of `warpwire moe`.
#[derive(clap::Args)]
pub struct Args {
    /// Experts on all ranks together; expert e lives on rank e / ceil(E/R)
    #[arg(long, value_name = "E", value_parser = from_one_to(MAX_EXPERTS))]
    experts: usize,
    /// A safetensors file with x, topk_idx and topk_weights, whose tokens are split over the ranks
    #[arg(long, value_name = "FILE", conflicts_with_all = ["tokens", "hidden", "topk"])]
    input: Option<PathBuf>,
    /// The safetensors file that gets y and recv_count
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Generated tokens on each rank
    #[arg(long, value_name = "T", default_value_t = 128)]
    tokens: usize,
    /// Elements in a generated token
    #[arg(long, value_name = "H", default_value_t = 1024, value_parser = from_one_to(LARGEST))]
    hidden: usize,
    /// Experts that a generated token selects [default: 8, or all if there are fewer]
    #[arg(long, value_name = "K", value_parser = from_one_to(MAX_TOPK))]
    topk: Option<usize>,
    /// The kernels to use
    #[arg(long, value_enum, default_value_t = Mode::Decode)]
    mode: Mode,
    /// How rows travel in the dispatch
    #[arg(long, value_enum, default_value_t = Dtype::Bf16)]
    dtype: Dtype,
    /// The most SMs that a rank uses for prefill [default: 24]
    #[arg(long, value_name = "N", value_parser = from_one_to(LARGEST))]
    sms: Option<usize>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Decode,
    Prefill,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dtype {
    Bf16,
    Fp8,
}

/// Runs `warpwire moe`: checks and times the layer, writes `--output` if it is given, and prints the report.
pub fn main(args: &Args) -> Result<()> {
    let ranks = args.flags.ranks(1)?;
    let (workload, output) = prepare(args, &ranks).map_err(|cause| ranks.withdraw(cause))?;
    let mut arguments = workload.identity();
    arguments.push(("whether there is an --output", args.output.is_some().to_string()));
    arguments.extend([("--mode", name_of(&args.mode)), ("--dtype", name_of(&args.dtype))]);

    let outcome = ranks.run("moe", &arguments, |comm, setup| {
        comm.load_kernels(&[
            "warpwire_harness_kernels::expert",
            "warpwire_harness_kernels::prefill",
        ])?;
        match args.mode {
            Mode::Decode => decode::run(comm, setup, args, &workload),
            Mode::Prefill => prefill::run(comm, setup, args, &workload),
        }
    })?;
    let Some((report, y)) = outcome else { return Ok(()) };
    if let Some(output) = output {
        let sizes = workload.sizes;
        let y = TensorView::new(
            safetensors::Dtype::BF16,
            vec![sizes.tokens, sizes.hidden],
            cast_slice(&y),
        )?;
        let counts = TensorView::new(
            safetensors::Dtype::I32,
            vec![sizes.experts],
            cast_slice(&report.load.per_expert),
        )?;
        output.write(&safetensors::serialize([("y", y), ("recv_count", counts)], None)?)?;
    }
    console::report(&report, args.flags.json)
}

/// Finds all that can be found wrong before the ranks connect.
fn prepare(args: &Args, ranks: &Ranks<'_>) -> Result<(Workload, Option<Output>)> {
    ensure!(args.sms.is_none() || args.mode == Mode::Prefill, "--sms is for --mode prefill");
    let workload = match &args.input {
        Some(path) => Workload::given(input::read(path, args.experts)?, args.experts, ranks.count),
        None => {
            let topk = args.topk.unwrap_or(args.experts.min(8));
            Workload::generated(args.experts, ranks.count, args.tokens, args.hidden, topk)?
        }
    };
    let output = args.output.as_deref().filter(|_| ranks.include_first());
    Ok((workload, output.map(|path| Output::new(path, args.input.as_deref())).transpose()?))
}
