/* For clients that load libucc.so.1 indirectly. */
#include <dlfcn.h>

#include "check.h"

/* Fails unless UCC's functions come from the same file as Tutti's. */
static void check_runs_on_tutti(void) {
    Dl_info ucc, tutti;
    if (!dladdr(dlsym(RTLD_DEFAULT, "ucc_collective_init"), &ucc) ||
        !dladdr(dlsym(RTLD_DEFAULT, "tutti_get_version_string"), &tutti) || ucc.dli_fbase != tutti.dli_fbase)
        FAIL("this is not Tutti's libucc");
}
