//! A crate's code for GPUs, as `warpwire-build` links it in.

use crate::Routes;

/// All of one crate's PTX and cubins.
#[repr(C)]
#[derive(Debug)]
pub struct Code {
    on_demand: u64,
    count: usize,
    images: *const Image,
}

/// One PTX module, or one cubin.
#[repr(C)]
#[derive(Debug)]
pub struct Image {
    /// The architecture of the PTX, or of the PTX that the cubin was made from: 80 for sm_80.
    pub ptx_sm: u32,
    /// The architecture of the cubin, or zero for PTX.
    pub cubin_sm: u32,
    /// Which variant of each kernel a cubin holds, as a [`Routes`]. PTX holds all.
    routes: u32,
    /// The major version of the CUDA toolkit that made the cubin.
    pub cuda_major: u32,
    start: *const u8,
    len: usize,
}

// SAFETY: both point only to constants.
unsafe impl Sync for Code {}
// SAFETY: as above.
unsafe impl Sync for Image {}

impl Code {
    /// Whether its kernels are left out when a communicator connects.
    pub fn is_on_demand(&self) -> bool {
        self.on_demand != 0
    }

    /// Its PTX modules and cubins.
    pub fn images(&self) -> &[Image] {
        // SAFETY: `warpwire-build` wrote that many there.
        unsafe { std::slice::from_raw_parts(self.images, self.count) }
    }
}

impl Image {
    /// An image that describes itself as given, and holds `bytes`.
    pub fn new(
        [ptx_sm, cubin_sm, cuda_major]: [u32; 3],
        routes: Routes,
        bytes: &'static [u8],
    ) -> Self {
        Self {
            ptx_sm,
            cubin_sm,
            routes: routes as u32,
            cuda_major,
            start: bytes.as_ptr(),
            len: bytes.len(),
        }
    }

    /// Whether it holds the kernels' variant for `routes`.
    pub fn serves(&self, routes: Routes) -> bool {
        self.cubin_sm == 0 || self.routes == routes as u32
    }

    /// The contents of its file.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they are a constant.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}
