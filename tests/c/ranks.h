/* Runs the scenario that the command line names, with its ranks as forked processes. */
#pragma once
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static int rank, ranks;

#define CHECK(condition)                                                                     \
    do {                                                                                     \
        if (!(condition)) {                                                                  \
            fprintf(stderr, "rank %d, %s:%d: %s\n", rank, __FILE__, __LINE__, #condition);   \
            _exit(1);                                                                        \
        }                                                                                    \
    } while (0)

#define LEN(array) ((int)(sizeof(array) / sizeof(*(array))))
#define EACH(index, count) for (int index = 0; index < (int)(count); index++)

struct scenario {
    const char *name;
    int ranks;
    void (*run)(void);
};

static struct board {
    int arrived[64];
    char mail[64][128];
} *shared;

static inline void nap(void) { usleep(1000); }

/* A barrier of all processes, which does not use the library. */
static inline int meet(void) {
    static int meetings;
    int number = meetings++;
    __atomic_add_fetch(&shared->arrived[number], 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&shared->arrived[number], __ATOMIC_SEQ_CST) < ranks) nap();
    return number;
}

/* Copies the 128 bytes of `id` from the process `from` to all others. */
static inline void share(void *id, int from) {
    int slot = meet();
    if (rank == from) memcpy(shared->mail[slot], id, 128);
    meet();
    memcpy(id, shared->mail[slot], 128);
}

/* Ends this process as a crash would, but with the status 0. */
static inline void vanish(void) { _exit(0); }

static inline int run(const struct scenario *scenarios, int count, int argc, char **argv) {
    EACH(index, count) {
        if (argc < 2) puts(scenarios[index].name);
        if (argc < 2 || strcmp(argv[1], scenarios[index].name)) continue;
        ranks = scenarios[index].ranks;
        shared = (struct board *)mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        for (rank = 0; rank < ranks; rank++) {
            if (fork()) continue;
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            scenarios[index].run();
            exit(0);
        }
        for (int status; wait(&status) > 0;) {
            if (WIFSIGNALED(status)) psignal(WTERMSIG(status), "a rank was killed");
            if (status) return 1;
        }
        return 0;
    }
    return argc >= 2;
}
