// Each rank sends its numbers to the next. Run it with `warpwire run -n 2 -- ./ring`.
#include <stdio.h>
#include <stdlib.h>

#include <warpwire.cuh>

#define TRY(call) if (call) fprintf(stderr, "%s\n", warpwire_last_error()), exit(1)

__global__ void ring(warpwire::DevComm comm, warpwire::View<float> inbox, float *x) {
    const warpwire::Block block;
    const warpwire::Gin gin = comm.gin();
    const warpwire::Signal arrived = comm.signal(0);
    x[threadIdx.x] = comm.rank();
    comm.barrier(block, warpwire::Team::world, 0).sync();  // Every rank has finished with its inbox.
    gin.put(block, (comm.rank() + 1) % comm.size(), inbox, x, blockDim.x, arrived.add(1));
    gin.wait(block, arrived, gin.expect(block, arrived, 1));
    gin.flush(block);  // Now x may change.
    x[threadIdx.x] = inbox.local()[threadIdx.x];
}

int main() {
    warpwire_comm_t *comm;
    warpwire_devcomm_t *devcomm;
    warpwire_window_t *window;
    warpwire_stream_t *stream;
    warpwire::DevComm handle;
    warpwire::View<float> inbox;
    float *x, first;
    int rank, gpu;
    TRY(warpwire_comm_join(&comm, nullptr));
    TRY(warpwire_comm_rank(comm, &rank) || warpwire_comm_gpu(comm, &gpu));
    TRY(warpwire_devcomm_create(comm, {1, 1, 0, 1, 0}, &devcomm) || warpwire::get(devcomm, &handle));
    TRY(warpwire_window_create(comm, "inbox", 256 * sizeof(float), 0, &window) || warpwire::get(window, &inbox));
    TRY(warpwire_mem_alloc(comm, 256 * sizeof(float), (void **)&x));
    TRY(warpwire_stream_wrap(comm, cudaStreamLegacy, &stream));
    cudaSetDevice(gpu);

    TRY(warpwire::admit(devcomm, stream, "ring", ring, 1, 256));
    ring<<<1, 256>>>(handle, inbox, x);
    TRY(warpwire_stream_read(stream, &first, x, sizeof(first)));
    printf("rank %d got %g\n", rank, first);
    TRY(warpwire_window_close(window) || warpwire_devcomm_destroy(devcomm));
    TRY(warpwire_stream_destroy(stream) || warpwire_comm_destroy(comm));
}
