/* Mixed collectives, threads and team churn for $SECONDS_TO_SOAK, with memory and descriptors flat. */
#include "trial.h"

#include <malloc.h>

enum { THREADS = 2, WARM_UP_CYCLES = 6, HEAP_SLACK = 2 << 20, RESIDENT_SLACK = 32 << 20 };

struct worker {
    pthread_t thread;
    ucc_team_h team;
    uint64_t script;
};

static void *work(void *argument) {
    struct worker *worker = argument;
    for (int kind = 0; kind < KINDS; kind++) {
        int count = 1 + draw(&worker->script, kind % 2 == draw(&worker->script, 4) ? 40000 : 200);
        OK(attempt(worker->team, kind, count, draw(&worker->script, ranks)));
    }
    return NULL;
}

static ucc_team_h rotated_team(int shift) {
    uint64_t map[MAX_RANKS];
    for (int i = 0; i < ranks; i++) map[(i + shift) % ranks] = i;
    ucc_ep_map_t array = {UCC_EP_MAP_ARRAY, .ep_num = ranks, .array = {map, sizeof *map}};
    return make_team(mapped(array, (rank + shift) % ranks));
}

static void cycle(int number) {
    struct worker workers[THREADS];
    for (int i = 0; i < 20; i++) {
        ucc_team_h brief = rotated_team(i);
        OK(attempt(brief, ALLREDUCE, 1 + i, 0));
        OK(ucc_team_destroy(brief));
    }
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.team = rotated_team(number + i), .script = number * 7919ull + i};
        CHECK(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    }
    for (int i = 0; i < THREADS; i++) {
        CHECK(!pthread_join(workers[i].thread, NULL));
        OK(ucc_team_destroy(workers[i].team));
    }
}

struct usage {
    long heap, resident, descriptors;
};

static struct usage measure(void) {
    struct mallinfo2 heap = mallinfo2();
    return (struct usage){heap.uordblks + heap.hblkhd, memory("VmRSS:"), count_descriptors()};
}

SCENARIO(soak) {
    int seconds = atoi(getenv("SECONDS_TO_SOAK")), cycles = 0;
    struct usage early = {0};
    alarm(2 * seconds + 150);
    start(UCC_THREAD_MULTIPLE);
    check_every_size(world);
    double began = now();
    /* Rank 0 keeps the time. The first fifth fills the caches. */
    for (int fifths = 0; fifths < 5 || cycles < 2 * WARM_UP_CYCLES; cycles++) {
        cycle(cycles);
        fifths = 5 * (now() - began) / seconds;
        run(bcast_of(&fifths, 1, 0), world);
        if (fifths == 0 || cycles < WARM_UP_CYCLES) early = measure();
        usleep(100000);
    }
    struct usage late = measure();
    printf("rank %d, %d cycles: heap %ld to %ld, resident %ld to %ld, descriptors %ld to %ld\n", rank, cycles,
           early.heap, late.heap, early.resident, late.resident, early.descriptors, late.descriptors);
    CHECK(late.heap < early.heap + HEAP_SLACK && late.resident < early.resident + RESIDENT_SLACK);
    /* When two ranks dial each other at once, the spare connection may be closed much later. */
    CHECK(late.descriptors <= early.descriptors);
    meet();
    stop();
}
