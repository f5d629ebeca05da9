/* Preloaded into MPICH on UCX, which never gives up its core: yields whenever UCX has nothing to do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdatomic.h>

typedef unsigned progress_function(void *worker);

unsigned ucp_worker_progress(void *worker) {
    static progress_function *_Atomic next;
    /* RTLD_NEXT would miss a library that Python has loaded privately. */
    if (!next) next = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_progress");
    unsigned events = next(worker);
    if (events == 0) sched_yield();
    return events;
}
