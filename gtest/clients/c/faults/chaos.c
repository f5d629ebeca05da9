/* Kills or misleads a rank, or troubles a healthy job, as $SEED decides, amid random collectives whose data is
 * checked. It runs in a network namespace of its own. */
#include "trial.h"

#include <time.h>

enum { CALLS = 40, WINDOW_MICROSECONDS = 40000 };
/* The note of when a rank is killed. */
enum { HOUR = 7 };

/* All ranks draw the same numbers. */
static uint64_t fate;
static int victim;

static bool runs_on(const char *transport) { return strstr(getenv("UCC_TLS"), transport); }

static ucc_status_t random_call(ucc_team_h team, uint64_t *script, bool is_mistaken) {
    struct trial trial = {.round = draw(script, 1000)};
    enum kind kind = draw(script, KINDS);
    int count = 1 + draw(script, (int[]){4, 100, 5000, 100000}[draw(script, 4)]), root = draw(script, size_of(team));
    if (is_mistaken) {
        bool has_size = !is_ragged(kind) && kind != BARRIER && kind != FANIN && kind != FANOUT;
        int mistake = draw(&fate, 3);
        if (mistake == 0 && has_size) count = draw(&fate, 2) ? count + 1 : count < 1000 ? 100000 : 1;
        else if (mistake == 1 && is_rooted(kind)) root = (root + 1) % ranks;
        else kind = (kind + 1 + draw(&fate, KINDS - 1)) % KINDS;
    }
    prepare(&trial, team, kind, count, root);
    post(&trial, team);
    return conclude(&trial);
}

static void be_killed_in(long microseconds) {
    timer_t timer;
    CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer));
    seats[rank].notes[HOUR] = now() + microseconds / 1e6;
    seats[rank].is_condemned = true;
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1 + 1000 * microseconds}}, NULL));
}

/* The time since the last death that has happened. */
static double since_death(void) {
    double present = now(), latest = 0;
    for (int other = 0; other < ranks; other++) {
        double hour = seats[other].notes[HOUR];
        if (hour <= present && hour > latest) latest = hour;
    }
    return present - latest;
}

/* A second death often falls within the shrink that follows the first. */
static void kill_ranks(void) {
    int victims = 1 + draw(&fate, 2), moment = draw(&fate, WINDOW_MICROSECONDS), gap = draw(&fate, 5000), shrinks = 0;
    if (rank == victim) be_killed_in(moment);
    if (victims == 2 && rank == (victim + 1) % ranks) be_killed_in(moment + gap);
    ucc_team_h team = world;
    while (size_of(team) > ranks - victims) {
        uint64_t script = fate + shrinks;
        while (random_call(team, &script, false) == UCC_OK) {}
        dprintf(1, "detected after %.3f\n", since_death());
        CHECK(since_death() < PROMPT_SECONDS);
        OK(tutti_team_shrink(team, &team));
        CHECK(shrinks < victims);
        seats[rank].notes[shrinks++] = size_of(team);
    }
    CHECK(!seats[rank].is_condemned);
    for (int call = 0; call < CALLS / 4; call++) OK(random_call(team, &fate, false));
    meet();
    for (int other = 0; other < ranks; other++)
        for (int i = 0; i < victims && !seats[other].is_condemned; i++) CHECK_EQ(seats[other].notes[i], seats[rank].notes[i]);
}

static _Atomic bool is_calm;

static void stop_the_victim(uint64_t *dice) {
    CHECK(kill(seats[victim].pid, SIGSTOP) == 0);
    usleep(draw(dice, draw(dice, 8) ? 50000 : 900000));
    CHECK(kill(seats[victim].pid, SIGCONT) == 0);
}

/* Those from some ports or from all, whether they carry data, the watch or a handshake. */
static void reset_connections(uint64_t *dice) {
    char command[96];
    int first = draw(dice, 3) ? 32768 + draw(dice, 28000) : 0;
    snprintf(command, sizeof command, "ss -HKt state established sport ge :%d >/dev/null", first);
    CHECK_EQ(system(command), 0);
}

static void flap_the_link(uint64_t *dice) {
    CHECK_EQ(system("ip link set lo down"), 0);
    usleep(draw(dice, draw(dice, 8) ? 100000 : 1500000));
    CHECK_EQ(system("ip link set lo up"), 0);
}

static void *make_trouble(void *dice) {
    /* The connections of UCX are its own affair. */
    void (*troubles[])(uint64_t *) = {stop_the_victim, reset_connections, reset_connections, reset_connections, flap_the_link};
    for (int turns = 2 + draw(dice, 5); turns > 0; turns--) {
        usleep(draw(dice, WINDOW_MICROSECONDS));
        troubles[draw(dice, runs_on("tcp") ? LENGTH(troubles) : 1)](dice);
    }
    is_calm = true;
    return NULL;
}

/* Nothing here may fail a call. At the end one rank is late, and each leaves in its own way as soon as it is done. */
static void trouble_a_healthy_job(void) {
    pthread_t thread;
    uint64_t dice = ~fate;
    int culprit = (victim + 1) % ranks;
    if (rank == culprit) CHECK(!pthread_create(&thread, NULL, make_trouble, &dice));
    for (int is_over = 0; !is_over;) {
        for (int call = 0; call < CALLS / 8; call++) OK(random_call(world, &fate, false));
        is_over = is_calm;
        run(bcast_of(&is_over, 1, culprit), world);
    }
    if (rank == culprit) CHECK(!pthread_join(thread, NULL));
    meet();
    int delay = draw(&fate, 3) ? draw(&fate, 50000) : 1200000, ways = draw(&fate, 1 << 16), is_alike = draw(&fate, 2);
    if (rank == victim) usleep(delay);
    OK(random_call(world, &fate, false));
    if (runs_on("ucp")) return meet();
    int way = ways >> 2 * rank * !is_alike & 3;
    if (way == 1) exit(0);
    if (way == 2) _exit(0);
    if (way == 3) die();
}

/* Some rank must notice, and the team must work again soon after. */
static void mislead_a_rank(void) {
    int moment = draw(&fate, CALLS / 2), failures = 0;
    uint64_t script = ~fate;
    for (int call = 0; call < CALLS; call++) {
        ucc_status_t status = random_call(world, &script, call == moment && rank == victim);
        if (status != UCC_OK && (status != UCC_ERR_INVALID_PARAM || call < moment || call >= CALLS - 5))
            FAIL("call %d gave %d on rank %d; the mistake was in call %d", call, status, rank, moment);
        failures += status != UCC_OK;
        /* A mismatch that no message shows comes out in the next call in which all ranks talk. */
        if (call == moment) failures += attempt(world, ALLREDUCE, 1, 0) != UCC_OK;
    }
    seats[rank].notes[0] = failures;
    meet();
    for (int other = 0; other < ranks; other++) failures += seats[other].notes[0];
    CHECK(failures > 0);
}

SCENARIO(chaos) {
    int seed = atoi(getenv("SEED"));
    fate = seed * 1000003ull;
    victim = draw(&fate, ranks);
    alarm(120);
    /* With tl/tcp, a node has all ranks, one or two. */
    int per_node = draw(&fate, 3);
    if (runs_on("tcp") && per_node > 0) live_on_node(rank / per_node), setenv("UCC_TLS", "self,shm,tcp", 1);
    start(UCC_THREAD_SINGLE);
    meet();
    (void (*[])(void)){kill_ranks, trouble_a_healthy_job, mislead_a_rank, trouble_a_healthy_job}[seed / 3 % 4]();
    stop();
}
