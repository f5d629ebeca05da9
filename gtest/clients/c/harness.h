/* Runs a scenario on forked ranks that use the C interface with no MPI: PROGRAM SCENARIO RANKS.
 * Under tools/netns/hosts it is one rank, and a third argument names an empty file that all share. */
#ifndef HARNESS_H
#define HARNESS_H

#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#include "check.h"
#include "model.h"

#define OK(call) CHECK_EQ(call, UCC_OK)

/* Checks that the call returns the status and logs exactly one line, which holds the text.
 * With NULL for the text, it must log nothing. */
#define REFUSED(call, status, text)             \
    do {                                        \
        capture_log();                          \
        ucc_status_t outcome = (call);          \
        check_log(text, __FILE__, __LINE__);    \
        CHECK_EQ(outcome, status);              \
    } while (0)

#define SCENARIO(name)                                                                     \
    static void name(void);                                                                \
    __attribute__((constructor)) static void enlist_##name(void) { enlist(#name, name); } \
    static void name(void)

void enlist(const char *name, void (*scenario)(void));
void capture_log(void);
/* Ends the capture, and gives what was logged. */
const char *captured_log(void);
void check_log(const char *text, const char *file, int line);

extern int rank, ranks;
/* Set by start(): a library, a context over all ranks, and the team of all ranks. */
extern ucc_lib_h lib;
extern ucc_context_h context;
extern ucc_team_h world;

void start(ucc_thread_mode_t mode);
void stop(void);
/* What the ranks share outside the library. */
struct seat {
    _Atomic int pid, meetings;
    /* It is meant to be killed, and no meeting waits for it. It stays a zombie until all have ended. */
    _Atomic bool is_condemned;
    /* For the scenario's own use. */
    _Atomic double notes[8];
};
extern struct seat *seats;

/* A barrier that does not use the library. */
void meet(void);
double now(void);

/* An out-of-band channel that fails the test if it is used against the rules of any known client.
 * Members pass the same number, and no two groups share one. Channel 0 is that of start(). */
ucc_oob_coll_t channel(int number, int member, int members);

ucc_lib_h make_lib(const char *prefix, ucc_thread_mode_t mode);
ucc_context_h make_context(ucc_lib_h lib, const ucc_oob_coll_t *oob);
ucc_team_params_t mapped(ucc_ep_map_t map, int member);
ucc_team_h make_team(ucc_team_params_t params);
ucc_status_t await_team(ucc_team_h team);
ucc_status_t await(ucc_coll_req_h request);
/* Init, post, wait and finalize, all of which must succeed. */
void run(ucc_coll_args_t args, ucc_team_h team);

/* Arguments in which every field holds garbage but those that the call needs. */
ucc_coll_args_t arguments(enum kind kind);
ucc_coll_args_t allreduce_of(int *src, int *dst, size_t count);
ucc_coll_args_t bcast_of(int *buffer, size_t count, int root);
ucc_coll_buffer_info_t ints(void *buffer, size_t count);

/* Checks a team's attributes, and that an allgather on it finds these ranks of the job. */
void check_members(ucc_team_h team, const int *members, int size);
void check_world(void);

#endif
