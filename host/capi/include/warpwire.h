/* warpwire's C API. It is generated from host/capi/src; docs/c.md is the manual.
 *
 * Every call returns a status, and warpwire_last_error() then has the cause. A null or destroyed handle is
 * WARPWIRE_INVALID. Any thread can use any handle. All ranks must make a collective call, in the same order.
 * Outputs come before inputs. */

#pragma once

#include <stddef.h>
#include <stdint.h>

// A window's flag: all ranks give collectives the same offsets in it, so peers write straight into the outputs.
#define WARPWIRE_WINDOW_SYMMETRIC 1

// A window's flag: its size can differ by rank.
#define WARPWIRE_WINDOW_UNEVEN 2

// What a call returns.
typedef enum warpwire_status_t {
    WARPWIRE_OK,
    // An argument, a handle or a setting is wrong, or past a limit.
    WARPWIRE_INVALID,
    // The ranks made different collective calls, or gave different arguments.
    WARPWIRE_MISMATCH,
    // A kernel's wait or a collective call passed its deadline.
    WARPWIRE_TIMEOUT,
    // Another rank failed first, or has left.
    WARPWIRE_PEER_FAILED,
    // This rank aborted.
    WARPWIRE_ABORTED,
    // A kernel faulted, or warpwire itself has a bug.
    WARPWIRE_FAULT,
    // This machine or this build lacks what was asked for.
    WARPWIRE_UNAVAILABLE,
    // The operating system, the NIC or the CUDA driver refused.
    WARPWIRE_SYSTEM,
} warpwire_status_t;

// The staging and the state of collectives. They run in the order in which they were made, on whatever streams. A
// call that is refused, or that fails, poisons it on all ranks.
typedef struct warpwire_collectives_t warpwire_collectives_t;

// One rank's handle to its group of ranks, like ncclComm_t.
typedef struct warpwire_comm_t warpwire_comm_t;

// The contexts, signals, counters and barriers that kernels use, like ncclDevComm.
typedef struct warpwire_devcomm_t warpwire_devcomm_t;

// A kernel of a crate that was built as a cdylib.
typedef struct warpwire_kernel_t warpwire_kernel_t;

// One-sided calls for programs that write no kernel. Its puts, gets, signals and barriers run in the order in which
// they were made, on whatever streams.
typedef struct warpwire_rma_t warpwire_rma_t;

// A queue of calls that run in order, on a GPU or on the emulator.
typedef struct warpwire_stream_t warpwire_stream_t;

// Memory that peers can put to and get from, like ncclWindow_t.
typedef struct warpwire_window_t warpwire_window_t;

// Where ranks meet, like ncclUniqueId. It serves for one communicator.
typedef struct warpwire_id_t {
    uint8_t bytes[128];
} warpwire_id_t;

// A value for the setting called `name`, such as "WARPWIRE_TIMEOUT_MS". It overrides the environment's.
typedef struct warpwire_setting_t {
    const char *name;
    const char *value;
} warpwire_setting_t;

// How to connect. Zeros, or a null pointer to it, give the defaults.
typedef struct warpwire_options_t {
    const struct warpwire_setting_t *settings;
    size_t setting_count;
    // The CUDA device to use. If this is null, the launcher's local rank picks one, or else a machine's ranks take
    // its GPUs in turn.
    const int *gpu;
} warpwire_options_t;

// What a devcomm must provide, like ncclDevCommRequirements. It has at least one context.
typedef struct warpwire_requirements_t {
    size_t contexts;
    size_t signals;
    size_t counters;
    size_t barriers;
    // Not zero if kernels make remote atomics.
    int remote_atomics;
} warpwire_requirements_t;

// The size of a launch.
typedef struct warpwire_grid_t {
    size_t blocks;
    size_t threads;
    size_t shared_bytes;
} warpwire_grid_t;

// A kernel's argument. Set `bytes`, and one of `value`, `memory` and `window`.
typedef struct warpwire_argument_t {
    size_t bytes;
    // Plain data on the host, which is copied.
    const void *value;
    // Device memory, for a Span.
    void *memory;
    // The window's bytes from `offset`, for a View or a Span.
    struct warpwire_window_t *window;
    size_t offset;
} warpwire_argument_t;

