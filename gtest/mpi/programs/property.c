/* property SEED CASES: runs random collectives through the front and on the MPI itself, and compares every
 * byte of the memory that either could have touched. All ranks draw the call from one generator, and each
 * draws its own datatypes, which agree only in their signatures.
 *
 * Every MPI has collectives that hang or fail when ranks differ in their datatypes. So for the reference, the
 * MPI packs each block, runs its collective on plain integers, and unpacks the result. */
#include "common.h"

enum { MAX_RANKS = 16, ARENA = 48 << 20, REPEATS = 3 };
enum { ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW, BCAST, GATHER, GATHERV, SCATTER, SCATTERV,
       ALLREDUCE, REDUCE, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, SCAN, EXSCAN, BARRIER, COLLECTIVES };

static uint64_t common_state, own_state, data_state;
/* The bytes after each buffer. Each call is repeated with others, which moves its buffers or makes them touch. */
static int guard;
static char *arena, *before, *expected;
static size_t used;
static MPI_Datatype made[4096];
static int made_count;

static int draw_from(uint64_t *state, int limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int)((*state >> 33) % (uint64_t)limit);
}
static int common(int limit) { return draw_from(&common_state, limit); }
static int own(int limit) { return draw_from(&own_state, limit); }

static int own_divisor(int n) {
    for (int tries = 0; tries < 8; tries++) {
        int candidate = 1 + own(n < 24 ? n : 24);
        if (n % candidate == 0) return own(4) ? candidate : n / candidate;
    }
    return 1;
}

static MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lb, extent;
    MPI_Type_get_extent(type, &lb, &extent);
    return extent;
}

static MPI_Datatype keep(MPI_Datatype type) {
    CHECK(made_count < LENGTH(made));
    MPI_Type_commit(&type);
    return made[made_count++] = type;
}

/* The same elements `offset` bytes further on, with the given extent. */
static MPI_Datatype moved(MPI_Datatype type, MPI_Aint offset, MPI_Aint extent) {
    MPI_Datatype shifted, resized;
    MPI_Type_create_hindexed_block(1, 1, &offset, type, &shifted);
    MPI_Type_create_resized(keep(shifted), 0, extent, &resized);
    return keep(resized);
}

