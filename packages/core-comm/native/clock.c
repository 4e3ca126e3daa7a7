/* A monotonic clock that stands still while this process is suspended.
 *
 * Linux has no such clock. So a thread reads the time ten times a second, and a longer gap between
 * two readings shows that the whole process stood still. The thread is not Python's, since one that
 * waited for the GIL would see such gaps too. */
#include "module.h"

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

enum { TICK_NANOSECONDS = 100 * 1000 * 1000, LONGEST_GAP_NANOSECONDS = 2 * TICK_NANOSECONDS };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t last_reading, suspended;
static bool is_ticking;

static int64_t read_clock(void) {
    struct timespec time;
    pthread_mutex_lock(&lock);
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t reading = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    int64_t excess = reading - last_reading - LONGEST_GAP_NANOSECONDS;
    if (is_ticking && excess > 0) suspended += excess;
    last_reading = reading;
    reading -= suspended;
    pthread_mutex_unlock(&lock);
    return reading;
}

static void *tick(void *unused) {
    for (;;) {
        nanosleep(&(struct timespec){0, TICK_NANOSECONDS}, NULL);
        read_clock();
    }
    return unused;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }
static void in_child(void) {
    is_ticking = false;
    pthread_mutex_unlock(&lock);
}
static void follow_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

/* If the thread can't be started, suspensions count too, and the next reading tries again. */
static void start_ticking(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, follow_forks);

    /* The thread inherits this mask, so that it takes no signal meant to wake another thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_mutex_lock(&lock);
    is_ticking = pthread_create(&thread, NULL, tick, NULL) == 0;
    pthread_mutex_unlock(&lock);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (is_ticking) {
        pthread_setname_np(thread, "rankwise-clock");
        pthread_detach(thread);
    }
}

FASTCALL(py_now) {
    (void)args;
    if (!has_arity(nargs, 0)) return NULL;
    int64_t reading = read_clock();
    if (!is_ticking) start_ticking(); /* the GIL lets only one thread get here */
    return PyFloat_FromDouble((double)reading * 1e-9);
}
