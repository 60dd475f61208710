//! Input files, and what the manual says must come of them. This shares no code with the command.

use std::collections::{BTreeMap, BTreeSet};

use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::process::Folder;

/// A folder whose sample has only `tokens` of its 512, for tests that run it many times.
pub(crate) fn with_short_sample(tokens: usize) -> Folder {
    let folder = Folder::new();
    folder.write("sample", &Layer::parse(&folder.read("sample")).first(tokens).bytes());
    folder
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Vec<f64>,
}

/// The tensors of a safetensors file.
#[derive(Clone)]
pub(crate) struct Layer(pub(crate) BTreeMap<String, Tensor>);

impl Layer {
    /// Ids can repeat or be -1. Every dtype holds the values exactly.
    pub(crate) fn random(tokens: usize, hidden: usize, topk: usize, experts: i32) -> Self {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut tensor = |name: &str, dtype, width, range: std::ops::Range<i32>, scale: f64| {
            let values = (0..tokens * width).map(|_| f64::from(rng.i32(range.clone())) * scale);
            (
                name.to_owned(),
                Tensor { dtype, shape: vec![tokens, width], values: values.collect() },
            )
        };
        Self(BTreeMap::from([
            tensor("x", Dtype::BF16, hidden, -128..128, 1.0 / 32.0),
            tensor("topk_idx", Dtype::I64, topk, -1..experts, 1.0),
            tensor("topk_weights", Dtype::F32, topk, 4..16, 1.0 / 16.0),
        ]))
    }

    /// Only the first `tokens`.
    pub(crate) fn first(mut self, tokens: usize) -> Self {
        self.0.retain(|name, _| ["x", "topk_idx", "topk_weights"].contains(&name.as_str()));
        for Tensor { shape, values, .. } in self.0.values_mut() {
            shape[0] = tokens;
            values.truncate(tokens * shape[1]);
        }
        self
    }

    pub(crate) fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.0.get_mut(name).unwrap()
    }

    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let file = SafeTensors::deserialize(bytes).unwrap();
        let tensors = file.iter().map(|(name, view)| {
            let decode = |bytes: &[u8]| match view.dtype() {
                Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
                Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
                Dtype::I32 => i32::from_le_bytes(bytes.try_into().unwrap()).into(),
                Dtype::I64 => i64::from_le_bytes(bytes.try_into().unwrap()) as f64,
                other => panic!("`{name}` has dtype {other}"),
            };
            let values = view.data().chunks(view.dtype().bitsize() / 8).map(decode).collect();
            (name.to_owned(), Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), values })
        });
        Self(tensors.collect())
    }

    /// The data starts at an odd offset, as the format allows and its usual writers avoid.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let (mut header, mut data) = (json!({}), Vec::new());
        for (name, Tensor { dtype, shape, values }) in &self.0 {
            let start = data.len();
            for &value in values {
                match dtype {
                    Dtype::BF16 => data.extend(bf16::from_f64(value).to_le_bytes()),
                    Dtype::F16 => data.extend(f16::from_f64(value).to_le_bytes()),
                    Dtype::F32 => data.extend((value as f32).to_le_bytes()),
                    Dtype::F64 => data.extend(value.to_le_bytes()),
                    Dtype::I32 => data.extend((value as i32).to_le_bytes()),
                    Dtype::I64 => data.extend((value as i64).to_le_bytes()),
                    other => panic!("`{name}` has dtype {other}"),
                }
            }
            header[name] =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        }
        let header = header.to_string();
        let header = format!("{header:width$}", width = header.len() | 1);
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
    }

    /// The distinct experts of each token.
    pub(crate) fn experts_of_tokens(&self) -> Vec<BTreeSet<usize>> {
        let ids = &self.0["topk_idx"];
        let distinct =
            |ids: &[f64]| ids.iter().filter(|&&id| id >= 0.0).map(|&id| id as usize).collect();
        ids.values.chunks(ids.shape[1]).map(distinct).collect()
    }

    /// Panics unless `output` is the right file for this input.
    #[track_caller]
    pub(crate) fn assert_gives(&self, experts: usize, output: &[u8]) {
        self.assert_gives_within(0.01, experts, output);
    }

    /// The same, with each row within `tolerance` by norm.
    #[track_caller]
    pub(crate) fn assert_gives_within(&self, tolerance: f64, experts: usize, output: &[u8]) {
        let [x, ids, weights] = ["x", "topk_idx", "topk_weights"].map(|name| &self.0[name]);
        let (hidden, topk, output) = (x.shape[1], ids.shape[1], Self::parse(output).0);
        assert_eq!(Vec::from_iter(output.keys()), ["recv_count", "y"]);
        let (y, counts) = (&output["y"], &output["recv_count"]);
        assert_eq!((y.dtype, &y.shape), (Dtype::BF16, &x.shape));
        assert_eq!((counts.dtype, &counts.shape[..]), (Dtype::I32, &[experts][..]));

        let mut load = vec![0.0; experts];
        self.experts_of_tokens().into_iter().flatten().for_each(|expert| load[expert] += 1.0);
        assert_eq!(counts.values, load);

        for (token, found) in y.values.chunks(hidden).enumerate() {
            let mut expected = vec![0.0; hidden];
            for slot in (token * topk..(token + 1) * topk).filter(|&slot| ids.values[slot] >= 0.0) {
                let (expert, weight) = (ids.values[slot], weights.values[slot]);
                for j in 0..hidden {
                    expected[(j + expert as usize) % hidden] +=
                        weight * x.values[token * hidden + j] * (1.0 + expert / experts as f64);
                }
            }
            let size: f64 = expected.iter().map(|value| value * value).sum();
            let miss: f64 = expected.iter().zip(found).map(|(a, b)| (a - b) * (a - b)).sum();
            assert!(miss.sqrt() <= tolerance * size.sqrt(), "token {token} is wrong");
        }
    }
}
