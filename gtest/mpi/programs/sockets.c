/* Tells whether Tutti's set-up made this rank listen on the network. Nobody can connect to it otherwise. */
#include "common.h"

#include <sys/socket.h>

static int count_listeners(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        int domain, is_listening;
        socklen_t len = sizeof domain;
        if (getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &domain, &len) == 0 &&
            getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &len) == 0)
            count += domain != AF_UNIX && is_listening;
    }
    return count;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int before = count_listeners(), one = 1, sum = 0;
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == size_of(MPI_COMM_WORLD));
    if (count_listeners() == before) printf("no new listener\n");
    if (rank_in(MPI_COMM_WORLD) == 0) printf("expecting 1\n");
    MPI_Finalize();
}
