/* Sandboxes, limits, forks and signals. */
#include "trial.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

SCENARIO(every_size) {
    start(UCC_THREAD_SINGLE);
    check_every_size(world);
    stop();
}

static void forbid_reading_others(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(rules), rules}) == 0);
    CHECK(syscall(SYS_process_vm_readv, getpid(), NULL, 0, NULL, 0, 0) < 0 && errno == EPERM);
}

SCENARIO(one_rank_may_not_read_the_others) {
    if (rank == 1) forbid_reading_others();
    every_size();
}

SCENARIO(no_rank_may_read_the_others) {
    forbid_reading_others();
    every_size();
}

static volatile sig_atomic_t signals;

static void count_signal(int number) { signals += number == SIGUSR1 && gettid() == getpid() ? 1 : -1000000; }

static int count_network_sockets(void) {
    int count = 0;
    for (int descriptor = 3; descriptor < 1024; descriptor++) {
        struct sockaddr_storage address;
        if (getsockname(descriptor, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0)
            count += address.ss_family == AF_INET || address.ss_family == AF_INET6;
    }
    return count;
}

static int sockets_before;

/* A child tries the parent's team, tears everything down and exits, while the parent has a call running. */
static void fork_a_meddler(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        CHECK_EQ(count_network_sockets(), sockets_before);
        CHECK_EQ(attempt(world, BARRIER, 0, 0), UCC_ERR_INVALID_PARAM);
        stop();
        exit(0);
    }
    while (waitpid(child, &status, 0) < 0) CHECK_EQ(errno, EINTR);
    CHECK_EQ(status, 0);
}

SCENARIO(forks_and_signals_disturb_nothing) {
    timer_t timer;
    struct timespec period = {0, 500000};
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal}, NULL) == 0);
    CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL));
    sockets_before = count_network_sockets();
    start(UCC_THREAD_SINGLE);
    CHECK(count_network_sockets() > sockets_before || !strstr(getenv("UCC_TLS"), "tcp"));
    for (int turn = 0; turn < 4; turn++) {
        struct trial trial = {.round = turn};
        prepare(&trial, world, ALLREDUCE, turn & 1 ? LARGE : 3, 0);
        post(&trial, world);
        fork_a_meddler();
        OK(conclude(&trial));
    }
    check_every_size(world);
    stop();
    CHECK(signals > 0);
}

static _Atomic bool has_forked_enough;

static void *keep_polling(void *unused) {
    while (!has_forked_enough) OK(ucc_context_progress(context));
    return unused;
}

/* Another thread polls meanwhile, so some children find the context's lock taken for good. */
SCENARIO(a_child_cleans_up_whatever_its_parent_was_doing) {
    struct trial trial = {0};
    pthread_t poller;
    start(UCC_THREAD_MULTIPLE);
    prepare(&trial, world, ALLREDUCE, LARGE, 0);
    if (rank == 0) {
        post(&trial, world);
        CHECK(pthread_create(&poller, NULL, keep_polling, NULL) == 0);
        for (int turn = 0, status; turn < 20; turn++) {
            pid_t child = fork();
            if (child == 0) {
                alarm(60);
                if (turn & 1) CHECK_EQ(await(trial.request), UCC_ERR_INVALID_PARAM);
                OK(ucc_collective_finalize(trial.request));
                stop();
                _exit(0);
            }
            CHECK(waitpid(child, &status, 0) == child);
            CHECK_EQ(status, 0);
        }
        has_forked_enough = true;
        CHECK(pthread_join(poller, NULL) == 0);
    }
    meet();
    if (rank != 0) post(&trial, world);
    OK(conclude(&trial));
    stop();
}

/* Tries set-up with a limit on rank 1, and says whether it worked. */
static bool sets_up_within(int resource, rlim_t most, const char *remedy) {
    struct rlimit usual;
    ucc_context_config_h config;
    ucc_context_params_t params = {UCC_CONTEXT_PARAM_FIELD_OOB, .oob = channel(0, rank, ranks)};
    ucc_context_h made;
    OK(ucc_context_config_read(lib, NULL, &config));
    capture_log();
    CHECK(getrlimit(resource, &usual) == 0);
    if (rank == 1) CHECK(setrlimit(resource, &(struct rlimit){most, usual.rlim_max}) == 0);
    ucc_status_t status = ucc_context_create(lib, &params, config, &made);
    seats[rank].notes[0] = status;
    meet();
    CHECK(setrlimit(resource, &usual) == 0);
    const char *log = captured_log();
    CHECK_EQ(status, seats[0].notes[0]);
    meet();
    ucc_context_config_release(config);
    if (status != UCC_OK) return check_holds(log, remedy), check_holds(log, "rank 1"), false;
    if (*log) FAIL("set-up worked, but logged: %s", log);
    context = made;
    world = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank));
    check_world();
    stop();
    return true;
}

SCENARIO(too_few_descriptors_fail_all_ranks_alike) {
    lib = make_lib(NULL, UCC_THREAD_SINGLE);
    int before = count_descriptors(), spare = 0;
    /* Capturing the log takes two. */
    while (!sets_up_within(RLIMIT_NOFILE, before + 2 + spare, "ulimit -n")) CHECK(++spare < 100);
    CHECK(spare > 0);
    CHECK_EQ(count_descriptors(), before);
}

SCENARIO(too_little_memory_fails_all_ranks_alike) {
    lib = make_lib(NULL, UCC_THREAD_SINGLE);
    long spare = 400 << 10;
    while (!sets_up_within(RLIMIT_AS, memory("VmSize:") + spare, "ulimit -v")) CHECK((spare *= 3) < 1L << 33);
    CHECK(spare > 400 << 10);
}
