/* warpwire's own C API. It is the same program on a GPU and on the emulator. */
#include <warpwire.h>

#include "ranks.h"

#define REFUSED(status, words, call)                                                  \
    do {                                                                              \
        warpwire_status_t given = (call);                                             \
        int right = given == (status) && strstr(warpwire_last_error(), words);        \
        if (!right) fprintf(stderr, "status %d: %s\n", given, warpwire_last_error()); \
        CHECK(right);                                                                 \
    } while (0)
#define OK(call) REFUSED(WARPWIRE_OK, "", call)

enum { N = 64 };

static warpwire_comm_t *comm;
static warpwire_stream_t *stream;

static warpwire_id_t id_from(int maker) {
    warpwire_id_t id;
    if (rank == maker) OK(warpwire_id_create(&id, NULL));
    share(&id, maker);
    return id;
}

static void connect_all(void) {
    warpwire_setting_t setting = {"WARPWIRE_TIMEOUT_MS", "20000"};
    warpwire_id_t id = id_from(0);
    OK(warpwire_comm_connect(&comm, &id, rank, ranks, &(warpwire_options_t){&setting, 1, NULL}));
    OK(warpwire_stream_create(comm, &stream));
}

/* A process that exits with its handles open has died, which may fail a call that a peer is still in. */
static void leave(void) { meet(); }

/* Device memory whose element i is first + i. */
static float *numbers(float first) {
    float values[4 * N], *memory;
    EACH(i, 4 * N) values[i] = first + i;
    OK(warpwire_mem_alloc(comm, sizeof(values), (void **)&memory));
    OK(warpwire_stream_write(stream, memory, values, sizeof(values)));
    return memory;
}

/* Whether element i is first + step * i. */
static int holds(const float *memory, int count, float first, float step) {
    float values[4 * N];
    int right = 1;
    OK(warpwire_stream_read(stream, values, memory, 4 * count));
    EACH(i, count) right &= values[i] == first + step * i;
    return right;
}

static void collectives(void) {
    connect_all();
    warpwire_collectives_t *all;
    warpwire_window_t *window;
    float *in = numbers(1000 * rank), *out, factor = 2 + rank;
    OK(warpwire_collectives_create(comm, 2, 1 << 20, &all));
    OK(warpwire_window_create(comm, "out", 16 * N, WARPWIRE_WINDOW_SYMMETRIC, &window));
    OK(warpwire_window_pointer(window, (void **)&out));
    warpwire_operands_t data = {out, in, N, WARPWIRE_F32, NULL}, scaled = data;
    scaled.factor = &factor;

    OK(warpwire_all_reduce(all, stream, data, WARPWIRE_AVG));
    CHECK(holds(out, N, 500, 1));
    OK(warpwire_reduce(all, stream, scaled, WARPWIRE_SUM, 1));
    CHECK(rank != 1 || holds(out, N, 3000, 5));
    OK(warpwire_reduce_scatter(all, stream, data, WARPWIRE_MIN));
    CHECK(holds(out, N, rank * N, 1));
    OK(warpwire_all_gather(all, stream, data));
    EACH(peer, 2) CHECK(holds(out + peer * N, N, 1000 * peer, 1));
    OK(warpwire_all_to_all(all, stream, data));
    EACH(peer, 2) CHECK(holds(out + peer * N, N, 1000 * peer + rank * N, 1));
    OK(warpwire_gather(all, stream, data, 1));
    EACH(peer, 2) CHECK(rank != 1 || holds(out + peer * N, N, 1000 * peer, 1));
    OK(warpwire_scatter(all, stream, data, 1));
    CHECK(holds(out, N, 1000 + rank * N, 1));
    OK(warpwire_broadcast(all, stream, data, 0));
    CHECK(holds(out, N, 0, 1));
    size_t received[2] = {1 + rank, 1 + rank}, sent[2] = {1, 2};
    OK(warpwire_all_to_all_uneven(all, stream, out, received, in, sent, WARPWIRE_F32));
    EACH(peer, 2) CHECK(holds(out + peer * (1 + rank), 1 + rank, 1000 * peer + rank, 1));
    warpwire_transfer_t swap[] = {{0, 1 - rank, out, N, WARPWIRE_F32}, {1, 1 - rank, in, N, WARPWIRE_F32}};
    OK(warpwire_transfer(all, stream, swap, 2));
    OK(warpwire_barrier(all, stream));
    CHECK(holds(out, N, 1000 * (1 - rank), 1));

    OK(warpwire_comm_suspend(comm));
    OK(warpwire_comm_resume(comm));
    CHECK(holds(out, N, 1000 * (1 - rank), 1));

    /* A refusal on one rank ends the other's wait. */
    if (rank == 1) OK(warpwire_all_reduce(all, stream, data, WARPWIRE_SUM));
    meet();
    if (rank == 0) REFUSED(WARPWIRE_INVALID, "`op` is 8", warpwire_all_reduce(all, stream, data, 8));
    if (rank == 1) REFUSED(WARPWIRE_PEER_FAILED, "`op` is 8", warpwire_stream_synchronize(stream));
    OK(warpwire_collectives_destroy(all));
    OK(warpwire_window_close(window));
    leave();
}

