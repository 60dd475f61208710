//! Chooses, among a crate's cubins and PTX, what runs on a GPU.

use warpwire_bootstrap::{Result, error, variables};
use warpwire_simt::Routes;
use warpwire_simt::code::Image;

use super::GpuInfo;
use crate::settings::{self, Settings};

/// Orin, and Thor as CUDA 12 numbers it. A Tegra runs only the cubins of its very architecture.
const TEGRA: [u32; 2] = [87, 101];

/// What decides the choice.
#[derive(Clone, Copy)]
pub(super) struct Target {
    /// The GPU's architecture: 86 for sm_86.
    sm: u32,
    cuda_major: u32,
    /// The newest PTX that may be used, by itself or through its cubins.
    newest_ptx: u32,
    cubins: bool,
}

impl Target {
    pub(super) fn of(gpu: &GpuInfo) -> Result<Self> {
        let (GpuInfo { ordinal, name, .. }, sm) = (gpu, gpu.capability.0 * 10 + gpu.capability.1);
        if sm < 80 {
            return Err(error!(
                Unavailable,
                "GPU {ordinal} ({name}) is sm_{sm}, and warpwire needs sm_80 (Ampere) or later; \
                 WARPWIRE_DEVICE=cpu runs on the emulator"
            ));
        }
        let newest_ptx =
            Settings::from_env().read(&settings::ARCH)?.map_or(sm, |arch| arch.0.min(sm));
        let cubins = variables::foreign("CUDA_FORCE_PTX_JIT").is_none_or(|value| value != "1");
        Ok(Self { sm, cuda_major: gpu.driver.0, newest_ptx, cubins })
    }

    /// A cubin runs on the GPUs of its major version, from its minor one on.
    pub(super) fn cubin(self, images: &[Image], routes: Routes) -> Option<&Image> {
        let ptx_sm = self.ptx(images).filter(|_| self.cubins)?.ptx_sm;
        let oldest = if TEGRA.contains(&self.sm) { self.sm } else { self.sm / 10 * 10 };
        let runs = |image: &&Image| {
            (image.ptx_sm == ptx_sm && image.serves(routes) && image.cuda_major <= self.cuda_major)
                && (oldest..=self.sm).contains(&image.cubin_sm)
        };
        images.iter().filter(runs).max_by_key(|image| image.cubin_sm)
    }

    pub(super) fn ptx(self, images: &[Image]) -> Option<&Image> {
        let runs = |image: &&Image| image.cubin_sm == 0 && image.ptx_sm <= self.newest_ptx;
        images.iter().filter(runs).max_by_key(|image| image.ptx_sm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The architectures of the cubin and the PTX that a wheel's GPU gets.
    fn choice(target: Target, assembler: u32) -> (Option<u32>, Option<u32>) {
        let all = [(80, 0), (90, 0), (80, 80), (90, 90), (90, 100), (90, 120)];
        let images = all.iter().flat_map(|&(ptx, cubin)| {
            [Routes::Direct, Routes::Proxy]
                .map(|routes| Image::new([ptx, cubin, assembler], routes, &[]))
        });
        let images = Vec::from_iter(images);
        assert!(target.cubin(&images, Routes::Gdaki).is_none());
        let cubin =
            target.cubin(&images, Routes::Proxy).inspect(|one| assert!(one.serves(Routes::Proxy)));
        (cubin.map(|image| image.cubin_sm), target.ptx(&images).map(|image| image.ptx_sm))
    }

    fn gpu(sm: u32) -> Target {
        Target { sm, cuda_major: 12, newest_ptx: sm, cubins: true }
    }

    #[test]
    fn each_gpu_gets_the_cubin_of_its_family_or_else_ptx() {
        for (sm, cubin, ptx) in [
            (80, Some(80), 80),
            (87, None, 80),
            (89, Some(80), 80),
            (90, Some(90), 90),
            (101, None, 90),
            (103, Some(100), 90),
            (110, None, 90),
            (121, Some(120), 90),
            (130, None, 90),
        ] {
            assert_eq!(choice(gpu(sm), 12), (cubin, Some(ptx)), "sm_{sm}");
        }
    }

    #[test]
    fn an_old_driver_or_the_users_wish_means_ptx() {
        assert_eq!(choice(gpu(90), 13), (None, Some(90)));
        assert_eq!(choice(Target { cubins: false, ..gpu(90) }, 12), (None, Some(90)));
        assert_eq!(choice(Target { newest_ptx: 80, ..gpu(90) }, 12), (None, Some(80)));
    }
}
