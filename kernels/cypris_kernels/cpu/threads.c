// A pool of threads that help whoever calls a kernel.
//
// The caller waits only for helpers that hold some of its work. OpenMP waits for all its threads at every kernel,
// which makes a step ten times slower when another program wants one of the cores.

#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "threads.h"

static const double AWAKE_SECONDS = 0.002;  // Longer than the pause between two steps.

typedef struct { Task *task; const void *job; int64_t count, least; _Atomic int64_t next; } Queue;

static Queue *_Atomic open_queue;  // It lies on the caller's stack, and stays valid while `working` counts a helper.
static atomic_uint posted, working, sleeping, helpers;

// Claims shrink towards the end: long ones stream well, and short ones let the threads finish together.
static void drain(Queue *queue) {
    for (int64_t left; (left = queue->count - queue->next) > 0;) {
        int64_t share = left / (2 * (helpers + 1)), claim = share > queue->least ? share : queue->least;
        int64_t first = atomic_fetch_add(&queue->next, claim), end = first + claim;
        if (first < queue->count) queue->task(queue->job, first, end < queue->count ? end : queue->count);
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void await_post(unsigned seen) {
    for (double deadline = seconds() + AWAKE_SECONDS; seconds() < deadline; sched_yield())
        if (posted != seen) return;
    sleeping++;
    syscall(SYS_futex, &posted, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    sleeping--;
}

static void *help(void *unused) {
    for (;;) {
        unsigned seen = posted;
        working++;
        Queue *queue = open_queue;
        if (queue) drain(queue);
        working--;
        while (posted == seen) await_post(seen);
    }
    return unused;
}

void in_parallel(Task *task, const void *job, int64_t count, int64_t least) {
    Queue queue = {task, job, count, least > 1 ? least : 1, 0}, *none = NULL;
    if (count <= queue.least || !helpers || !atomic_compare_exchange_strong(&open_queue, &none, &queue))
        return task(job, 0, count);
    posted++;
    if (sleeping) syscall(SYS_futex, &posted, FUTEX_WAKE_PRIVATE, helpers, NULL, NULL, 0);
    drain(&queue);
    open_queue = NULL;
    for (double patience = seconds() + 5e-5; working;)
        if (seconds() > patience) sched_yield();  // The helper may be waiting for this very core.
}

// The caller is one of the threads. Kernels keep their scratch on the stack, hence its size.
void start_threads(int threads) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    while ((int)helpers + 1 < threads && pthread_create(&thread, &attributes, help, NULL) == 0) helpers++;
    pthread_attr_destroy(&attributes);
}
