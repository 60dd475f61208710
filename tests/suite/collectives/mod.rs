//! Collectives, and sends and receives.

mod calls;
mod cases;
mod errors;
mod growth;
mod hosts;
mod model;
mod multicast;
mod pairs;
mod results;

use warpwire::__private::{Links, planning_by};
use warpwire::{Algorithm, Collectives, CollectivesBuilder, Result, Route};

use crate::common::Rank;

const ALGORITHMS: [Algorithm; 5] = {
    use Algorithm::*;
    [LowLatency, OneHop, TwoHops, Hierarchical, CopyEngines]
};

/// Makes the default choices those of a cluster with NVLink and TCP, whatever the machine and its saved figures.
fn planned_for_gpus(builder: CollectivesBuilder) -> CollectivesBuilder {
    planning_by(builder, Links::assumed(Some(1), Route::Tcp))
}

/// Pieces of a few hundred bytes, so that small tests go round the banks and slots many times.
/// There are two blocks and FIFOs.
fn cramped(rank: &Rank, algorithm: Algorithm) -> Result<Collectives> {
    let builder = Collectives::builder().algorithm(algorithm).sms(2);
    builder.staging_bytes(rank.size() * (8 << 10)).build(rank)
}
