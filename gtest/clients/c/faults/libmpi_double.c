/* A test double for an MPI library that starts UCC with no prefix. */
#include <stddef.h>
#include <ucc/api/ucc.h>

ucc_lib_h init(void) {
    ucc_lib_config_h config;
    ucc_lib_h lib = NULL;
    ucc_lib_config_read(NULL, NULL, &config);
    ucc_init(&(ucc_lib_params_t){0}, config, &lib);
    return lib;
}
