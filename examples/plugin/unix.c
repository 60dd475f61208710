/* A transport plugin over Unix sockets, for ranks on one machine. Its option, if any, is the size of
 * each socket's send buffer in bytes.
 *
 *   cc -shared -fPIC -O2 -I host/include examples/plugin/unix.c -o unix.so
 *   WARPWIRE_PLUGIN=./unix.so scripts/run bench --hosts 2
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "warpwire_plugin.h"

/* The transport, each listener and each channel. */
struct handle {
    int fd;
    int buffer_bytes;
};

/* Closes fd and keeps the cause. */
static int give_up(int fd) {
    int cause = errno;
    close(fd);
    return -cause;
}

static int wrap(int fd, int buffer_bytes, void **out) {
    if (fd >= 0 && buffer_bytes > 0 &&
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes) < 0)
        return give_up(fd);
    struct handle *handle = malloc(sizeof *handle);
    if (!handle) return give_up(fd);
    *handle = (struct handle){fd, buffer_bytes};
    *out = handle;
    return 0;
}

static int descriptor(void *handle) { return ((struct handle *)handle)->fd; }

static int buffer_bytes(void *handle) { return ((struct handle *)handle)->buffer_bytes; }

static void release(void *handle) {
    if (descriptor(handle) >= 0) close(descriptor(handle));
    free(handle);
}

static int open_transport(const char *options, void **transport) {
    char *end;
    long bytes = strtol(options, &end, 10);
    return *end || bytes < 0 || bytes > INT_MAX ? -EINVAL : wrap(-1, (int)bytes, transport);
}

static int listen_anywhere(void *transport, void **listener, uint8_t *address, size_t *address_bytes) {
    /* Binding without a name makes Linux choose an abstract one. */
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = sizeof name;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) return -errno;
    if (bind(fd, (struct sockaddr *)&name, sizeof name.sun_family) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, (struct sockaddr *)&name, &length) < 0)
        return give_up(fd);
    memcpy(address, &name, *address_bytes = length);
    return wrap(fd, buffer_bytes(transport), listener);
}

static int accept_caller(void *listener, void **channel) {
    int fd = accept4(descriptor(listener), NULL, NULL, SOCK_CLOEXEC);
    return fd < 0 ? -errno : wrap(fd, buffer_bytes(listener), channel);
}

static int dial(void *transport, const uint8_t *address, size_t address_bytes, uint64_t timeout_ms,
                void **channel) {
    struct sockaddr_un name;
    struct timeval limit = {(time_t)(timeout_ms / 1000), (suseconds_t)(timeout_ms % 1000 * 1000)};
    if (address_bytes > sizeof name) return -EINVAL;
    memcpy(&name, address, address_bytes);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return -errno;
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) < 0 ||
        connect(fd, (struct sockaddr *)&name, (socklen_t)address_bytes) < 0)
        return give_up(fd);
    return wrap(fd, buffer_bytes(transport), channel);
}

static ssize_t send_parts(void *channel, const struct iovec *parts, size_t count) {
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t sent = sendmsg(descriptor(channel), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    return sent < 0 ? -errno : sent;
}

static ssize_t receive(void *channel, void *to, size_t bytes) {
    ssize_t received = recv(descriptor(channel), to, bytes, MSG_DONTWAIT);
    return received < 0 ? -errno : received;
}

const void *warpwire_plugin(uint32_t newest) {
    static const struct warpwire_plugin_v1 plugin = {
        .version = WARPWIRE_PLUGIN_VERSION,
        .size = sizeof plugin,
        .name = "unix",
        .open = open_transport,
        .close = release,
        .listen = listen_anywhere,
        .accept = accept_caller,
        .close_listener = release,
        .dial = dial,
        .send = send_parts,
        .receive = receive,
        .descriptor = descriptor,
        .close_channel = release,
    };
    (void)newest;
    return &plugin;
}
