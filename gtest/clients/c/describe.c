#include "describe.h"

static void *encode(uint64_t *room, const int *values, int length, bool is_wide, int64_t shift) {
    uint32_t *narrow = (uint32_t *)room + 1;
    for (int i = 0; i < length; i++) {
        if (is_wide) room[i] = values[i] + shift;
        else memcpy(&narrow[i], &(uint32_t){values[i] + shift}, 4);
    }
    return is_wide ? (void *)room : narrow;
}

static ucc_coll_buffer_info_t whole(const struct side *side, struct form form) {
    return (ucc_coll_buffer_info_t){side->total ? side->data : NULL, side->total, form.datatype,
                                    form.memory == UCC_MEMORY_TYPE_HOST ? UCC_MEMORY_TYPE_UNKNOWN : form.memory};
}

static ucc_coll_buffer_info_v_t blocks(const struct side *side, struct form form, struct arrays *room) {
    int *base = form.base == NULL_BASE ? NULL : side->data + (form.base == BASE_AT_END ? side->total : 0);
    int64_t shift = ((intptr_t)side->data - (intptr_t)base) / (intptr_t)sizeof(int);
    return (ucc_coll_buffer_info_v_t){
        base, encode(room->counts, side->counts, side->blocks, form.flags & WIDE_COUNTS, 0),
        encode(room->displacements, side->displacements, side->blocks, form.flags & WIDE_DISPLACEMENTS, shift),
        form.datatype, form.memory};
}

ucc_coll_args_t describe(const struct model *m, struct form form, struct arrays room[2]) {
    enum kind kind = m->kind;
    ucc_coll_args_t args = arguments(kind);
    bool is_root = m->rank == m->root, is_scatter = kind == SCATTER || kind == SCATTERV;
    bool has_src = is_scatter ? is_root : kind == BCAST || !m->in_place;
    bool has_dst = is_scatter ? !m->in_place : kind != BCAST && (is_root || !is_rooted(kind));
    if (form.flags) args.mask = UCC_COLL_ARGS_FIELD_FLAGS, args.flags = form.flags;
    if (is_rooted(kind)) args.root = m->root;
    if (kind == BARRIER || kind == FANIN || kind == FANOUT) return args;

    if (has_src && (kind == ALLTOALLV || kind == SCATTERV)) args.src.info_v = blocks(&m->src, form, &room[0]);
    else if (has_src) args.src.info = whole(&m->src, form);

    if (kind == REDUCE_SCATTERV) {
        args.dst.info_v = blocks(&m->src, form, &room[1]);
        args.dst.info_v.buffer = m->in_place ? m->src.data : m->dst.data;
        args.dst.info_v.displacements = (void *)1;
    } else if (has_dst && is_ragged(kind) && !is_scatter) {
        args.dst.info_v = blocks(&m->dst, form, &room[1]);
    } else if (has_dst) {
        args.dst.info = whole(kind == REDUCE_SCATTER && m->in_place ? &m->src : &m->dst, form);
    }
    return args;
}
