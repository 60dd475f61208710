//! The cost model's estimates, for a job that runs or for any cluster. They are for `warpwire tune`.

use warpwire_kernels::collectives::THREADS;

use super::call::{Elements, Operation};
use super::geometry::{Defaults, Geometry, Room};
use super::links::Links;
use super::model::Model;
use super::request::Outline;
use super::{Algorithm, Collectives, CollectivesBuilder, DType, ReduceOp};
use crate::placement::Placement;

/// A call whose time is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Question {
    /// The collective. A root is rank 0.
    pub operation: Operation,
    /// The type, of which a reduction is the sum.
    pub dtype: DType,
    /// The elements in a part.
    pub count: usize,
    /// The output is a window.
    pub window: bool,
}

/// How the library would run a call, and how long the model expects that to take in a graph.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are what they are called")]
pub struct Forecast {
    pub algorithm: Algorithm,
    pub sms: usize,
    pub pieces: u32,
    pub micros: f64,
}

impl Model {
    pub(super) fn forecast(
        &self,
        Question { operation, dtype, count, window }: Question,
    ) -> Forecast {
        let (elements, op) = (Elements::of(dtype), ReduceOp::Sum);
        let outline =
            Outline { operation, dtype, elements, op, premultiplies: false, root: 0, count };
        let mut plan = outline.plan(&self.geometry);
        plan.zero_copy = window && operation.is_for_all();
        let choice = self.choose(operation, &plan);
        Forecast {
            algorithm: choice.algorithm,
            sms: choice.blocks,
            pieces: choice.plan.pieces,
            micros: choice.micros,
        }
    }
}

/// Returns the forecast for a call of `collectives`.
pub fn forecast(collectives: &Collectives, question: Question) -> Forecast {
    collectives.model.forecast(question)
}

/// Returns the forecast for the default options on `hosts` of `ranks_each` whole GPUs. Neither number is zero.
pub fn forecast_on(links: Links, [hosts, ranks_each]: [usize; 2], question: Question) -> Forecast {
    let placement = Placement::new((0..hosts * ranks_each).map(|rank| rank / ranks_each));
    let Defaults { sms, staging_bytes, .. } = Defaults::of(hosts > 1);
    let room = Room {
        networked: hosts > 1,
        threads: THREADS,
        sms,
        sms_are_set: false,
        staging_bytes,
        grows: false,
    };
    Model { geometry: Geometry::new(placement, &room), links, wanted: None }.forecast(question)
}

/// Plans by `links`, whatever figures have been saved. Rank 0's count.
pub fn planning_by(mut builder: CollectivesBuilder, links: Links) -> CollectivesBuilder {
    builder.links = Some(links);
    builder
}
