//! A user's crate gets PTX and cubins for every architecture. `scripts/test ptx` runs this, with ptxas.

extern crate warpwire_python_kernels;

use warpwire_device::__private::simt::Routes;
use warpwire_device::__private::simt::launcher::LINKED;

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn each_cubin_holds_one_variant_of_each_kernel() {
    let code = LINKED[0].code.unwrap();
    assert!(!code.is_on_demand());
    let (ptx, cubins): (Vec<_>, Vec<_>) = code.images().iter().partition(|one| one.cubin_sm == 0);
    assert_eq!(Vec::from_iter(ptx.iter().map(|one| one.ptx_sm)), [80, 90]);
    assert!(ptx.iter().all(|one| holds(one.bytes(), &format!(".target sm_{}\n", one.ptx_sm))));

    for routes in [Routes::Direct, Routes::Proxy, Routes::Gdaki] {
        let serving = Vec::from_iter(cubins.iter().filter(|one| one.serves(routes)));
        let made =
            Vec::from_iter(serving.iter().map(|one| (one.ptx_sm, one.cubin_sm, one.cuda_major)));
        assert_eq!(made, [(80, 80, 12), (90, 90, 12), (90, 100, 12), (90, 120, 12)]);
        for bytes in serving.iter().map(|one| one.bytes()) {
            assert!(bytes.starts_with(b"\x7fELF") && holds(bytes, "warpwire_abi_version"));
            for (variant, symbol) in
                LINKED.iter().flat_map(|kernel| kernel.symbols.iter().enumerate())
            {
                assert_eq!(holds(bytes, symbol), variant == routes as usize, "{symbol}");
            }
        }
    }
}
