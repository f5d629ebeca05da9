#include "model.h"

#include <stdlib.h>

#include "check.h"

enum { UNTOUCHED = -7, GAP = 2 };

struct allocator model_memory = {malloc, free};

#define IS(kind, set) ((1 << (kind) & (set)) != 0)
#define OF(name) (1 << name)
#define BOTH(name) (OF(name) | OF(name##V))

bool is_rooted(enum kind kind) {
    return IS(kind, OF(BCAST) | OF(FANIN) | OF(FANOUT) | BOTH(GATHER) | OF(REDUCE) | BOTH(SCATTER));
}

bool is_reduction(enum kind kind) { return IS(kind, OF(ALLREDUCE) | OF(REDUCE) | BOTH(REDUCE_SCATTER)); }

bool is_ragged(enum kind kind) {
    return IS(kind, OF(ALLGATHERV) | OF(ALLTOALLV) | OF(GATHERV) | OF(REDUCE_SCATTERV) | OF(SCATTERV));
}

static bool scatters(enum kind kind) { return IS(kind, BOTH(ALLTOALL) | BOTH(REDUCE_SCATTER) | BOTH(SCATTER)); }
static bool gathers(enum kind kind) { return IS(kind, BOTH(ALLTOALL) | BOTH(ALLGATHER) | BOTH(GATHER)); }

static bool sends(const struct model *m, int rank) {
    if (IS(m->kind, OF(BARRIER) | OF(FANIN) | OF(FANOUT))) return false;
    return rank == m->root || !IS(m->kind, OF(BCAST) | BOTH(SCATTER));
}

static bool receives(const struct model *m) {
    return m->rank == m->root || !IS(m->kind, OF(REDUCE) | BOTH(GATHER));
}

/* Symmetric in an alltoallv, so that it can run in place. */
static int block_length(const struct model *m, int from, int to) {
    int key = (gathers(m->kind) ? from : 0) + (scatters(m->kind) ? to : 0);
    return !is_ragged(m->kind) ? m->count : key % 3 == 1 || m->count == 0 ? 0 : m->count + key;
}

static int value(const struct model *m, int from, int to, int index, int round) {
    return from * 1000003 + (scatters(m->kind) ? to * 1009 : 0) + index * 7 + round;
}

/* Where a collective takes displacements, its blocks lie backwards with gaps between them. */
static void lay_out(struct model *m, struct side *side, bool has_many) {
    bool is_displaced = has_many && is_ragged(m->kind) && m->kind != REDUCE_SCATTERV;
    side->blocks = has_many ? m->size : 1;
    side->total = 0;
    for (int step = 0; step < side->blocks; step++) {
        int peer = is_displaced ? m->size - 1 - step : step;
        side->counts[peer] = side == &m->src ? block_length(m, m->rank, peer) : block_length(m, peer, m->rank);
        side->displacements[peer] = side->total;
        side->total += side->counts[peer] + (is_displaced ? GAP : 0);
    }
    CHECK(side->data = model_memory.allocate((side->total + GAP) * m->width * sizeof(int)));
}

void model_allocate(struct model *m) {
    CHECK(m->size <= MAX_RANKS);
    if (m->width == 0) m->width = 1;
    if (is_rooted(m->kind) && m->rank != m->root) m->in_place = false;
    lay_out(m, &m->src, scatters(m->kind));
    lay_out(m, &m->dst, gathers(m->kind));
}

static int *block(const struct model *m, const struct side *side, int peer) {
    return side->data + (side->blocks > 1 ? side->displacements[peer] : 0) * m->width;
}

/* In place, only the side with more blocks is used. */
static bool keeps_src(const struct model *m) { return m->kind == BCAST || (scatters(m->kind) && !gathers(m->kind)); }

static int *input(const struct model *m, int to) {
    if (!m->in_place || keeps_src(m)) return block(m, &m->src, to);
    return block(m, &m->dst, scatters(m->kind) ? to : m->rank);
}

static int *output(const struct model *m, int from) {
    bool is_in_src = keeps_src(m) && (m->in_place || m->kind == BCAST);
    return is_in_src ? block(m, &m->src, m->rank) : block(m, &m->dst, from);
}

void model_fill(struct model *m, int round) {
    for (int i = 0; i < (m->src.total + GAP) * m->width; i++) m->src.data[i] = UNTOUCHED;
    for (int i = 0; i < (m->dst.total + GAP) * m->width; i++) m->dst.data[i] = UNTOUCHED;
    for (int to = 0; to < m->src.blocks && sends(m, m->rank); to++) {
        int *block = input(m, to);
        for (int i = 0; i < m->src.counts[to] * m->width; i++) block[i] = value(m, m->rank, to, i, round);
    }
}

void model_check(struct model *m, int round) {
    for (int slot = 0; slot < m->dst.blocks && receives(m) && sends(m, m->root); slot++) {
        int *block = output(m, slot);
        for (int i = 0; i < m->dst.counts[slot] * m->width; i++) {
            int expected = 0;
            for (int from = 0; from < m->size; from++)
                if (gathers(m->kind) ? from == slot : sends(m, from)) expected += value(m, from, m->rank, i, round);
            if (block[i] != expected)
                FAIL("collective %d of count %d, in place %d, root %d: rank %d of %d has %d at %d of block %d, not %d",
                     m->kind, m->count, m->in_place, m->root, m->rank, m->size, block[i], i, slot, expected);
            block[i] = UNTOUCHED;
        }
    }
    /* With the output erased, nothing else may have changed. */
    for (int i = 0; i < (m->dst.total + GAP) * m->width; i++) CHECK_EQ(m->dst.data[i], UNTOUCHED);
}

void model_check_ends(const struct model *m) {
    for (int i = 0; i < GAP * m->width; i++) {
        CHECK_EQ(m->src.data[m->src.total * m->width + i], UNTOUCHED);
        CHECK_EQ(m->dst.data[m->dst.total * m->width + i], UNTOUCHED);
    }
}

void model_free(struct model *m) {
    model_memory.release(m->src.data);
    model_memory.release(m->dst.data);
}
