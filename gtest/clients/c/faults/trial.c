#include "trial.h"

#include <dirent.h>

static ucc_team_attr_t seat_in(ucc_team_h team) {
    ucc_team_attr_t attr = {.mask = UCC_TEAM_ATTR_FIELD_SIZE | UCC_TEAM_ATTR_FIELD_EP};
    OK(ucc_team_get_attr(team, &attr));
    return attr;
}

int size_of(ucc_team_h team) { return seat_in(team).size; }

void prepare(struct trial *trial, ucc_team_h team, enum kind kind, int count, int root) {
    trial->model = (struct model){kind, seat_in(team).ep, size_of(team), .root = root, .count = count};
    model_allocate(&trial->model);
    model_fill(&trial->model, trial->round);
    trial->args = describe(&trial->model, (struct form){.datatype = UCC_DT_INT32}, trial->room);
}

void limit(struct trial *trial, double seconds) {
    trial->args.mask |= UCC_COLL_ARGS_FIELD_FLAGS;
    trial->args.flags = UCC_COLL_ARGS_FLAG_TIMEOUT, trial->args.timeout = seconds;
}

void post(struct trial *trial, ucc_team_h team) {
    OK(ucc_collective_init(&trial->args, &trial->request, team));
    OK(ucc_collective_post(trial->request));
}

ucc_status_t doze(ucc_coll_req_h request) {
    for (int polls = 0; ucc_collective_test(request) == UCC_INPROGRESS; polls++) {
        OK(ucc_context_progress(context));
        if (polls > 50) usleep(polls > 500 ? 2000 : 100);
    }
    return ucc_collective_test(request);
}

ucc_status_t conclude(struct trial *trial) {
    struct model *m = &trial->model;
    ucc_status_t status = doze(trial->request);
    OK(ucc_collective_finalize(trial->request));
    if (status == UCC_OK) model_check(m, trial->round);
    model_check_ends(m);
    model_free(m);
    return status;
}

ucc_status_t attempt(ucc_team_h team, enum kind kind, int count, int root) {
    struct trial trial = {0};
    prepare(&trial, team, kind, count, root);
    post(&trial, team);
    return conclude(&trial);
}

void check_every_size(ucc_team_h team) {
    for (int kind = 0; kind < KINDS; kind++) {
        OK(attempt(team, kind, 3, 0));
        OK(attempt(team, kind, LARGE, size_of(team) - 1));
    }
}

void check_holds(const char *log, const char *text) {
    if (!strstr(log, text)) FAIL("rank %d expected \"%s\", but the log has: %s", rank, text, log);
}

bool has_logged(const char *text) {
    char log[8192] = "";
    CHECK(pread(STDERR_FILENO, log, sizeof log - 1, 0) >= 0);
    return strstr(log, text);
}

void live_on_node(int number) { setenv("UCC_NODE_NAME", (char[]){'a' + number, 0}, 1); }

void die(void) {
    seats[rank].notes[0] = now();
    seats[rank].is_condemned = true;
    raise(SIGKILL);
}

int draw(uint64_t *state, int bound) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    return (bits ^ bits >> 27) * 0x94d049bb133111eb / 65536 % bound;
}

int count_descriptors(void) {
    DIR *listing = opendir("/proc/self/fd");
    int count = -3; /* The two dots, and the listing itself. */
    CHECK(listing);
    bool has_heap = false;
    for (struct dirent *entry; (entry = readdir(listing)); count++) {
        char target[64] = "";
        has_heap |= readlinkat(dirfd(listing), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "tutti-heap");
    }
    closedir(listing);
    /* The file of the process's own zero-copy buffers outlives its contexts. */
    return count - has_heap;
}

long memory(const char *field) {
    char text[8192] = "";
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status && fread(text, 1, sizeof text - 1, status) && fclose(status) == 0 && strstr(text, field));
    return atol(strstr(text, field) + strlen(field)) * 1024;
}
