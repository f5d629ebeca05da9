/* Turns a model into UCC's arguments. */
#ifndef DESCRIBE_H
#define DESCRIBE_H

#include "harness.h"

enum {
    WIDE_COUNTS = UCC_COLL_ARGS_FLAG_COUNT_64BIT,
    WIDE_DISPLACEMENTS = UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT,
    OLD_ARGS_BYTES = 184 /* The size of the struct before UCC 1.5. */
};

struct form {
    uint64_t flags;
    ucc_datatype_t datatype;
    enum { OWN_BASE, NULL_BASE, BASE_AT_END } base;
    ucc_memory_type_t memory;
};

/* Room for one side's arrays, placed so that 32-bit ones are only 4-aligned. */
struct arrays {
    uint64_t counts[MAX_RANKS + 1], displacements[MAX_RANKS + 1];
};

/* Fills in only what this rank's part of the call makes valid. */
ucc_coll_args_t describe(const struct model *m, struct form form, struct arrays room[2]);

#endif
