//! Collectives, and sends and receives.

mod calls;
mod errors;
mod growth;
mod model;
mod pairs;
mod results;

use warpwire::{Algorithm, Collectives, Result};

use crate::common::Rank;

const ALGORITHMS: [Algorithm; 3] = [Algorithm::LowLatency, Algorithm::OneHop, Algorithm::TwoHops];

/// Pieces of a few hundred bytes, so that small tests go round the banks and slots many times.
/// There are two blocks and FIFOs.
fn cramped(rank: &Rank, algorithm: Algorithm) -> Result<Collectives> {
    let builder = Collectives::builder().algorithm(algorithm).sms(2);
    builder.staging_bytes(rank.size() * (8 << 10)).build(rank)
}
