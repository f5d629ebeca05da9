/* Callers that are no part of the job. Each rank plays the stranger at its own sockets. */
#include "trial.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { CROWD = 200, MAX_DOORS = 16 };

struct door {
    struct sockaddr_storage address;
    socklen_t length;
    int type;
};

/* The sockets of this process that others can call. */
static int find_doors(struct door doors[MAX_DOORS]) {
    int count = 0;
    for (int fd = 3; fd < 64 && count < MAX_DOORS; fd++) {
        struct door *door = &doors[count];
        int listens;
        door->length = sizeof door->address;
        if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &door->type, &(socklen_t){sizeof(int)}) ||
            getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof(int)}) ||
            getsockname(fd, (struct sockaddr *)&door->address, &door->length))
            continue;
        count += listens || (door->type == SOCK_DGRAM && door->address.ss_family == AF_UNIX);
    }
    return count;
}

static int knock(const struct door *door) {
    int fd = socket(door->address.ss_family, door->type | SOCK_NONBLOCK, 0);
    CHECK(fd >= 0);
    connect(fd, (const struct sockaddr *)&door->address, door->length);
    return fd;
}

/* The bytes that came before the other side hung up, or -1 if it has not within the time. */
static int bytes_until_dropped(int fd, int milliseconds) {
    char bytes[256];
    for (int total = 0, length; poll(&(struct pollfd){fd, POLLIN}, 1, milliseconds) == 1; total += length)
        if ((length = read(fd, bytes, sizeof bytes)) <= 0) return total;
    return -1;
}

static _Atomic bool is_over;
static _Atomic int volleys;

/* Seeded junk, half of it behind a plausible length and kind. */
static void *pelt(void *unused) {
    uint64_t seed = rank;
    for (struct door doors[MAX_DOORS]; !is_over; usleep(500), volleys++)
        for (int i = find_doors(doors); i-- > 0;) {
            unsigned char junk[128];
            int fd = knock(&doors[i]), length = 5 + draw(&seed, 100);
            for (int at = 0; at < length; at++) junk[at] = draw(&seed, 256);
            if (draw(&seed, 2)) memcpy(junk, &(uint32_t){length - 4}, 4), junk[4] %= 12;
            send(fd, junk, length, MSG_NOSIGNAL);
            close(fd);
        }
    return unused;
}

/* A silent crowd holds few descriptors. */
static void besiege(const struct door *door) {
    int before = count_descriptors(), crowd[CROWD];
    for (int i = 0; i < CROWD; i++) crowd[i] = knock(door), usleep(200);
    check_world();
    CHECK(count_descriptors() - before - CROWD <= CROWD / 2);
    for (int i = 0; i < CROWD; i++) close(crowd[i]);
}

SCENARIO(strangers_disturb_nothing) {
    pthread_t stranger;
    struct door doors[MAX_DOORS];
    int drippers[MAX_DOORS];
    CHECK(!pthread_create(&stranger, NULL, pelt, NULL));
    start(UCC_THREAD_SINGLE);
    check_every_size(world);
    while (volleys < 300) usleep(1000);
    is_over = true;
    CHECK(!pthread_join(stranger, NULL));
    int count = find_doors(doors);
    CHECK(count > 0);
    for (int i = 0; i < count; i++) besiege(&doors[i]);

    /* Dripping bytes buys no time at the watch, which is the one door that greets a caller. */
    struct pollfd calls[MAX_DOORS];
    int called = 0, greeted = 0;
    for (int i = 0; i < count; i++)
        if (doors[i].type == SOCK_STREAM) calls[called++] = (struct pollfd){knock(&doors[i]), POLLIN};
    CHECK(poll(calls, called, 60000) > 0);
    for (int i = 0; i < called; i++)
        if (poll(&calls[i], 1, 1000) == 1) drippers[greeted++] = calls[i].fd;
    for (int i = 0; i < greeted; i++) send(drippers[i], &(uint32_t){60}, 4, MSG_NOSIGNAL);
    for (int i = 0, drops = 0; i < greeted; i++)
        while (bytes_until_dropped(drippers[i], 500) < 0) {
            send(drippers[i], "", 1, MSG_NOSIGNAL);
            CHECK(++drops < 40);
        }
    check_world();
    stop();
}

SCENARIO(another_user_is_turned_away) {
    struct door doors[MAX_DOORS];
    int status, checked = 0;
    start(UCC_THREAD_SINGLE);
    for (int i = find_doors(doors); i-- > 0;) {
        if (doors[i].type != SOCK_STREAM) continue;
        CHECK(poll(&(struct pollfd){knock(&doors[i]), POLLIN}, 1, 60000) == 1);
        if (fork() == 0) {
            CHECK(setuid(65534) == 0);
            CHECK_EQ(bytes_until_dropped(knock(&doors[i]), 60000), 0);
            _exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0);
        checked++;
    }
    CHECK_EQ(checked, 1);
    check_world();
    stop();
}
