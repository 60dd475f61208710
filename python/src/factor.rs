//! The factor of a premultiplied sum.

use pyo3::prelude::*;
use warpwire::{Bf16, Communicator, DType, E4m3, F16, Factor};

use crate::memory::Place;

/// A factor as the package passes it: an integer only for a type of integers, which holds it.
#[derive(FromPyObject)]
pub(crate) enum Given {
    Memory(Place),
    Integer(i128),
    Float(f64),
}

impl Given {
    pub(crate) fn as_factor(&self, comm: &Communicator, dtype: DType) -> warpwire::Result<Factor> {
        let factor = match (self, dtype) {
            (Self::Memory(place), _) => Factor::from(&place.local(comm)?),
            (&Self::Integer(value), _) => Factor::from(value as u64),
            (&Self::Float(value), DType::F64) => Factor::from(value),
            (&Self::Float(value), DType::F16) => Factor::from(F16::from_f32(value as f32)),
            (&Self::Float(value), DType::Bf16) => Factor::from(Bf16::from_f32(value as f32)),
            (&Self::Float(value), DType::E4m3) => Factor::from(E4m3::from_f32(value as f32)),
            (&Self::Float(value), DType::E5m2) => Factor::from(nearest_e5m2(value as f32)),
            (&Self::Float(value), _) => Factor::from(value as f32),
        };
        Ok(factor.with_dtype(dtype))
    }
}

/// Rounds to nearest even. An e5m2 is the upper byte of an F16.
fn nearest_e5m2(value: f32) -> u8 {
    const LARGEST: u8 = 0x7b;
    if !value.is_finite() {
        return (F16::from_f32(value).to_bits() >> 8) as u8;
    }
    let widen = |bits: u8| F16::from_bits(u16::from(bits) << 8).to_f32();
    let rounds_up = |&bits: &u8| {
        let midpoint = widen(bits).midpoint(widen(bits + 1));
        value.abs() > midpoint || (value.abs() == midpoint && bits % 2 == 1)
    };
    (0..LARGEST).take_while(rounds_up).count() as u8 | u8::from(value.is_sign_negative()) << 7
}