// A place in a peer's part of a window.
typedef struct warpwire_remote_t {
    int peer;
    struct warpwire_window_t *window;
    // In bytes.
    size_t offset;
} warpwire_remote_t;

// The pages that one call moves: for each i, page `local_pages[i]` on this rank and page `remote_pages[i]` on the peer.
// Pages count from each side's offset. The lists are in host memory, and are copied by the call.
typedef struct warpwire_pages_t {
    // This rank's side.
    struct warpwire_window_t *window;
    // In bytes.
    size_t offset;
    size_t page_bytes;
    size_t count;
    const uint64_t *local_pages;
    const uint64_t *remote_pages;
} warpwire_pages_t;

// One sender's signal.
typedef struct warpwire_awaited_t {
    int peer;
    size_t signal;
} warpwire_awaited_t;

// The type of elements, like ncclDataType_t.
typedef uint32_t warpwire_dtype_t;

// The operands of a collective. They can be the same memory, or the shorter this rank's part of the longer.
typedef struct warpwire_operands_t {
    void *output;
    const void *input;
    // The elements in one rank's part.
    size_t count;
    warpwire_dtype_t dtype;
    // If not null, an element on the host by which a sum first multiplies this rank's input, like NCCL's PreMulSum.
    const void *factor;
} warpwire_operands_t;

// A reduction, like ncclRedOp_t.
typedef uint32_t warpwire_op_t;

// One send or receive.
typedef struct warpwire_transfer_t {
    // Not zero for a send.
    int sends;
    int peer;
    void *data;
    size_t count;
    warpwire_dtype_t dtype;
} warpwire_transfer_t;

#define WARPWIRE_F64 0

#define WARPWIRE_F32 1

#define WARPWIRE_F16 2

#define WARPWIRE_BF16 3

#define WARPWIRE_E4M3 4

#define WARPWIRE_E5M2 5

#define WARPWIRE_I64 6

#define WARPWIRE_I32 7

#define WARPWIRE_I16 8

#define WARPWIRE_I8 9

#define WARPWIRE_U64 10

#define WARPWIRE_U32 11

#define WARPWIRE_U16 12

#define WARPWIRE_U8 13

#define WARPWIRE_SUM 0

#define WARPWIRE_AVG 1

#define WARPWIRE_MIN 2

#define WARPWIRE_MAX 3

#define WARPWIRE_PRODUCT 4

#define WARPWIRE_BIT_AND 5

#define WARPWIRE_BIT_OR 6

#define WARPWIRE_BIT_XOR 7

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the cause of this thread's last error, like ncclGetLastError. It lasts until the thread's next error.
const char *warpwire_last_error(void);

// Returns the library's version, such as "0.1.0".
const char *warpwire_version(void);

// Makes an id, like ncclGetUniqueId. Pass its bytes to all ranks. This process must live
// until they have connected, and need not be one of them.
enum warpwire_status_t warpwire_id_create(struct warpwire_id_t *id, const struct warpwire_options_t *options);

// Collective: connects as rank `rank` of `size` that have `id`, like ncclCommInitRankConfig.
enum warpwire_status_t warpwire_comm_connect(struct warpwire_comm_t **comm,
                                             const struct warpwire_id_t *id,
                                             int rank,
                                             int size,
                                             const struct warpwire_options_t *options);

// Collective: joins the job that `warpwire run`, torchrun, mpirun or srun has started, like nvshmem_init. Without
// a launcher, the process is the only rank.
enum warpwire_status_t warpwire_comm_join(struct warpwire_comm_t **comm, const struct warpwire_options_t *options);

// Ends the handle, like ncclCommDestroy. The rank leaves once all that was made from it has been destroyed too.
enum warpwire_status_t warpwire_comm_destroy(struct warpwire_comm_t *comm);

// Gives this rank's number, like ncclCommUserRank.
enum warpwire_status_t warpwire_comm_rank(struct warpwire_comm_t *comm, int *rank);

// Gives the number of ranks, like ncclCommCount.
enum warpwire_status_t warpwire_comm_size(struct warpwire_comm_t *comm, int *size);

// Gives this rank's CUDA device, like ncclCommCuDevice, or -1 on the emulator.
enum warpwire_status_t warpwire_comm_gpu(struct warpwire_comm_t *comm, int *gpu);

