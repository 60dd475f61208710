//! The exact remainder of floats, which `warpwire-build` puts in the place of LLVM's.

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// The significand of a finite value's magnitude, and its biased exponent.
fn split(value: f64) -> (u64, u32) {
    let bits = value.abs().to_bits();
    let exponent = ((bits >> FRACTION_BITS) as u32).max(1);
    (bits - (u64::from(exponent - 1) << FRACTION_BITS), exponent)
}

/// Long division of the significands, which keeps only what is left.
#[cfg_attr(not(test), unsafe(export_name = "warpwire_remainder_f64"))]
#[inline(never)]
extern "C" fn of_f64(x: f64, y: f64) -> f64 {
    let ((mut rest, mut above), (divisor, exponent)) = (split(x), split(y));
    let Some(divisor) = core::num::NonZero::new(divisor).filter(|_| x.is_finite() && !y.is_nan())
    else {
        return f64::NAN;
    };
    if x.abs() < y.abs() {
        return x;
    }
    loop {
        crate::thread::keep_rolled();
        let step = (above - exponent).min(u64::BITS - f64::MANTISSA_DIGITS);
        (rest, above) = ((rest << step) % divisor, above - step);
        if above == exponent {
            break;
        }
    }
    // The value of the divisor's last bit.
    let unit = match exponent.checked_sub(FRACTION_BITS + 1) {
        Some(below) => u64::from(below + 1) << FRACTION_BITS,
        None => 1 << (exponent - 1),
    };
    (rest as f64 * f64::from_bits(unit)).copysign(x)
}

#[cfg_attr(not(test), unsafe(export_name = "warpwire_remainder_f32"))]
extern "C" fn of_f32(x: f32, y: f32) -> f32 {
    of_f64(x.into(), y.into()) as f32
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_has_the_bits_of_the_cpus_remainder() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges =
            [0.0, -0.0, 1.0, -3.0, 0.1, 1e10, 5e-324, 2e-308, f64::MAX, f64::INFINITY, f64::NAN];
        let mut any = || match random.u8(..4) {
            0 => edges[random.usize(..edges.len())],
            1 => f64::from_bits(random.u64(..)),
            2 => f64::from_bits(random.u64(..) >> random.u32(..64)),
            _ => f32::from_bits(random.u32(..)).into(),
        };
        let same = |ours: f64, right: f64| {
            ours.to_bits() == right.to_bits() || (ours.is_nan() && right.is_nan())
        };
        for _ in 0..200_000 {
            let (x, y) = (any(), any());
            assert!(same(super::of_f64(x, y), x % y), "{x:e} % {y:e}");
            let (x, y) = (x as f32, y as f32);
            assert!(same(super::of_f32(x, y).into(), (x % y).into()), "{x:e} % {y:e}");
        }
    }
}
