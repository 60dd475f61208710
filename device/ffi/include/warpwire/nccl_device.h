// NCCL's device API on warpwire, so that kernels written for it compile from source. The program then runs on
// warpwire's libnccl.so.2. `warpwire config --nccl` prints the flags, which put this header ahead of NVIDIA's; nccl.h is
// still NVIDIA's.
//
// It lacks multimem, signals in windows, the low-latency all-to-all and reduce_copy. When a transfer is out of bounds, or
// a wait's peer fails, the calling threads end, and ncclCommGetAsyncError reports the function and the line.
#ifndef WARPWIRE_NCCL_DEVICE_H
#define WARPWIRE_NCCL_DEVICE_H

#include <nccl.h>

#include "nccl_device/types.h"

#include "nccl_device/host.h"

#ifdef __CUDACC__
#include "nccl_device/barriers.cuh"
#include "nccl_device/coops.cuh"
#include "nccl_device/gin.cuh"
#include "nccl_device/pointers.cuh"
#endif

#endif
