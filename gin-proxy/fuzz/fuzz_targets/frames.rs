#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    warpwire_proxy::fuzz::frames(input);
});