/* A type of `ints` integers that do not overlap and lie from 0 to its extent. */
static MPI_Datatype random_type(int ints, int depth) {
    MPI_Datatype type = MPI_INT;
    if (depth == 0) {
        if (ints == 2 && own(2)) return MPI_2INT;
        if (ints > 1) MPI_Type_contiguous(ints, MPI_INT, &type);
        return ints > 1 ? keep(type) : type;
    }
    int count = own_divisor(ints), length = own_divisor(ints / count), gap = own(2), order = own(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    MPI_Datatype old = random_type(ints / count / length, depth - 1);
    MPI_Aint extent = extent_of(old);
    int stride = length + gap, *lengths = malloc(2 * count * sizeof(int)), *places = lengths + count;
    MPI_Aint *offsets = malloc(count * sizeof *offsets);
    MPI_Datatype *olds = malloc(count * sizeof *olds);
    for (int i = 0, turn = own(count); i < count; i++) {
        lengths[i] = length;
        places[i] = (i + turn) % count * stride;
        offsets[i] = places[i] * extent;
        olds[i] = old;
    }
    switch (own(14)) {
    case 0: MPI_Type_contiguous(count * length, old, &type); break;
    case 1: MPI_Type_vector(count, length, stride, old, &type); break;
    case 2: MPI_Type_create_hvector(count, length, stride * extent + 4 * own(2), old, &type); break;
    case 3: MPI_Type_vector(count, length, -stride, old, &type); break;
    case 4: MPI_Type_indexed(count, lengths, places, old, &type); break;
    case 5: MPI_Type_create_hindexed(count, lengths, offsets, old, &type); break;
    case 6: MPI_Type_create_indexed_block(count, length, places, old, &type); break;
    case 7: MPI_Type_create_hindexed_block(count, length, offsets, old, &type); break;
    case 8:
        if (length * extent >= ints / count * 4 && own(2)) olds[0] = MPI_INT, lengths[0] = ints / count;
        MPI_Type_create_struct(count, lengths, offsets, olds, &type);
        break;
    case 9: {
        int sizes[] = {count + 1, stride}, subsizes[] = {count, length}, starts[] = {own(2), own(gap + 1)};
        MPI_Type_create_subarray(2, sizes, subsizes, starts, order, old, &type);
        break;
    }
    case 10: {
        /* The second process gets `count` rows, in blocks of 2 of which the last may be short. */
        int rows = count / 2 * 4 + (count % 2 ? 3 : own(3));
        int sizes[] = {rows, length}, grid[] = {2, 1}, arguments[] = {2, MPI_DISTRIBUTE_DFLT_DARG};
        int kinds[] = {MPI_DISTRIBUTE_CYCLIC, own(2) ? MPI_DISTRIBUTE_BLOCK : MPI_DISTRIBUTE_NONE};
        if (own(2)) sizes[0] = 2 * count + own(2), kinds[0] = MPI_DISTRIBUTE_CYCLIC, arguments[0] = MPI_DISTRIBUTE_DFLT_DARG;
        else if (own(2)) sizes[0] = 2 * count + own(2), kinds[0] = MPI_DISTRIBUTE_BLOCK, arguments[0] = MPI_DISTRIBUTE_DFLT_DARG;
        MPI_Type_create_darray(2, 1, 2, sizes, kinds, arguments, grid, order, old, &type);
        break;
    }
#if MPI_VERSION >= 4
    case 11: MPI_Type_vector_c(count, length, stride, old, &type); break;
    case 12: {
        MPI_Count sizes[] = {count, stride}, subsizes[] = {count, length}, starts[] = {0, gap};
        MPI_Type_create_subarray_c(2, sizes, subsizes, starts, order, old, &type);
        break;
    }
#endif
    default: MPI_Type_dup(random_type(ints, depth - 1), &type);
    }
    free(lengths), free(offsets), free(olds);
    MPI_Aint lb, true_lb, true_extent;
    int size;
    MPI_Type_get_extent(keep(type), &lb, &extent);
    MPI_Type_get_true_extent(type, &true_lb, &true_extent);
    MPI_Type_size(type, &size);
    CHECK(size == 4 * ints, "the generator made %d bytes for %d integers", size, ints);
    int is_framed = lb == 0 && true_lb >= 0 && true_lb + true_extent <= extent;
    return is_framed ? type : moved(type, -true_lb, true_extent + 4 * own(2));
}

static char *allocate(size_t bytes) {
    char *start = arena + used;
    size_t len = (bytes + guard + 15) / 16 * 16;
    CHECK(used + len <= ARENA);
    for (size_t i = 0; i < len; i += 4) *(int *)(start + i) = draw_from(&data_state, 1 << 30);
    used += len;
    return start;
}

/* A buffer argument in each of its forms. */
struct side {
    char *buffer;
    int count, counts[MAX_RANKS], displs[MAX_RANKS];
    MPI_Datatype type, types[MAX_RANKS];
    /* Where each block starts, as a buffer of `types[block]`. */
    int blocks;
    char *starts[MAX_RANKS];
};

/* Lays out blocks of these many integers, all multiples of `unit`. With `gaps` they are in no order. */
static struct side make_side(int blocks, const int *ints, int unit, int gaps, int type_for_each) {
    struct side side = {.blocks = blocks};
    int element = own_divisor(unit), end = 0;
    side.type = random_type(element, own(3));
    for (int i = 0, turn = gaps ? own(blocks) : 0; i < blocks; i++) {
        int block = (i + turn) % blocks;
        if (type_for_each) element = own_divisor(unit), side.type = random_type(element, own(3));
        side.types[block] = side.type;
        side.count = side.counts[block] = ints[block] / element;
        side.displs[block] = end + (gaps ? 4 * own(2) : 0);
        end = side.displs[block] + side.count * (type_for_each ? (int)extent_of(side.type) : 1);
    }
    side.buffer = allocate(type_for_each ? (size_t)end : (size_t)end * extent_of(side.type));
    for (int i = 0; i < blocks; i++) side.starts[i] = side.buffer + side.displs[i] * (type_for_each ? 1 : extent_of(side.type));
    if (!type_for_each && own(6) == 0) {
        side.type = moved(side.type, (MPI_Aint)side.buffer, extent_of(side.type));
        side.buffer = MPI_BOTTOM;
    }
    return side;
}

static void write_value(char *at, char kind, int size, int value) {
    if (kind == 'c') write_value(at + size / 2, 'f', size / 2, value % 2), write_value(at, 'f', size / 2, value);
    else if (kind != 'f') memset(at, 0, size), *at = (char)(kind == 'b' || kind == 'l' ? value % 2 : value);
    else if (size == 4) *(float *)at = value;
    else if (size == 8) *(double *)at = value;
    else *(long double *)at = value;
    if (kind == 'i' && value == 3) memset(at, 0xff, size);
}

/* Composes maps x -> a x + b, which is associative and not commutative. The datatype says how far apart they are. */
static void compose(void *in, void *inout, int *count, MPI_Datatype *type) {
    MPI_Aint extent = extent_of(*type), lb, true_extent;
    MPI_Type_get_true_extent(*type, &lb, &true_extent);
    for (int i = 0; i < *count; i++) {
        unsigned *first = (unsigned *)((char *)in + lb + i * extent), *second = (unsigned *)((char *)inout + lb + i * extent);
        int b = (int)true_extent / 4 - 1;
        second[b] = second[0] * first[b] + second[b];
        second[0] *= first[0];
    }
}

struct reduction {
    MPI_Datatype type;
    MPI_Op op;
    /* i: signed, u: unsigned, m: Fortran or MPI integer, f: float, c: complex, b: bool, l: logical, y: byte. */
    char kind, index_kind;
    int value_size;
};

static struct reduction random_reduction(MPI_Op user_op) {
    const struct reduction plain[] = {
#define T(name, kind) {MPI_##name, MPI_OP_NULL, kind, 0, 0}
#define PAIR(name, kind, index_kind, value_size) {MPI_##name, MPI_OP_NULL, kind, index_kind, value_size}
        T(INT, 'i'), T(LONG, 'i'), T(SHORT, 'i'), T(SIGNED_CHAR, 'i'), T(LONG_LONG, 'i'), T(INT8_T, 'i'), T(INT16_T, 'i'),
        T(INT32_T, 'i'), T(INT64_T, 'i'), T(UNSIGNED, 'u'), T(UNSIGNED_LONG, 'u'), T(UNSIGNED_SHORT, 'u'),
        T(UNSIGNED_CHAR, 'u'), T(UNSIGNED_LONG_LONG, 'u'), T(UINT8_T, 'u'), T(UINT16_T, 'u'), T(UINT32_T, 'u'),
        T(UINT64_T, 'u'), T(INTEGER, 'm'), T(INTEGER1, 'm'), T(INTEGER2, 'm'), T(INTEGER4, 'm'), T(INTEGER8, 'm'),
        T(AINT, 'm'), T(OFFSET, 'm'), T(COUNT, 'm'), T(FLOAT, 'f'), T(DOUBLE, 'f'), T(LONG_DOUBLE, 'f'), T(REAL, 'f'),
        T(DOUBLE_PRECISION, 'f'), T(REAL4, 'f'), T(REAL8, 'f'), T(C_FLOAT_COMPLEX, 'c'), T(C_DOUBLE_COMPLEX, 'c'),
        T(CXX_FLOAT_COMPLEX, 'c'), T(CXX_DOUBLE_COMPLEX, 'c'), T(COMPLEX, 'c'), T(DOUBLE_COMPLEX, 'c'), T(COMPLEX8, 'c'),
        T(COMPLEX16, 'c'), T(C_BOOL, 'b'), T(CXX_BOOL, 'b'), T(LOGICAL, 'l'), T(BYTE, 'y'),
        PAIR(FLOAT_INT, 'f', 'u', 4), PAIR(DOUBLE_INT, 'f', 'u', 8), PAIR(LONG_INT, 'i', 'u', 8),
        PAIR(SHORT_INT, 'i', 'u', 2), PAIR(LONG_DOUBLE_INT, 'f', 'u', 16), PAIR(2INT, 'i', 'u', 4),
        PAIR(2INTEGER, 'i', 'u', 4), PAIR(2REAL, 'f', 'f', 4), PAIR(2DOUBLE_PRECISION, 'f', 'f', 8)};
    const MPI_Op ops[] = {MPI_PROD, MPI_SUM, MPI_MAX, MPI_MIN, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    if (common(4) == 0) {
        MPI_Datatype pair;
        MPI_Type_vector(2, 1, 1 + common(2), MPI_UNSIGNED, &pair);
        MPI_Aint offset = 4 * common(2), extent = extent_of(keep(pair)) + offset + 4 * common(2);
        return (struct reduction){common(2) ? pair : moved(pair, offset, extent), user_op, 0, 0, 0};
    }
    struct reduction chosen = plain[common(LENGTH(plain))];
    switch (chosen.index_kind ? 0 : chosen.kind) {
    case 0: chosen.op = common(2) ? MPI_MAXLOC : MPI_MINLOC; break;
    case 'i': case 'u': chosen.op = ops[common(10)]; break;
    case 'm': chosen.op = ops[common(7)]; break;
    case 'f': chosen.op = ops[common(4)]; break;
    /* A product's zeros would have signs that depend on the order. */
    case 'c': chosen.op = MPI_SUM; break;
    case 'y': chosen.op = ops[4 + common(3)]; break;
    default: chosen.op = ops[7 + common(3)];
    }
    return chosen;
}

/* Small values keep every result exact, so that the order of a predefined operation does not show. */
static char *operands(const struct reduction *reduction, int count) {
    int extent = (int)extent_of(reduction->type), size = reduction->index_kind ? reduction->value_size : extent;
    char *buffer = allocate((size_t)count * extent);
    for (char *at = buffer; reduction->kind && at < buffer + (size_t)count * extent; at += extent) {
        write_value(at, reduction->kind, size, own(reduction->op == MPI_PROD ? 3 : 4));
        if (reduction->index_kind) write_value(at + (size < 4 ? 4 : size), reduction->index_kind, reduction->index_kind == 'f' ? size : 4, own(9));
    }
    return buffer;
}

struct call {
    int collective, root, is_large, is_nonblocking, is_persistent;
    /* With a user's operation, the elements in the two buffers. */
    int sent, held;
    struct side send, recv;
    MPI_Op op;
    MPI_Comm comm;
};

#if MPI_VERSION >= 4
#define LARGE(name, ...) if (c->is_large && !on_host) return MPI_##name##_c(__VA_ARGS__)
#else
#define LARGE(name, ...)
#endif
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define PERSISTENT(name, ...)                                                                  \
    if (c->is_nonblocking && c->is_persistent && !on_host)                                     \
        return MPI_##name##_init(__VA_ARGS__, MPI_INFO_NULL, &request) || MPI_Start(&request) || \
               MPI_Wait(&request, MPI_STATUS_IGNORE) || MPI_Request_free(&request)
#else
#define PERSISTENT(name, ...)
#endif
#define PLAIN(name, ...) return (on_host ? HOST(name) : MPI_##name)(__VA_ARGS__)
#define EITHER(name, nonblocking, ...)                                                                      \
    PERSISTENT(name, __VA_ARGS__);                                                                          \
    if (c->is_nonblocking && !on_host) return MPI_##nonblocking(__VA_ARGS__, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE); \
    LARGE(name, __VA_ARGS__);                                                                               \
    PLAIN(name, __VA_ARGS__)

static int run(const struct call *c, int on_host) {
    const struct side *s = &c->send, *r = &c->recv;
    MPI_Request request;
    __attribute__((unused)) MPI_Count sc[MAX_RANKS], rc[MAX_RANKS];
    __attribute__((unused)) MPI_Aint sd[MAX_RANKS], rd[MAX_RANKS];
    for (int i = 0; i < MAX_RANKS; i++) sc[i] = s->counts[i], rc[i] = r->counts[i], sd[i] = s->displs[i], rd[i] = r->displs[i];
    switch (c->collective) {
    case ALLGATHER: EITHER(Allgather, Iallgather, s->buffer, s->count, s->type, r->buffer, r->count, r->type, c->comm);
    case ALLTOALL: EITHER(Alltoall, Ialltoall, s->buffer, s->count, s->type, r->buffer, r->count, r->type, c->comm);
    case BCAST: EITHER(Bcast, Ibcast, r->buffer, r->count, r->type, c->root, c->comm);
    case GATHER: EITHER(Gather, Igather, s->buffer, s->count, s->type, r->buffer, r->count, r->type, c->root, c->comm);
    case SCATTER: EITHER(Scatter, Iscatter, s->buffer, s->count, s->type, r->buffer, r->count, r->type, c->root, c->comm);
    case ALLREDUCE: EITHER(Allreduce, Iallreduce, s->buffer, r->buffer, r->count, r->type, c->op, c->comm);
    case REDUCE: EITHER(Reduce, Ireduce, s->buffer, r->buffer, r->count, r->type, c->op, c->root, c->comm);
    case REDUCE_SCATTER_BLOCK: EITHER(Reduce_scatter_block, Ireduce_scatter_block, s->buffer, r->buffer, r->count, r->type, c->op, c->comm);
    case ALLGATHERV:
        LARGE(Allgatherv, s->buffer, s->count, s->type, r->buffer, rc, rd, r->type, c->comm);
        PLAIN(Allgatherv, s->buffer, s->count, s->type, r->buffer, r->counts, r->displs, r->type, c->comm);
    case ALLTOALLV:
        LARGE(Alltoallv, s->buffer, sc, sd, s->type, r->buffer, rc, rd, r->type, c->comm);
        PLAIN(Alltoallv, s->buffer, s->counts, s->displs, s->type, r->buffer, r->counts, r->displs, r->type, c->comm);
    case ALLTOALLW:
        LARGE(Alltoallw, s->buffer, sc, sd, s->types, r->buffer, rc, rd, r->types, c->comm);
        PLAIN(Alltoallw, s->buffer, s->counts, s->displs, s->types, r->buffer, r->counts, r->displs, r->types, c->comm);
    case GATHERV:
        LARGE(Gatherv, s->buffer, s->count, s->type, r->buffer, rc, rd, r->type, c->root, c->comm);
        PLAIN(Gatherv, s->buffer, s->count, s->type, r->buffer, r->counts, r->displs, r->type, c->root, c->comm);
    case SCATTERV:
        LARGE(Scatterv, s->buffer, sc, sd, s->type, r->buffer, r->count, r->type, c->root, c->comm);
        PLAIN(Scatterv, s->buffer, s->counts, s->displs, s->type, r->buffer, r->count, r->type, c->root, c->comm);
    case REDUCE_SCATTER:
        LARGE(Reduce_scatter, s->buffer, r->buffer, rc, r->type, c->op, c->comm);
        PLAIN(Reduce_scatter, s->buffer, r->buffer, r->counts, r->type, c->op, c->comm);
    case SCAN:
        LARGE(Scan, s->buffer, r->buffer, r->count, r->type, c->op, c->comm);
        PLAIN(Scan, s->buffer, r->buffer, r->count, r->type, c->op, c->comm);
    case EXSCAN:
        LARGE(Exscan, s->buffer, r->buffer, r->count, r->type, c->op, c->comm);
        PLAIN(Exscan, s->buffer, r->buffer, r->count, r->type, c->op, c->comm);
    default: PLAIN(Barrier, c->comm);
    }
}

/* A copy of a side as adjacent blocks of integers. */
static struct side packed(const struct side *side, int counts_bytes) {
    struct side plain = *side;
    int bytes[MAX_RANKS], total = 0, position = 0;
    for (int i = 0; i < side->blocks; i++) MPI_Type_size(side->types[i], &bytes[i]), total += bytes[i] *= side->counts[i];
    if (side->blocks) plain.buffer = malloc(total + 1);
    for (int i = 0; i < side->blocks; i++) {
        plain.type = plain.types[i] = MPI_INT;
        plain.count = plain.counts[i] = bytes[i] / 4;
        plain.displs[i] = counts_bytes ? position : position / 4;
        MPI_Pack(side->starts[i], side->counts[i], side->types[i], plain.buffer, total, &position, MPI_COMM_SELF);
    }
    return plain;
}

static char *packed_pairs(char *buffer, int count, MPI_Datatype type) {
    int position = 0;
    if (count == 0) return buffer;
    char *pairs = malloc(8 * count);
    MPI_Pack(buffer, count, type, pairs, 8 * count, &position, MPI_COMM_SELF);
    return pairs;
}

static void run_reference(const struct call *c) {
    struct call plain = *c;
    /* MPICH 4.0 crashes in some reductions in place, so the input comes from the copy of the arena. */
    if (c->collective >= ALLREDUCE && c->send.buffer == MPI_IN_PLACE) plain.send.buffer = before + (c->recv.buffer - arena);
    if (c->sent) {
        int position = 0;
        plain.send.buffer = packed_pairs(plain.send.buffer, c->sent, c->recv.type);
        plain.recv.buffer = packed_pairs(c->recv.buffer, c->held, c->recv.type);
        plain.recv.type = MPI_2INT;
        CHECK(run(&plain, 1) == MPI_SUCCESS);
        if (c->held) MPI_Unpack(plain.recv.buffer, 8 * c->held, &position, c->recv.buffer, c->held, c->recv.type, MPI_COMM_SELF);
        free(plain.send.buffer);
        if (c->held) free(plain.recv.buffer);
        return;
    }
    plain.send = packed(&plain.send, c->collective == ALLTOALLW);
    plain.recv = packed(&c->recv, c->collective == ALLTOALLW);
    CHECK(run(&plain, 1) == MPI_SUCCESS);
    for (int i = 0, position = 0; i < c->recv.blocks; i++)
        MPI_Unpack(plain.recv.buffer, position + 4 * plain.recv.counts[i], &position, c->recv.starts[i], c->recv.counts[i], c->recv.types[i], MPI_COMM_SELF);
    if (c->send.blocks) free(plain.send.buffer);
    if (c->recv.blocks) free(plain.recv.buffer);
}

/* Draws the buffers of a collective that moves data, and says whether it has any to move. */
static int prepare_movement(struct call *c, int rank, int size, int scale, int wants_in_place) {
    int collective = c->collective, unit = 1 + common(24), matrix[MAX_RANKS][MAX_RANKS], sent[MAX_RANKS], got[MAX_RANKS];
    int is_alltoall = collective >= ALLTOALL && collective <= ALLTOALLW, even = unit * common(scale), total = 0;
    int varies = collective == ALLGATHERV || collective == ALLTOALLV || collective == ALLTOALLW || collective == GATHERV || collective == SCATTERV;
    for (int i = 0; i < size; i++)
        for (int j = 0; j < size; j++) matrix[i][j] = !varies ? even : wants_in_place && j < i ? matrix[j][i] : unit * common(scale);
    for (int i = 0; i < size; i++) sent[i] = matrix[rank][i], got[i] = matrix[i][is_alltoall ? rank : 0], total += got[i];
    struct side ignored = {.count = -1, .type = MPI_DATATYPE_NULL}, in_place = ignored;
    in_place.buffer = MPI_IN_PLACE;
    if (collective == BCAST) {
        c->recv = make_side(1, got, unit, 0, 0);
    } else if (is_alltoall) {
        c->recv = make_side(size, got, unit, varies, collective == ALLTOALLW);
        c->send = wants_in_place ? in_place : make_side(size, sent, unit, varies, collective == ALLTOALLW);
    } else {
        int has_all = collective <= ALLGATHERV || rank == c->root;
        struct side all = has_all ? make_side(size, got, unit, varies, 0) : ignored;
        struct side mine = has_all && wants_in_place ? in_place : make_side(1, &got[rank], unit, 0, 0);
        c->send = collective >= SCATTER ? all : mine;
        c->recv = collective >= SCATTER ? mine : all;
    }
    return total > 0 || (varies && collective != ALLGATHERV);
}

/* The bytes of a result whose values MPI does not define. */
static struct { char *start, *end; } undefined;
/* The padding of x87's numbers is among them. */
static struct { char *start; int count, stride; } long_doubles;

static int prepare_reduction(struct call *c, int rank, int size, int scale, int wants_in_place, MPI_Op user_op) {
    struct reduction reduction = random_reduction(user_op);
    int count = common(8 * scale), total = 0;
    for (int i = 0; i < size; i++) total += c->recv.counts[i] = c->collective == REDUCE_SCATTER ? common(8 * scale) : count;
    int scatters = c->collective == REDUCE_SCATTER || c->collective == REDUCE_SCATTER_BLOCK, inputs = scatters ? total : count;
    int results = c->recv.counts[rank], has_result = c->collective != REDUCE || rank == c->root;
    MPI_Aint extent = extent_of(reduction.type);
    c->op = reduction.op, c->recv.type = reduction.type, c->recv.count = count;
    c->send.buffer = operands(&reduction, inputs);
    c->recv.buffer = has_result ? operands(&reduction, results) : NULL;
    if (wants_in_place && has_result) {
        c->recv.buffer = c->send.buffer, c->send.buffer = MPI_IN_PLACE;
        undefined.start = c->recv.buffer + results * extent, undefined.end = c->recv.buffer + inputs * extent;
    }
    if (!reduction.kind) c->sent = inputs, c->held = has_result ? results : 0;
    if (c->collective == EXSCAN && rank == 0) undefined.start = c->recv.buffer, undefined.end = c->recv.buffer + count * extent;
    if (has_result && (reduction.type == MPI_LONG_DOUBLE || reduction.type == MPI_LONG_DOUBLE_INT))
        long_doubles.start = c->recv.buffer, long_doubles.count = results, long_doubles.stride = (int)extent;
    c->is_nonblocking &= reduction.kind && !reduction.index_kind && reduction.kind != 'l';
    return inputs > 0;
}

static void clear_undefined(void) {
    if (undefined.start) memset(undefined.start, 0, undefined.end - undefined.start);
    for (int i = 0; i < long_doubles.count; i++) memset(long_doubles.start + (size_t)i * long_doubles.stride + 10, 0, 6);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int seed = atoi(argv[1]), cases = atoi(argv[2]), has_hook = argc > 3, world_rank = rank_in(MPI_COMM_WORLD), served = 0;
    MPI_Comm comms[3] = {MPI_COMM_WORLD};
    MPI_Op user_op;
    MPI_Comm_split(MPI_COMM_WORLD, 0, (world_rank + 1) % size_of(MPI_COMM_WORLD) * (seed % 2 ? 1 : -1), &comms[1]);
    MPI_Comm_split(MPI_COMM_WORLD, world_rank == 2, -world_rank, &comms[2]);
    MPI_Op_create(compose, 0, &user_op);
    for (int i = 0; i < LENGTH(comms); i++) MPI_Barrier(comms[i]), served++;
    arena = malloc(ARENA), before = malloc(ARENA), expected = malloc(ARENA);

    for (int number = 0; number < REPEATS * cases; number++) {
        common_state = (uint64_t)seed << 32 | (unsigned)(number / REPEATS), common(2);
        own_state = common_state + 977 * (world_rank + 1), own(2);
        data_state = own_state + number, guard = (int[]){64, 0, 256}[(number + number / REPEATS) % REPEATS];
        used = 0, allocate(16 * (1 + number % REPEATS));
        memset(&undefined, 0, sizeof undefined), memset(&long_doubles, 0, sizeof long_doubles);
        struct call c = {.collective = common(COLLECTIVES), .comm = comms[common(3)], .is_large = own(3) == 0};
        int rank = rank_in(c.comm), size = size_of(c.comm), scale = (int[]){3, 3, 20, 20, 300, 3000}[common(6)];
        int in_place = common(3) == 0;
        c.root = common(1 << 20) % size;
        c.is_nonblocking = common(3) == 0 && has_hook, c.is_persistent = common(2);
        if (size == 1) continue;
        if (c.collective < ALLREDUCE) served += prepare_movement(&c, rank, size, scale, in_place);
        else if (c.collective < BARRIER) served += prepare_reduction(&c, rank, size, scale, in_place, user_op);
        else served++;

        memcpy(before, arena, used);
        run_reference(&c);
        clear_undefined();
        memcpy(expected, arena, used), memcpy(arena, before, used);
        CHECK(run(&c, 0) == MPI_SUCCESS);
        clear_undefined();
        size_t at = memcmp(arena, expected, used) ? 0 : used;
        while (at < used && arena[at] == expected[at]) at++;
        CHECK(at == used, "case %d of seed %d, collective %d, in place %d: on rank %d of %d, byte %zu of %zu is %d, not %d, and was %d",
              number, seed, c.collective, in_place, rank, size, at, used, arena[at], expected[at], before[at]);
        while (made_count) MPI_Type_free(&made[--made_count]);
    }
    if (world_rank == 0) printf("expecting %d\n", served);
    MPI_Finalize();
}
