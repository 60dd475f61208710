//! The plain CPU reference, and comparing results with it.

use anyhow::{Result, bail, ensure};
use half::bf16;
use serde::{Deserialize, Serialize};
use warpwire::Bf16;

use super::tokens::Tokens;
use super::{Dtype, fp8};

impl Dtype {
    /// How far a combined row may be from the reference, by norm.
    pub(super) fn tolerance(self) -> f64 {
        match self {
            Self::Bf16 => 0.01,
            Self::Fp8 => 0.07,
        }
    }
}

/// What the combined rows that passed were like.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Accuracy {
    pub(super) worst_row_error: f64,
    /// Rows whose terms cancel so nearly that rounding alone exceeds the tolerance. Each of
    /// their elements is held to that rounding instead.
    pub(super) cancelling_rows: usize,
}

impl Accuracy {
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            worst_row_error: self.worst_row_error.max(other.worst_row_error),
            cancelling_rows: self.cancelling_rows + other.cancelling_rows,
        }
    }
}

/// Checks that an expert has as many rows as it has `senders`.
pub(super) fn count(expert: usize, senders: &[usize], count: i32) -> Result<()> {
    let expected = senders.len();
    ensure!(
        usize::try_from(count) == Ok(expected),
        "mismatch: expert {expert} received {count} rows, and should have {expected}"
    );
    Ok(())
}

/// Checks that an expert's `rows` are those of its `senders`, bit for bit, in any order.
pub(super) fn dispatched(
    tokens: &Tokens,
    expert: usize,
    senders: &[usize],
    rows: &[Bf16],
) -> Result<()> {
    let bits = bytemuck::cast_slice::<Bf16, u8>;
    same_rows(expert, senders, rows.chunks(tokens.hidden).map(bits), |token| {
        bits(tokens.row(token))
    })
}

/// Checks as [`dispatched`] does, for rows in any form. `row_of` gives a token's row.
pub(super) fn same_rows<Row: Ord>(
    expert: usize,
    senders: &[usize],
    rows: impl Iterator<Item = Row>,
    mut row_of: impl FnMut(usize) -> Row,
) -> Result<()> {
    let mut unclaimed = std::collections::BTreeMap::<_, usize>::new();
    rows.for_each(|row| *unclaimed.entry(row).or_default() += 1);
    for &token in senders {
        match unclaimed.get_mut(&row_of(token)) {
            Some(copies @ 1..) => *copies -= 1,
            _ => bail!("mismatch: expert {expert} lacks the row of token {token}"),
        }
    }
    Ok(())
}

/// Checks `y`, which holds the combined rows of the tokens from `first` on, against the reference.
pub(super) fn combined(
    tokens: &Tokens,
    experts: usize,
    first: usize,
    y: &[Bf16],
    dtype: Dtype,
) -> Result<Accuracy> {
    let (mut accuracy, tolerance) = (Accuracy::default(), dtype.tolerance());
    for (token, row) in (first..).zip(y.chunks(tokens.hidden)) {
        let expected = reference(tokens, experts, token, tokens.row(token));
        ensure!(
            expected.iter().all(|element| element.magnitude <= bf16::MAX.to_f64()),
            "token {token} is too large: its weighted outputs overflow BF16"
        );
        let misses = || row.iter().zip(&expected).map(|(y, e)| f64::from(y.to_f32()) - e.sum);
        let (miss, size) = (norm(misses()), norm(expected.iter().map(|element| element.sum)));
        // Every comparison below is false for a NaN.
        let error = if miss == 0.0 { 0.0 } else { miss / size };
        let only_rounding = || {
            let seen = match dtype {
                Dtype::Bf16 => expected.clone(),
                Dtype::Fp8 => {
                    reference(tokens, experts, token, &fp8::round_trip(tokens.row(token)))
                }
            };
            let close =
                |(y, e): (&Bf16, Element)| (f64::from(y.to_f32()) - e.sum).abs() <= e.rounding();
            row.iter().zip(seen).all(close)
        };
        if error <= tolerance {
            accuracy.worst_row_error = accuracy.worst_row_error.max(error);
        } else if only_rounding() {
            accuracy.cancelling_rows += 1;
        } else {
            bail!(
                "mismatch: the combined row of token {token} is off by {:.2}% of its norm, and {:.0}% \
                 is allowed",
                100.0 * error,
                100.0 * tolerance
            );
        }
    }
    Ok(accuracy)
}

#[derive(Clone, Copy, Default)]
struct Element {
    sum: f64,
    /// The sum of the terms' absolute values.
    magnitude: f64,
}

impl Element {
    /// The most that two roundings to BF16 can add up to. Unless terms cancel or
    /// underflow, this is stricter than the tolerance.
    fn rounding(self) -> f64 {
        // Each of up to 32 ranks can lose half of the smallest step.
        let underflow = 16.0 * bf16::MIN_POSITIVE_SUBNORMAL.to_f64();
        self.magnitude * bf16::EPSILON.to_f64() + self.magnitude.min(underflow)
    }
}