// Gives the name of the route to `peer`, such as "direct" or "tcp". It lasts until this thread's next call that
// gives a text.
enum warpwire_status_t warpwire_comm_route(struct warpwire_comm_t *comm, int peer, const char **route);

// Collective: blocks the calling thread until every rank has called it, like MPI_Barrier. It waits for no stream.
enum warpwire_status_t warpwire_comm_barrier(struct warpwire_comm_t *comm);

// Returns the first failure that is known so far, without waiting, like ncclCommGetAsyncError.
enum warpwire_status_t warpwire_comm_check(struct warpwire_comm_t *comm);

// Ends all waits, here and on the peers, with an error that gives `reason`, like ncclCommRevoke. The communicator
// can then only be shrunk or destroyed.
enum warpwire_status_t warpwire_comm_abort(struct warpwire_comm_t *comm, const char *reason);

// Gives 1 if `rank` has died or aborted, as far as this rank has heard, and otherwise 0.
enum warpwire_status_t warpwire_comm_has_failed(struct warpwire_comm_t *comm, int rank, int *failed);

// Collective: makes a communicator for each `colour`, with its ranks in the order of `key`, like ncclCommSplit. A
// rank with a negative colour gets null.
enum warpwire_status_t warpwire_comm_split(struct warpwire_comm_t *comm,
                                           int colour,
                                           int key,
                                           struct warpwire_comm_t **child);

// Collective among the survivors: aborts `comm`, and makes a communicator of the ranks that call this, like
// ncclCommShrink with NCCL_SHRINK_ABORT. Silent ranks are awaited until the timeout, unless `without` lists them.
enum warpwire_status_t warpwire_comm_shrink(struct warpwire_comm_t *comm,
                                            const int *without,
                                            size_t count,
                                            struct warpwire_comm_t **child);

// Collective: makes a communicator of `size` ranks, in which those of `comm` keep their numbers, like ncclCommGrow.
// The new ranks call warpwire_comm_connect with the same `id`. `comm` goes on working.
enum warpwire_status_t warpwire_comm_grow(struct warpwire_comm_t *comm,
                                          const struct warpwire_id_t *id,
                                          int size,
                                          struct warpwire_comm_t **grown);

// Gives the name of the setting with this `index`, or null past the last, like ncclParamGetAllParameterKeys. It
// lasts until this thread's next call that gives a text.
enum warpwire_status_t warpwire_param_name(size_t index, const char **name);

// Gives the value that `comm` connected with, or if that is null the environment's, like ncclParamGetParameter.
// It is null if the setting has no value, and lasts until this thread's next call that gives a text.
enum warpwire_status_t warpwire_param_get(struct warpwire_comm_t *comm, const char *name, const char **value);

// Gives a line for each setting, with its value and where that came from, like ncclParamDumpAll. `comm` can be
// null. The text lasts until this thread's next call that gives one.
enum warpwire_status_t warpwire_param_dump(struct warpwire_comm_t *comm, const char **lines);

// Creates a stream on the rank's GPU, or on the emulator.
enum warpwire_status_t warpwire_stream_create(struct warpwire_comm_t *comm, struct warpwire_stream_t **stream);

// Wraps a cudaStream_t, which must outlive the result. Calls on it can be captured in your CUDA graphs. A kernel
// that fails blocks it, and ends the process unless warpwire_stream_synchronize collects the error within a second.
enum warpwire_status_t warpwire_stream_wrap(struct warpwire_comm_t *comm,
                                            void *cuda_stream,
                                            struct warpwire_stream_t **stream);

// Ends the handle. The calls in flight go on.
enum warpwire_status_t warpwire_stream_destroy(struct warpwire_stream_t *stream);

// Waits for the stream, like cudaStreamSynchronize, and returns the first fault among its calls.
enum warpwire_status_t warpwire_stream_synchronize(struct warpwire_stream_t *stream);

// Waits for the stream, and copies from the device to the host, like cudaMemcpy.
enum warpwire_status_t warpwire_stream_read(struct warpwire_stream_t *stream,
                                            void *host,
                                            const void *device,
                                            size_t bytes);

// Waits for the stream, and copies from the host to the device, like cudaMemcpy.
enum warpwire_status_t warpwire_stream_write(struct warpwire_stream_t *stream,
                                             void *device,
                                             const void *host,
                                             size_t bytes);

