/* What the fault scenarios share. */
#ifndef TRIAL_H
#define TRIAL_H

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>

#include "../describe.h"

/* The promise is 2 s. Tests print what they measure, and leave room for a loaded machine. */
enum { PROMPT_SECONDS = 8, LARGE = 300000 };

/* One collective on ints, with its expected result. */
struct trial {
    struct model model;
    struct arrays room[2];
    ucc_coll_args_t args;
    ucc_coll_req_h request;
    int round;
};

int size_of(ucc_team_h team);
/* The arguments may be changed between these two. */
void prepare(struct trial *trial, ucc_team_h team, enum kind kind, int count, int root);
void post(struct trial *trial, ucc_team_h team);
/* Gives a prepared trial a timeout. */
void limit(struct trial *trial, double seconds);
/* Waits, checks the data if the call claims success, and frees everything. */
ucc_status_t conclude(struct trial *trial);
ucc_status_t attempt(ucc_team_h team, enum kind kind, int count, int root);
/* Every collective, small and large. */
void check_every_size(ucc_team_h team);
/* Waits as await() does, but leaves the core to others. */
ucc_status_t doze(ucc_coll_req_h request);

void check_holds(const char *log, const char *text);
/* Whether the log that is being captured holds the text yet. */
bool has_logged(const char *text);
/* Before start(): ranks with different numbers count as being on different nodes. */
void live_on_node(int number);
/* Is killed, and notes the time first. */
void die(void);
/* A seeded number below the bound. */
int draw(uint64_t *state, int bound);
int count_descriptors(void);
/* A field of /proc/self/status, in bytes. */
long memory(const char *field);

#endif
