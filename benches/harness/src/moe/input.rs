//! Reading `--input`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use warpwire::{Bf16, Pod};

use super::memory;
use super::tokens::Tokens;

pub(super) fn read(path: &Path, experts: usize) -> Result<Tokens> {
    let read = || {
        // Opening a pipe could wait for ever, so the kind is found first.
        let kind = fs::metadata(path)?.file_type();
        ensure!(!kind.is_dir(), "it is a directory");
        ensure!(kind.is_file(), "it is not a regular file");
        // SAFETY: the mapping is only read, and only in this call; nobody is to change an input
        // while it loads. Mapping it leaves the tensors that we ignore on the disk.
        parse(&unsafe { Mmap::map(&File::open(path)?) }?, experts)
    };
    read().with_context(|| format!("cannot use {} as input", path.display()))
}

fn parse(bytes: &[u8], experts: usize) -> Result<Tokens> {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    let file = SafeTensors::deserialize(bytes).map_err(|cause| match cause {
        HeaderTooSmall | InvalidHeaderLength => anyhow!("it is truncated within its header"),
        MetadataIncompleteBuffer => {
            anyhow!("it is truncated or padded: its header does not describe {} bytes", bytes.len())
        }
        cause => anyhow!("it is not a safetensors file: {cause}"),
    })?;
    let x = Matrix::find(&file, "x", "hidden")?;
    let ids = Matrix::find(&file, "topk_idx", "topk")?;
    let weights = Matrix::find(&file, "topk_weights", "topk")?;
    ensure!(x.shape[0] == ids.shape[0], "the shapes disagree on the tokens: {x}, and {ids}");
    ensure!(weights.shape == ids.shape, "the shapes disagree: {ids}, and {weights}");
    memory::check_host(2.0 * x.elements() + 12.0 * ids.elements())?;

    let tokens = Tokens {
        hidden: x.shape[1],
        topk: ids.shape[1],
        x: match x.dtype {
            Dtype::BF16 => x.map(Bf16::from_bits),
            Dtype::F16 => x.map(|bits| Bf16::from_f32(f16::from_bits(bits).to_f32())),
            Dtype::F32 => x.map(Bf16::from_f32),
            other => bail!("`x` has dtype {other}; it can be BF16, F16 or F32"),
        },
        ids: match ids.dtype {
            Dtype::I64 => ids.map(|id: i64| id),
            Dtype::I32 => ids.map(|id: i32| id.into()),
            other => bail!("`topk_idx` has dtype {other}; it can be I64 or I32"),
        },
        weights: match weights.dtype {
            Dtype::F64 => weights.map(|weight: f64| weight as f32),
            Dtype::F32 => weights.map(|weight: f32| weight),
            Dtype::F16 => weights.map(|bits| f16::from_bits(bits).to_f32()),
            Dtype::BF16 => weights.map(|bits| bf16::from_bits(bits).to_f32()),
            other => bail!("`topk_weights` has dtype {other}; it can be F64, F32, F16 or BF16"),
        },
    };
    check_values(&tokens, experts)?;
    Ok(tokens)
}

fn check_values(Tokens { hidden, topk, x, ids, weights }: &Tokens, experts: usize) -> Result<()> {
    if let Some(at) = ids.iter().position(|id| !(-1..experts as i64).contains(id)) {
        let (token, id) = (at / topk, ids[at]);
        bail!("token {token} selects expert {id}, which is out of range: --experts is {experts}");
    }
    // No result could be checked against these.
    if let Some(at) = x.iter().position(|value| !value.to_f32().is_finite()) {
        bail!("`x` is not finite in BF16 at token {}, column {}", at / hidden, at % hidden);
    }
    if let Some(at) = weights.iter().position(|weight| !weight.is_finite()) {
        bail!("`topk_weights` is not finite in F32 at token {}, column {}", at / topk, at % topk);
    }
    Ok(())
}

/// A tensor with a row for each token, and at least one column.
struct Matrix<'a> {
    name: &'static str,
    dtype: Dtype,
    shape: [usize; 2],
    data: &'a [u8],
}

impl<'a> Matrix<'a> {
    fn find(file: &SafeTensors<'a>, name: &'static str, columns: &str) -> Result<Self> {
        let tensor = file.tensor(name).map_err(|_| anyhow!("it has no tensor `{name}`"))?;
        let shape = tensor.shape();
        let &[rows, width @ (1..)] = shape else {
            bail!(
                "`{name}` has shape {shape:?}; it must be [tokens, {columns}], with {columns} > 0"
            );
        };
        Ok(Self { name, dtype: tensor.dtype(), shape: [rows, width], data: tensor.data() })
    }

    fn elements(&self) -> f64 {
        self.shape[0] as f64 * self.shape[1] as f64
    }

    /// Converts the elements, which can lie at any address.
    fn map<T: Pod, U>(&self, convert: impl Fn(T) -> U) -> Vec<U> {
        let elements = self.data.chunks_exact(size_of::<T>());
        elements.map(bytemuck::pod_read_unaligned).map(convert).collect()
    }
}

impl std::fmt::Display for Matrix<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` is {:?}", self.name, self.shape)
    }
}
