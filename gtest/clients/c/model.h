/* The buffers of one collective on ints, with what they must hold before and after. It knows
 * neither UCC nor MPI, so that the tests of both share it. */
#ifndef MODEL_H
#define MODEL_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_RANKS = 8 };

/* In the order of UCC's bits. */
enum kind {
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, BARRIER, BCAST, FANIN, FANOUT,
    GATHER, GATHERV, REDUCE, REDUCE_SCATTER, REDUCE_SCATTERV, SCATTER, SCATTERV, KINDS
};

/* One block, or one for each rank. Everything is counted in elements. */
struct side {
    int *data;
    int blocks, total;
    int counts[MAX_RANKS], displacements[MAX_RANKS];
};

struct model {
    /* Set by the caller. */
    enum kind kind;
    int rank, size, root;
    int count; /* Of a block. The blocks of a v-collective vary around it, and some are empty. */
    int width; /* The ints in an element; 0 means 1. */
    bool in_place;
    /* Set by model_allocate(). A broadcast's buffer is src. */
    struct side src, dst;
};

/* Where the buffers come from: malloc(), unless it is replaced. */
extern struct allocator {
    void *(*allocate)(size_t size);
    void (*release)(void *buffer);
} model_memory;

bool is_rooted(enum kind kind);
bool is_reduction(enum kind kind);
bool is_ragged(enum kind kind);

/* Also clears in_place on a rank that has only one side. */
void model_allocate(struct model *model);
/* Writes inputs that differ from one round to the next. */
void model_fill(struct model *model, int round);
/* Checks the output, and that the gaps around it are untouched. */
void model_check(struct model *model, int round);
/* Checks only what lies past the buffers, as after a failure. */
void model_check_ends(const struct model *model);
void model_free(struct model *model);

#endif