// Allocates zeroed memory on the rank's device, which can be registered as a window, like ncclMemAlloc. On a GPU it
// takes whole pages of 2 MiB; the calls take memory from cudaMalloc too.
enum warpwire_status_t warpwire_mem_alloc(struct warpwire_comm_t *comm, size_t bytes, void **memory);

// Frees memory from warpwire_mem_alloc, like ncclMemFree. No call in flight may use it.
enum warpwire_status_t warpwire_mem_free(void *memory);

// Collective: allocates a zeroed window, like nvshmem_calloc. The ranks compare `name`.
enum warpwire_status_t warpwire_window_create(struct warpwire_comm_t *comm,
                                              const char *name,
                                              size_t bytes,
                                              uint32_t flags,
                                              struct warpwire_window_t **window);

// Collective: makes a window of memory from cudaMalloc, warpwire_mem_alloc or cuMemMap, aligned to 256 bytes, like
// ncclCommWindowRegister. Peers can write it until warpwire_window_close has returned, or they are all gone, so do not
// free it sooner. Several communicators can register the same memory.
enum warpwire_status_t warpwire_window_register(struct warpwire_comm_t *comm,
                                                const char *name,
                                                void *memory,
                                                size_t bytes,
                                                uint32_t flags,
                                                struct warpwire_window_t **window);

// Gives the device address of this rank's part, like ncclWinGetUserPtr.
enum warpwire_status_t warpwire_window_pointer(struct warpwire_window_t *window, void **memory);

// Collective: gives the window a multicast address, for the multimem calls of kernels, and says whether that worked.
// If not, those calls reach each direct peer by itself.
enum warpwire_status_t warpwire_window_multimem(struct warpwire_window_t *window, int *has_it);

// Collective: ends the handle on all ranks together, like nvshmem_free. Registered memory is yours again after it.
enum warpwire_status_t warpwire_window_close(struct warpwire_window_t *window);

// Ends the handle on this rank alone, like ncclCommWindowDeregister. Peers' puts still land in its memory.
enum warpwire_status_t warpwire_window_destroy(struct warpwire_window_t *window);

// Collective: frees the device memory of all windows but the registered ones, and keeps their contents on the
// host, like ncclCommSuspend. Their addresses must not be used until warpwire_comm_resume.
enum warpwire_status_t warpwire_comm_suspend(struct warpwire_comm_t *comm);

// Collective: restores the windows at their old addresses, like ncclCommResume.
enum warpwire_status_t warpwire_comm_resume(struct warpwire_comm_t *comm);

// Collective: creates a devcomm, like ncclDevCommCreate.
enum warpwire_status_t warpwire_devcomm_create(struct warpwire_comm_t *comm,
                                               struct warpwire_requirements_t requirements,
                                               struct warpwire_devcomm_t **devcomm);

// Ends the handle, like ncclDevCommDestroy. The launches in flight go on.
enum warpwire_status_t warpwire_devcomm_destroy(struct warpwire_devcomm_t *devcomm);

// Returns the fault that has poisoned the devcomm, if any, without waiting.
enum warpwire_status_t warpwire_devcomm_check(struct warpwire_devcomm_t *devcomm);

// Ends the waits of this devcomm's kernels, here and on the peers, with an error that gives `reason`.
enum warpwire_status_t warpwire_devcomm_abort(struct warpwire_devcomm_t *devcomm, const char *reason);

// Loads the library at `path`, and gives its kernel called `name`, like cuModuleLoad and cuModuleGetFunction. The
// library and the handle last as long as the process.
enum warpwire_status_t warpwire_kernel_load(struct warpwire_comm_t *comm,
                                            const char *path,
                                            const char *name,
                                            struct warpwire_kernel_t **kernel);

// Enqueues a kernel, like nvshmemx_collective_launch. The arguments are those after its block and its devcomm. A
// grid that could not be resident at once is refused.
enum warpwire_status_t warpwire_devcomm_launch(struct warpwire_devcomm_t *devcomm,
                                               struct warpwire_stream_t *stream,
                                               struct warpwire_kernel_t *kernel,
                                               struct warpwire_grid_t grid,
                                               const struct warpwire_argument_t *arguments,
                                               size_t count);