/// Expert `e` gives `out[(j + e) mod hidden] = in[j] * (1 + e / experts)`, rounded to BF16.
fn reference(tokens: &Tokens, experts: usize, token: usize, input: &[Bf16]) -> Vec<Element> {
    let mut row = vec![Element::default(); tokens.hidden];
    for (expert, weight) in tokens.selections(token) {
        let scale = 1.0 + expert as f32 / experts as f32;
        let (wrapped, shifted) = row.split_at_mut(expert % tokens.hidden);
        for (element, value) in shifted.iter_mut().chain(wrapped).zip(input) {
            let output = bf16::from_f32(value.to_f32() * scale);
            let term = f64::from(weight) * f64::from(output.to_f32());
            element.sum += term;
            element.magnitude += term.abs();
        }
    }
    row
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

#[cfg(test)]
mod tests {
    use super::super::tokens::Sizes;
    use super::*;

    const SIZES: Sizes = Sizes { experts: 8, tokens: 6, hidden: 64, topk: 4, ranks: 1 };

    fn right_answer(tokens: &Tokens) -> Vec<Bf16> {
        let rows = (0..tokens.len())
            .flat_map(|token| reference(tokens, SIZES.experts, token, tokens.row(token)));
        rows.map(|element| Bf16::from_f32(element.sum as f32)).collect()
    }

    fn complaint(tokens: &Tokens, y: &[Bf16]) -> String {
        combined(tokens, SIZES.experts, 0, y, Dtype::Bf16).unwrap_err().to_string()
    }

    fn bf16s(values: &[f32]) -> Vec<Bf16> {
        values.iter().copied().map(Bf16::from_f32).collect()
    }

    #[test]
    fn the_reference_rotates_scales_and_adds_repeats() {
        let (x, ids) = (bf16s(&[1.0, 2.0, 4.0]), vec![4, -1, 4]);
        let tokens = Tokens { hidden: 3, topk: 3, x, ids, weights: vec![0.5, 9.0, 1.5] };
        assert_eq!(right_answer(&tokens), bf16s(&[12.0, 3.0, 6.0]));
    }

    #[test]
    fn a_right_answer_passes() {
        let tokens = Tokens::random(SIZES, 0);
        let accuracy =
            combined(&tokens, SIZES.experts, 0, &right_answer(&tokens), Dtype::Bf16).unwrap();
        assert!((1e-4..4e-3).contains(&accuracy.worst_row_error), "{accuracy:?}");
        assert_eq!(accuracy.cancelling_rows, 0);
    }

    #[test]
    fn a_misrouted_stale_scaled_or_nan_row_fails() {
        let tokens = Tokens::random(SIZES, 0);
        let right = right_answer(&tokens);

        let mut misrouted = tokens.clone();
        misrouted.ids[2 * 4] = (misrouted.ids[2 * 4] + 1) % 8;
        assert!(complaint(&tokens, &right_answer(&misrouted)).contains("token 2"));

        for earlier in [Tokens::random(SIZES, 1), tokens.with_columns_rotated(1)] {
            let stale = [&right[..5 * 64], &right_answer(&earlier)[5 * 64..]].concat();
            assert!(complaint(&tokens, &stale).contains("token 5"));
        }

        let scaled: Vec<_> = right.iter().map(|y| Bf16::from_f32(y.to_f32() * 1.012)).collect();
        assert!(complaint(&tokens, &scaled).contains("token 0"));

        let mut poisoned = right;
        poisoned[3 * 64 + 7] = Bf16::from_f32(f32::NAN);
        assert!(complaint(&tokens, &poisoned).contains("token 3"));
    }

    #[test]
    fn a_token_that_selects_nothing_must_be_exactly_zero() {
        let mut tokens = Tokens::random(SIZES, 0);
        tokens.ids[..4].fill(-1);
        let mut y = right_answer(&tokens);
        combined(&tokens, SIZES.experts, 0, &y, Dtype::Bf16).unwrap();
        y[0] = Bf16::from_bits(1);
        assert!(complaint(&tokens, &y).contains("token 0"));
    }

    #[test]
    fn terms_that_cancel_excuse_rounding_and_no_more() {
        let (x, ids, weights) = (bf16s(&[1.0]), vec![0, 4], vec![1.501, -1.0]);
        let tokens = Tokens { hidden: 1, topk: 2, x, ids, weights };
        assert_eq!(
            combined(&tokens, 8, 0, &bf16s(&[0.0]), Dtype::Bf16).unwrap().cancelling_rows,
            1
        );
        assert!(complaint(&tokens, &bf16s(&[0.05])).contains("token 0"));
    }

    #[test]
    fn dispatched_rows_match_in_any_order_but_exactly() {
        let tokens = Tokens::random(SIZES, 0);
        let rows_of = |senders: [usize; 3]| senders.map(|token| tokens.row(token)).concat();
        let verdict = |rows: &[Bf16]| dispatched(&tokens, 0, &[1, 2, 4], rows);
        verdict(&rows_of([4, 1, 2])).unwrap();
        assert!(verdict(&rows_of([1, 3, 4])).unwrap_err().to_string().contains("token 2"));
        assert!(verdict(&rows_of([1, 2, 2])).unwrap_err().to_string().contains("token 4"));
        let mut flipped = rows_of([1, 2, 4]);
        flipped[63] = Bf16::from_bits(flipped[63].to_bits() ^ 1);
        assert!(verdict(&flipped).unwrap_err().to_string().contains("token 1"));

        count(0, &[1, 2, 4], 3).unwrap();
        assert!([2, 4, -3].iter().all(|&wrong| count(0, &[1, 2, 4], wrong).is_err()));
    }
}
