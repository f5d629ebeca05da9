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

END_C_DECLS

#endif
