//! What the cost model expects of clusters that it has not met.

use std::fmt;

use serde::Serialize;
use warpwire::__private::{Links, Operation, Question, forecast_on};
use warpwire::{DType, Route};

use super::{Prediction, write_figures};

const GPUS_IN_A_HOST: usize = 8;
const HOSTS: [usize; 5] = [1, 2, 8, 32, 128];
const CALLS: [Operation; 4] =
    [Operation::AllReduce, Operation::ReduceScatter, Operation::AllGather, Operation::AllToAll];
const BYTES: [usize; 4] = [16 << 10, 1 << 20, 64 << 20, 1 << 30];

#[derive(Serialize)]
pub(super) struct Table {
    assumed: Links,
    predictions: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    gpus: usize,
    #[serde(flatten)]
    prediction: Prediction,
}

impl Table {
    pub(super) fn new() -> Self {
        let (assumed, dtype) = (Links::assumed(Some(1), Route::Gdaki), DType::Bf16);
        let mut predictions = Vec::new();
        for (operation, hosts) in
            CALLS.into_iter().flat_map(|call| HOSTS.map(|hosts| (call, hosts)))
        {
            let gpus = hosts * GPUS_IN_A_HOST;
            let parts = if operation == Operation::AllReduce { 1 } else { gpus };
            predictions.extend(BYTES.map(|bytes| {
                let question = Question {
                    operation,
                    dtype,
                    count: bytes / dtype.size() / parts,
                    window: false,
                };
                let forecast = forecast_on(assumed, [hosts, GPUS_IN_A_HOST], question);
                Line { gpus, prediction: Prediction::new(operation, bytes, forecast) }
            }));
        }
        Self { assumed, predictions }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Predictions, not measurements: BF16 in buffers, on hosts of {GPUS_IN_A_HOST} GPUs with these assumed links.\n"
        )?;
        write_figures(f, "direct", &self.assumed.direct)?;
        write_figures(f, "network", &self.assumed.network)?;
        writeln!(f, "\n GPUs  {}", Prediction::HEAD)?;
        self.predictions
            .iter()
            .try_for_each(|Line { gpus, prediction }| writeln!(f, "{gpus:>5}  {prediction}"))
    }
}