// Fills in the warpwire_device_comm_t at `out`, for warpwire.cuh's `get`. `version` is WARPWIRE_DEVICE_VERSION. From
// now on, a kernel that fails on the devcomm blocks its stream, as with warpwire_stream_wrap.
enum warpwire_status_t warpwire_devcomm_export(struct warpwire_devcomm_t *devcomm, uint32_t version, void *out);

// Fills in the warpwire_device_view_t at `out`, likewise.
enum warpwire_status_t warpwire_window_export(struct warpwire_window_t *window, uint32_t version, void *out);

// Prepares the launch of a CUfunction that you make next on `stream`. It refuses a grid that could not be resident at
// once, a poisoned devcomm, and device functions of another version. It also wakes the proxy, and has
// warpwire_stream_synchronize return the kernel's fault.
enum warpwire_status_t warpwire_devcomm_admit(struct warpwire_devcomm_t *devcomm,
                                              struct warpwire_stream_t *stream,
                                              const char *name,
                                              void *function,
                                              struct warpwire_grid_t grid);

// Collective: creates it, with this many signals.
enum warpwire_status_t warpwire_rma_create(struct warpwire_comm_t *comm, size_t signals, struct warpwire_rma_t **rma);

// Ends the handle. The calls in flight go on.
enum warpwire_status_t warpwire_rma_destroy(struct warpwire_rma_t *rma);

// Enqueues a put, like nvshmemx_putmem_on_stream. The peer sees the data after a later signal or barrier.
enum warpwire_status_t warpwire_put(struct warpwire_rma_t *rma,
                                    struct warpwire_stream_t *stream,
                                    struct warpwire_remote_t to,
                                    const void *local,
                                    size_t bytes);

// Enqueues a put and then a signal, like ncclPutSignal.
enum warpwire_status_t warpwire_put_signal(struct warpwire_rma_t *rma,
                                           struct warpwire_stream_t *stream,
                                           struct warpwire_remote_t to,
                                           const void *local,
                                           size_t bytes,
                                           size_t signal);

// Enqueues a get, like nvshmemx_getmem_on_stream. Later work on the stream can read `local`.
enum warpwire_status_t warpwire_get(struct warpwire_rma_t *rma,
                                    struct warpwire_stream_t *stream,
                                    void *local,
                                    struct warpwire_remote_t from,
                                    size_t bytes);

// Enqueues a put of a list of pages, in one launch. The peer sees them after a later signal or barrier.
enum warpwire_status_t warpwire_put_pages(struct warpwire_rma_t *rma,
                                          struct warpwire_stream_t *stream,
                                          struct warpwire_remote_t to,
                                          struct warpwire_pages_t pages);

// Enqueues a get of a list of pages, in one launch. Later work on the stream can read them.
enum warpwire_status_t warpwire_get_pages(struct warpwire_rma_t *rma,
                                          struct warpwire_stream_t *stream,
                                          struct warpwire_pages_t pages,
                                          struct warpwire_remote_t from);

// Enqueues an increment of `signal` on `peer`, like ncclSignal. It arrives after the earlier puts to that peer.
enum warpwire_status_t warpwire_signal(struct warpwire_rma_t *rma,
                                       struct warpwire_stream_t *stream,
                                       int peer,
                                       size_t signal);

// Blocks the stream until `peer` has sent `signal` `count` more times than earlier waits have consumed, like
// ncclWaitSignal.
enum warpwire_status_t warpwire_wait_signal(struct warpwire_rma_t *rma,
                                            struct warpwire_stream_t *stream,
                                            int peer,
                                            size_t signal,
                                            uint64_t count);

// Gives how many times `peer` has sent `signal`, less what waits have consumed. It consumes nothing, and waits for no
// peer and none of your streams.
enum warpwire_status_t warpwire_poll_signal(struct warpwire_rma_t *rma, int peer, size_t signal, uint64_t *count);

// Blocks this thread until one of the `len` `signals` has come `count` times, consumes those, and gives its position.
// After `timeout_ms`, which can be zero, it gives -1. If nothing has come and a sender is gone, it gives that one's
// position, and returns WARPWIRE_PEER_FAILED. Neither poisons the rma.
enum warpwire_status_t warpwire_wait_any(struct warpwire_rma_t *rma,
                                         const struct warpwire_awaited_t *signals,
                                         size_t len,
                                         uint64_t count,
                                         uint64_t timeout_ms,
                                         int *index);

