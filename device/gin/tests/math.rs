//! The math functions keep their stated errors, against the `f64` functions of the system. `WARPWIRE_TEST_STRIDE=1` tries
//! every `f32`, which takes minutes.

use warpwire_device::{cos, exp, exp2, log, log2, rsqrt, sin, tanh};

/// The error of `ours`, in units in the last place of `right`.
fn ulps(ours: f32, right: f64) -> f64 {
    let rounded = right as f32;
    if !rounded.is_finite() || right == 0.0 {
        let same = ours.to_bits() == rounded.to_bits() || (ours.is_nan() && rounded.is_nan());
        return if same { 0.0 } else { f64::INFINITY };
    }
    let power =
        f64::from_bits(right.to_bits() & f64::INFINITY.to_bits()).max(f32::MIN_POSITIVE.into());
    let error = (f64::from(ours) - right).abs() / (power * f64::from(f32::EPSILON));
    if error.is_nan() { f64::INFINITY } else { error }
}

fn check(ours: impl Fn(f32) -> f32, right: impl Fn(f64) -> f64, limit: f64) {
    let stride =
        std::env::var("WARPWIRE_TEST_STRIDE").map_or(4099, |stride| stride.parse().unwrap());
    let edges =
        [0.0, 1.0, 88.72284, 103.97208, 65536.0, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY];
    let near = edges.into_iter().flat_map(|edge| [edge.next_down(), edge, edge.next_up()]);
    let values =
        (0..=u32::MAX).step_by(stride).map(f32::from_bits).chain(near.flat_map(|x| [x, -x]));
    let errors = values.map(|x| (ulps(ours(x), right(x.into())), x));
    let (worst, at) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    println!("the worst error is {worst:.3} ulp, at {at:e}");
    assert!(worst <= limit);
}

macro_rules! functions {
    ($($test:ident: $ours:expr, $right:expr, $limit:expr;)*) => {$(
        #[test]
        fn $test() {
            check($ours, $right, $limit);
        }
    )*};
}

functions! {
    exp_keeps_its_error: exp, f64::exp, 1.1;
    exp2_keeps_its_error: exp2, f64::exp2, 1.1;
    log_keeps_its_error: log, f64::ln, 1.5;
    log2_keeps_its_error: log2, f64::log2, 2.0;
    rsqrt_keeps_its_error: rsqrt, |x: f64| x.sqrt().recip(), 1.5;
    sin_keeps_its_error: sin, f64::sin, 1.6;
    cos_keeps_its_error: cos, f64::cos, 1.6;
    tanh_keeps_its_error: tanh, f64::tanh, 2.5;
}
