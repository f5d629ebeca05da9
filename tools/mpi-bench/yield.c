/* Preloaded into MPICH on UCX, which never gives up its core: yields whenever UCX has nothing to do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

typedef unsigned progress_function(void *worker);

unsigned ucp_worker_progress(void *worker) {
    static progress_function *_Atomic next;
    /* RTLD_NEXT would miss a library that Python has loaded privately. */
    if (!next) next = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_progress");
    unsigned events = next(worker);
    if (events == 0) sched_yield();
    return events;
}

/* Hydra gives each rank a session. Linux may schedule sessions as groups, and a rank then yields to nobody.
 * Hydra needs only a process group, to signal. */
pid_t setsid(void) { return setpgid(0, 0) == 0 ? getpid() : -1; }