// Collective: blocks the stream until all ranks have come this far and their puts to this one have landed, like
// nvshmemx_barrier_all_on_stream.
enum warpwire_status_t warpwire_rma_barrier(struct warpwire_rma_t *rma, struct warpwire_stream_t *stream);

// Collective: creates it. `sms` is the most SMs that a call uses. For that and `staging_bytes`, 0 is the default.
enum warpwire_status_t warpwire_collectives_create(struct warpwire_comm_t *comm,
                                                   size_t sms,
                                                   size_t staging_bytes,
                                                   struct warpwire_collectives_t **collectives);

// Ends the handle. The calls in flight go on.
enum warpwire_status_t warpwire_collectives_destroy(struct warpwire_collectives_t *collectives);

// Reduces every rank's input into every rank's output, like ncclAllReduce. All get the same bits.
enum warpwire_status_t warpwire_all_reduce(struct warpwire_collectives_t *collectives,
                                           struct warpwire_stream_t *stream,
                                           struct warpwire_operands_t operands,
                                           warpwire_op_t op);

// Reduces every rank's input into the output of `root`, like ncclReduce.
enum warpwire_status_t warpwire_reduce(struct warpwire_collectives_t *collectives,
                                       struct warpwire_stream_t *stream,
                                       struct warpwire_operands_t operands,
                                       warpwire_op_t op,
                                       int root);

// Reduces part r of every rank's input into the output of rank r, like ncclReduceScatter.
enum warpwire_status_t warpwire_reduce_scatter(struct warpwire_collectives_t *collectives,
                                               struct warpwire_stream_t *stream,
                                               struct warpwire_operands_t operands,
                                               warpwire_op_t op);

// Copies the input of rank r into part r of every rank's output, like ncclAllGather.
enum warpwire_status_t warpwire_all_gather(struct warpwire_collectives_t *collectives,
                                           struct warpwire_stream_t *stream,
                                           struct warpwire_operands_t operands);

// Copies the input of rank r into part r of the output of `root`, like ncclGather.
enum warpwire_status_t warpwire_gather(struct warpwire_collectives_t *collectives,
                                       struct warpwire_stream_t *stream,
                                       struct warpwire_operands_t operands,
                                       int root);

// Copies part r of the input of `root` into the output of rank r, like ncclScatter.
enum warpwire_status_t warpwire_scatter(struct warpwire_collectives_t *collectives,
                                        struct warpwire_stream_t *stream,
                                        struct warpwire_operands_t operands,
                                        int root);

// Copies the input of `root` into every rank's output, like ncclBroadcast.
enum warpwire_status_t warpwire_broadcast(struct warpwire_collectives_t *collectives,
                                          struct warpwire_stream_t *stream,
                                          struct warpwire_operands_t operands,
                                          int root);

// Sends part r of the input to rank r, and receives part r of the output from it, like ncclAlltoAll.
enum warpwire_status_t warpwire_all_to_all(struct warpwire_collectives_t *collectives,
                                           struct warpwire_stream_t *stream,
                                           struct warpwire_operands_t operands);

// Sends `input_counts[r]` elements to each rank r, and receives `output_counts[r]` from it, like MPI_Alltoallv. The
// parts lie one after another.
enum warpwire_status_t warpwire_all_to_all_uneven(struct warpwire_collectives_t *collectives,
                                                  struct warpwire_stream_t *stream,
                                                  void *output,
                                                  const size_t *output_counts,
                                                  const void *input,
                                                  const size_t *input_counts,
                                                  warpwire_dtype_t dtype);

// Blocks the stream until every rank's has come this far, like nvshmemx_sync_all_on_stream.
enum warpwire_status_t warpwire_barrier(struct warpwire_collectives_t *collectives, struct warpwire_stream_t *stream);

// Runs sends and receives together, like ncclSend and ncclRecv in a group. Only the ranks that they name take part.
enum warpwire_status_t warpwire_transfer(struct warpwire_collectives_t *collectives,
                                         struct warpwire_stream_t *stream,
                                         const struct warpwire_transfer_t *transfers,
                                         size_t count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