static void puts_and_kernels(void) {
    connect_all();
    warpwire_rma_t *rma;
    warpwire_window_t *window;
    warpwire_devcomm_t *devcomm;
    warpwire_kernel_t *kernel;
    float *inbox = numbers(0), *message = numbers(1000 * (1 + rank)), *got = numbers(0);
    int other = 1 - rank;
    OK(warpwire_rma_create(comm, 2, &rma));
    OK(warpwire_window_register(comm, "inbox", inbox, 16 * N, 0, &window));
    OK(warpwire_put(rma, stream, (warpwire_remote_t){other, window, 0}, message, 4 * N));
    OK(warpwire_put_signal(rma, stream, (warpwire_remote_t){other, window, 4 * N}, message + N, 4 * N, 1));
    OK(warpwire_signal(rma, stream, other, 1));
    OK(warpwire_wait_signal(rma, stream, other, 1, 2));
    CHECK(holds(inbox, 2 * N, 1000 * (1 + other), 1));
    OK(warpwire_rma_barrier(rma, stream));
    OK(warpwire_get(rma, stream, got, (warpwire_remote_t){other, window, 4}, 4 * N));
    CHECK(holds(got, N, 1000 * (1 + rank) + 1, 1));
    REFUSED(WARPWIRE_INVALID, "bounds", warpwire_put(rma, stream, (warpwire_remote_t){other, window, 16 * N}, message, 4));

    uint8_t round = 1;
    warpwire_argument_t arguments[] = {
        {.bytes = 1, .value = &round}, {.bytes = 4 * N, .memory = message}, {.bytes = 4 * N, .window = window, .offset = 8 * N}};
    OK(warpwire_devcomm_create(comm, (warpwire_requirements_t){.signals = 2}, &devcomm));
    REFUSED(WARPWIRE_INVALID, "pass_on", warpwire_kernel_load(comm, getenv("WARPWIRE_TEST_KERNELS"), "pass", &kernel));
    OK(warpwire_kernel_load(comm, getenv("WARPWIRE_TEST_KERNELS"), "pass_on", &kernel));
    OK(warpwire_devcomm_launch(devcomm, stream, kernel, (warpwire_grid_t){2, 32, 0}, arguments, 3));
    CHECK(holds(inbox + 2 * N, N, 1000 * (1 + other), 1));
    OK(warpwire_devcomm_check(devcomm));
    OK(warpwire_comm_barrier(comm));
    OK(warpwire_devcomm_abort(devcomm, "it is done"));
    REFUSED(WARPWIRE_ABORTED, "it is done", warpwire_devcomm_check(devcomm));
    OK(warpwire_devcomm_destroy(devcomm));
    OK(warpwire_rma_destroy(rma));
    OK(warpwire_window_close(window));
    OK(warpwire_mem_free(inbox));
    leave();
}

static void pages_and_polls(void) {
    connect_all();
    warpwire_comm_t *twin;
    warpwire_rma_t *rma, *twins_rma;
    warpwire_window_t *window, *twins_window;
    float *pool = numbers(1000 * rank);
    int other = 1 - rank, index;
    uint64_t count, low[] = {1, 0}, high[] = {2, 3};
    warpwire_awaited_t awaited[] = {{other, 0}, {other, 1}};
    OK(warpwire_comm_split(comm, 0, 0, &twin));
    OK(warpwire_rma_create(comm, 2, &rma));
    OK(warpwire_rma_create(twin, 0, &twins_rma));
    OK(warpwire_window_register(comm, "pool", pool, 16 * N, 0, &window));
    OK(warpwire_window_register(twin, "pool", pool, 16 * N, 0, &twins_window));
    OK(warpwire_wait_any(rma, awaited, 2, 1, 5, &index));
    CHECK(index == -1);
    meet();

    warpwire_remote_t remote = {other, window, 0};
    OK(warpwire_put_pages(rma, stream, remote, (warpwire_pages_t){window, 0, 4 * N, 2, low, high}));
    OK(warpwire_signal(rma, stream, other, 1));
    do OK(warpwire_poll_signal(rma, other, 1, &count));
    while (!count);
    OK(warpwire_wait_any(rma, awaited, 2, 1, 0, &index));
    CHECK(index == 1 && holds(pool + 2 * N, N, 1000 * other + N, 1) && holds(pool + 3 * N, N, 1000 * other, 1));
    meet();
    /* Each side's pages count from its offset. */
    warpwire_pages_t pages = {twins_window, 4 * N, 4 * N, 1, low + 1, low};
    OK(warpwire_get_pages(twins_rma, stream, pages, (warpwire_remote_t){other, twins_window, 8 * N}));
    CHECK(holds(pool + N, N, 1000 * rank, 1));
    pages.remote_pages = high;
    REFUSED(WARPWIRE_INVALID, "page 2 is out of range",
            warpwire_get_pages(twins_rma, stream, pages, (warpwire_remote_t){other, twins_window, 8 * N}));
    meet();
    if (rank == 1) vanish();
    REFUSED(WARPWIRE_PEER_FAILED, "rank 1", warpwire_wait_any(rma, awaited, 2, 1, 20000, &index));
    OK(warpwire_poll_signal(rma, other, 1, &count));
    CHECK(index == 0 && count == 0);
}

