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

END_C_DECLS

#endif
