// Gives kernels the objects of the C API, and launches them. Part of warpwire.cuh.
#ifndef WARPWIRE_HOST_CUH
#define WARPWIRE_HOST_CUH

#include <cuda_runtime.h>

#include "../warpwire.h"

namespace warpwire {

// Gives what a kernel takes for a devcomm. A program that was compiled for another version is refused.
inline warpwire_status_t get(warpwire_devcomm_t *devcomm, DevComm *out) {
    return warpwire_devcomm_export(devcomm, WARPWIRE_DEVICE_VERSION, &out->raw);
}

// Gives what a kernel takes for a window. The window must outlive those kernels.
template <class T> warpwire_status_t get(warpwire_window_t *window, View<T> *out) {
    return warpwire_window_export(window, WARPWIRE_DEVICE_VERSION, &out->raw);
}

// Call this before `kernel<<<blocks, threads, shared_bytes, ...>>>` on the CUDA stream that `stream` wraps, for a kernel
// that waits. See warpwire_devcomm_admit.
template <class... Parameters>
warpwire_status_t admit(warpwire_devcomm_t *devcomm, warpwire_stream_t *stream, const char *name, void (*kernel)(Parameters...),
                        dim3 blocks, dim3 threads, size_t shared_bytes = 0) {
    cudaFunction_t function = nullptr;
    cudaGetFuncBySymbol(&function, reinterpret_cast<const void *>(kernel));
    const warpwire_grid_t grid = {size_t(blocks.x) * blocks.y * blocks.z, size_t(threads.x) * threads.y * threads.z, shared_bytes};
    return warpwire_devcomm_admit(devcomm, stream, name, function, grid);
}

}  // namespace warpwire

#endif