static void check_place(warpwire_comm_t *of, int me, int size) {
    int found[2];
    OK(warpwire_comm_rank(of, &found[0]));
    OK(warpwire_comm_size(of, &found[1]));
    CHECK(found[0] == me && found[1] == size);
    OK(warpwire_comm_barrier(of));
}

static void lifecycle(void) {
    connect_all();
    warpwire_comm_t *pair, *grown, *survivors;
    warpwire_id_t id = id_from(1);
    OK(warpwire_comm_split(comm, rank ? 0 : -1, -rank, &pair));
    if (rank) check_place(pair, 2 - rank, 2);
    OK(rank ? warpwire_comm_grow(pair, &id, 3, &grown) : warpwire_comm_connect(&grown, &id, 2, 3, NULL));
    check_place(grown, 2 - rank, 3);
    meet();
    if (rank == 1) vanish();
    for (int failed = 0; !failed; nap()) OK(warpwire_comm_has_failed(comm, 1, &failed));
    REFUSED(WARPWIRE_PEER_FAILED, "rank 1", warpwire_comm_check(comm));
    OK(warpwire_comm_shrink(comm, NULL, 0, &survivors));
    check_place(survivors, rank / 2, 2);
    ranks--;
    leave();
}

static void handles_and_parameters(void) {
    const char *text;
    int number;
    size_t count = 0;
    warpwire_setting_t good = {"WARPWIRE_SEED", "7"}, bad = {"WARPWIRE_SEAD", "7"};
    REFUSED(WARPWIRE_INVALID, "the nearest is WARPWIRE_SEED", warpwire_comm_join(&comm, &(warpwire_options_t){&bad, 1, NULL}));
    OK(warpwire_comm_join(&comm, &(warpwire_options_t){&good, 1, NULL}));
    OK(warpwire_stream_create(comm, &stream));
    OK(warpwire_comm_gpu(comm, &number));
    CHECK((number < 0) == !strcmp(getenv("WARPWIRE_DEVICE"), "cpu"));
    OK(warpwire_comm_route(comm, 0, &text));
    CHECK(!strcmp(text, "direct"));
    OK(warpwire_param_get(comm, "WARPWIRE_SEED", &text));
    CHECK(!strcmp(text, "7"));
    OK(warpwire_param_get(NULL, "WARPWIRE_SEED", &text));
    CHECK(!text);
    do OK(warpwire_param_name(count++, &text));
    while (text);
    OK(warpwire_param_dump(comm, &text));
    CHECK(strstr(text, "WARPWIRE_SEED=7 (builder)\n"));
    for (; *text; text++) count -= *text == '\n';
    CHECK(count == 1);

    REFUSED(WARPWIRE_INVALID, "the communicator is null", warpwire_comm_rank(NULL, &number));
    REFUSED(WARPWIRE_INVALID, "`rank` is null", warpwire_comm_rank(comm, NULL));
    REFUSED(WARPWIRE_INVALID, "is no communicator", warpwire_comm_barrier((warpwire_comm_t *)stream));
    OK(warpwire_comm_abort(comm, "it is done"));
    REFUSED(WARPWIRE_ABORTED, "it is done", warpwire_comm_check(comm));
    OK(warpwire_comm_destroy(comm));
    OK(warpwire_stream_destroy(stream));
    REFUSED(WARPWIRE_INVALID, "has been destroyed", warpwire_comm_destroy(comm));
    REFUSED(WARPWIRE_INVALID, "has been destroyed", warpwire_stream_synchronize(stream));
}

int main(int argc, char **argv) {
    static const struct scenario ALL[] = {
        {"collectives", 2, collectives},
        {"puts_and_kernels", 2, puts_and_kernels},
        {"pages_and_polls", 2, pages_and_polls},
        {"lifecycle", 3, lifecycle},
        {"handles_and_parameters", 1, handles_and_parameters},
    };
    return run(ALL, LEN(ALL), argc, argv);
}
