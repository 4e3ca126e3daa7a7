/* Delays and loses the frames that reach a TAP device, for kernels that have no netem.
 *
 * Usage: relay DEVICE. Each line "DELAY_NS LOSS SEED" on standard input changes the settings, and
 * is answered by an empty line. The relay ends with its input.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* With segmentation offload a frame is a whole burst of up to 64 KiB, with its headers. */
enum { LARGEST_FRAME = 65536 + 256 };
static const int64_t SECOND = 1000000000;
/* About what the relay's two wake-ups add to a frame's way, and so is taken off its delay. */
static const int64_t OWN_DELAY = 30000;

typedef struct Frame {
    struct Frame *next;
    int64_t due;
    size_t size;
    char bytes[];
} Frame;

static Frame *first, *last;
static int64_t delay;
static double loss;

static void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(1);
    }
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static int open_tap(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    require(tap >= 0, "/dev/net/tun");
    require(ioctl(tap, TUNSETIFF, &request) == 0, name);
    require(ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) == 0, "offload");
    return tap;
}

/* A frame must leave on time even while the hosts keep every core busy. */
static void be_punctual(void) {
    prctl(PR_SET_TIMERSLACK, 1);
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        setpriority(PRIO_PROCESS, 0, -20);
    mallopt(M_TRIM_THRESHOLD, 1 << 30); /* or each burst would fault its pages in again */
}

/* Takes one frame, if there is one. */
static int receive(int tap) {
    static Frame *frame;
    int64_t due = now() + delay - OWN_DELAY;
    require(frame || (frame = malloc(sizeof(Frame) + LARGEST_FRAME)), "malloc");
    ssize_t size = read(tap, frame->bytes, LARGEST_FRAME);
    if (size <= 0 || drand48() < loss)
        return size > 0;
    require((frame = realloc(frame, sizeof(Frame) + size)) != NULL, "realloc");
    *frame = (Frame){.due = due, .size = size};
    last = *(first ? &last->next : &first) = frame;
    frame = NULL;
    return 1;
}

/* Sends the oldest frame, if it is due. */
static int release(int tap) {
    Frame *frame = first;
    if (!frame || frame->due > now())
        return 0;
    first = frame->next;
    require(write(tap, frame->bytes, frame->size) >= 0, "write");
    free(frame);
    return 1;
}

static void answer(void) {
    require(write(STDOUT_FILENO, "\n", 1) == 1, "answer");
}

static int reconfigure(void) {
    char line[128];
    long long nanoseconds;
    long seed;
    if (!fgets(line, sizeof line, stdin))
        return 0;
    require(sscanf(line, "%lld %lf %ld", &nanoseconds, &loss, &seed) == 3, line);
    delay = nanoseconds;
    srand48(seed);
    answer();
    return 1;
}

int main(int count, char **arguments) {
    require(count == 2, "usage: relay DEVICE");
    int tap = open_tap(arguments[1]);
    be_punctual();
    answer();
    for (;;) {
        while (release(tap) | receive(tap))
            ;
        struct pollfd watched[] = {{.fd = tap, .events = POLLIN}, {.events = POLLIN}};
        int64_t left = first ? first->due - now() : 0;
        if (left < 0)
            continue;
        ppoll(watched, 2, first ? &(struct timespec){left / SECOND, left % SECOND} : NULL, NULL);
        if (watched[1].revents && !reconfigure())
            return 0;
    }
}
