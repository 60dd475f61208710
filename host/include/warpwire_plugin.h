/* A transport plugin for warpwire: a shared library, named in WARPWIRE_PLUGIN, that exports
 * warpwire_plugin().
 *
 * A plugin carries reliable, ordered, two-way streams of bytes between ranks. warpwire does the rest:
 * it authenticates each channel, frames and orders puts, gets and signals, checks them against the
 * windows, and stages GPU memory. A plugin sees only host memory, and must not call CUDA.
 *
 * Failures are negative errno values. Only open, listen and dial may block. Calls on a transport can
 * come from several threads at once. Those on one listener or channel come one at a time, though not
 * always from the same thread. The library is never unloaded.
 */
#ifndef WARPWIRE_PLUGIN_H
#define WARPWIRE_PLUGIN_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WARPWIRE_PLUGIN_VERSION 1
#define WARPWIRE_PLUGIN_ADDRESS_BYTES 256

struct warpwire_plugin_v1 {
    /* WARPWIRE_PLUGIN_VERSION. Every version starts with this field. */
    uint32_t version;
    /* sizeof this struct. */
    uint32_t size;
    /* All ranks must have the same. */
    const char *name;

    /* Once for each rank of each communicator. options is WARPWIRE_PLUGIN_OPTIONS, or empty, and
     * lasts for the call. Returns 0. */
    int (*open)(const char *options, void **transport);
    /* After its listeners and channels have been closed. */
    void (*close)(void *transport);

    /* Writes what the peers need in order to dial this rank, and its length. Returns 0. */
    int (*listen)(void *transport, void **listener, uint8_t address[WARPWIRE_PLUGIN_ADDRESS_BYTES],
                  size_t *address_bytes);
    /* Returns 0, or -EAGAIN if nobody is calling. */
    int (*accept)(void *listener, void **channel);
    /* The channels that it accepted live on. */
    void (*close_listener)(void *listener);
    /* Connects to a listener, on which another thread is calling accept. It can be this rank's own.
     * Returns 0, or fails within timeout_ms. */
    int (*dial)(void *transport, const uint8_t *address, size_t address_bytes, uint64_t timeout_ms,
                void **channel);

    /* Takes some of the bytes of up to 128 parts, none of them empty, and returns how many: at least
     * one, or else -EAGAIN. Their memory is reused at once. They must arrive without a further call,
     * also if the channel is closed next. */
    ssize_t (*send)(void *channel, const struct iovec *parts, size_t count);
    /* Returns how many bytes it wrote, -EAGAIN if none have come, or 0 once the peer has closed its
     * end or died and all that it sent has been read. */
    ssize_t (*receive)(void *channel, void *to, size_t bytes);
    /* A descriptor that raises an edge-triggered epoll event whenever send or receive may get further
     * than -EAGAIN, as a socket does. If this is NULL or returns -1, the channel is polled. */
    int (*descriptor)(void *channel);
    void (*close_channel)(void *channel);
};

/* newest is the newest version that the caller knows. Returns the table of the plugin's newest version
 * up to that, or else its oldest, so that the caller can say which it found. The table lasts for ever. */
__attribute__((visibility("default"))) const void *warpwire_plugin(uint32_t newest);

#ifdef __cplusplus
}
#endif

#endif
