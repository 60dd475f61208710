//! An MoE job that survives the death of a process. Four run; rank 0 is killed between a dispatch and
//! its combine; the other three shrink and repeat the step; and a new process joins them.
//!
//! ```text
//! cargo run --example elastic
//! ```
//!
//! On a GPU, run it without MPS: there a client that is killed can wedge the others.

use std::error::Error;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use rustix::process::{Signal, getpid, kill_process};
use warpwire::{Bf16, Communicator, ErrorKind, Job, Moe, MoeFormat, MoeShape};

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

const RANKS: usize = 4;
const SHAPE: MoeShape = MoeShape { experts: 12, hidden: 64, topk: 2, max_tokens: 8 };
const WEIGHTS: [f32; 2] = [0.5, 0.25];
/// The step in which rank 0 dies, the one before which a new rank joins, and the end.
const DEATH: u32 = 2;
const RELIEF: u32 = 5;
const END: u32 = 8;

fn main() -> Result<()> {
    Job::from_env()?.map_or_else(supervise, |job| work(&job))
}

/// A launcher that lets the job go on when a process dies.
fn supervise() -> Result<()> {
    let root = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.to_string();
    let key = std::fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    let workers = (0..RANKS).map(|rank| start(&Job::new(rank, RANKS, &root, key.trim())));
    let mut workers: Vec<_> = workers.collect::<Result<_>>()?;
    let ends: Vec<_> = workers.iter_mut().map(Child::wait).collect::<Result<_, _>>()?;
    assert_eq!(ends[0].signal(), Some(Signal::KILL.as_raw()), "rank 0 was not killed");
    assert!(ends[1..].iter().all(|end| end.success()), "a survivor failed: {ends:?}");
    Ok(())
}

fn start(job: &Job) -> Result<Child> {
    Ok(Command::new(std::env::current_exe()?).envs(job.variables()).spawn()?)
}

fn work(job: &Job) -> Result<()> {
    let mut comm = Communicator::builder().join(job)?;
    let invited = comm.parent_ranks()[0].is_some();
    let (mut step, mut relief) = (if invited { END } else { 0 }, None);
    loop {
        match run(&comm, &mut step, job.rank() == 0) {
            Ok(()) if step == END => break,
            Ok(()) => {
                let invitation = comm.invite(1)?;
                if comm.rank() == 0 {
                    relief = Some(start(&invitation.jobs()[0])?);
                }
                comm = comm.grow(invitation)?;
            }
            Err(error) if error.kind() == ErrorKind::PeerFailed => {
                eprintln!("{error}");
                comm = comm.shrink(&[])?;
                assert_eq!(comm.parent_ranks(), [Some(1), Some(2), Some(3)]);
            }
            Err(error) => return Err(error.into()),
        }
    }
    assert_eq!(comm.size(), RANKS);
    assert!(relief.map_or(Ok(true), |mut child| child.wait().map(|end| end.success()))?);
    Ok(())
}

/// Makes steps until the end, or until it is time to grow.
fn run(comm: &Communicator, step: &mut u32, doomed: bool) -> warpwire::Result<()> {
    // A failure can leave ranks a step apart, and a new rank knows nothing.
    *step = comm.all_gather(&[*step])?.concat().into_iter().fold(END, u32::min);
    // The experts are dealt out anew for each size.
    let (stream, moe) = (comm.stream()?, Moe::new(comm, SHAPE)?);
    let mut batch = moe.batch(SHAPE, MoeFormat::Bf16)?;
    let MoeShape { experts, hidden, topk, max_tokens: tokens } = SHAPE;
    let (weights, y) = (comm.buffer_from(&WEIGHTS.repeat(tokens))?, comm.buffer(tokens * hidden)?);

    while *step < if comm.size() < RANKS { RELIEF } else { END } {
        let mut random = fastrand::Rng::with_seed(u64::from(*step) << 8 | comm.rank() as u64);
        let x: Vec<_> = (0..y.len()).map(|_| Bf16::from_f32(random.i8(-4..=4).into())).collect();
        let ids: Vec<_> = (0..tokens * topk).map(|_| random.i64(0..experts as i64)).collect();
        moe.dispatch(&stream, &comm.buffer_from(&x)?, &comm.buffer_from(&ids)?, &mut batch)?;
        if doomed && *step == DEATH {
            kill_process(getpid(), Signal::KILL).expect("a process can kill itself");
        }

        // Expert `e` multiplies by `e + 1`. A real one would be a kernel.
        let rows = batch.rows::<Bf16>()?;
        let mut outputs = stream.read(&rows)?;
        let each = outputs.chunks_mut(comm.size() * tokens * hidden);
        for (expert, rows) in batch.local_experts().zip(each) {
            rows.iter_mut().for_each(|x| *x = Bf16::from_f32(x.to_f32() * (expert + 1) as f32));
        }
        stream.write(&rows, &outputs)?;
        moe.combine(&stream, &batch, &rows, &weights, &y)?;

        // These numbers are small enough to be exact.
        for (at, (x, y)) in x.iter().zip(stream.read(&y)?).enumerate() {
            let terms = ids[at / hidden * topk..].iter().zip(WEIGHTS);
            let factor: f32 = terms.map(|(expert, weight)| (expert + 1) as f32 * weight).sum();
            assert_eq!(y.to_f32(), x.to_f32() * factor, "step {step} on {comm:?}");
        }
        if comm.rank() == 0 {
            println!("step {step} is right on {comm:?}");
        }
        *step += 1;
    }
    comm.barrier()
}
