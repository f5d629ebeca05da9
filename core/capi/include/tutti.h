/* What Tutti adds to UCC's interface.
 *
 * UCC has none of these symbols, so a program can look one up with dlsym() to learn which library
 * it runs on. */
#ifndef TUTTI_H_
#define TUTTI_H_

#include <ucc/api/ucc.h>

BEGIN_C_DECLS

/* Tutti's own version, such as "0.1.0". ucc_get_version_string() gives that of the interface. */
const char *tutti_get_version_string(void);

/* Makes the team of the members of `team` that have neither died nor left, in the same order. All
 * of them call it, and it blocks until they have. The new team is ready, and `team` is unchanged.
 *
 * Every rank on which it succeeds gets the same members. One that dies meanwhile may be among them,
 * and then the new team's collectives fail and it is shrunk in turn. */
ucc_status_t tutti_team_shrink(ucc_team_h team, ucc_team_h *survivors);

/* Allocates `size` zeroed bytes of host memory, at the start of a page, which the ranks on this node
 * read in place. It needs no library, context or registration, and serves any team. Ranks may mix it
 * with ordinary memory. A forked child shares it with its parent. On failure, `*ptr` is NULL. */
ucc_status_t tutti_mem_alloc(void **ptr, size_t size);

/* Frees what tutti_mem_alloc() gave, which no running request may use. Any other pointer, and NULL,
 * give UCC_ERR_INVALID_PARAM. */
ucc_status_t tutti_mem_free(void *ptr);

END_C_DECLS

#endif
