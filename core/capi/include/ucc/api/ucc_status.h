/* The outcome of a call or of a request. */
#ifndef UCC_STATUS_H_
#define UCC_STATUS_H_

#ifndef __cplusplus
#define BEGIN_C_DECLS
#define END_C_DECLS
#else
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#endif

BEGIN_C_DECLS

/* Positive means unfinished and negative means failed. The log names the cause of a failure. */
typedef enum {
    UCC_OPERATION_INITIALIZED = 2, /* A request that has not been posted yet. */
    UCC_INPROGRESS = 1,
    UCC_OK = 0,
    UCC_ERR_NOT_SUPPORTED = -1, /* A valid call that Tutti declines. The client may fall back. */
    UCC_ERR_NOT_IMPLEMENTED = -2,
    UCC_ERR_INVALID_PARAM = -3,
    UCC_ERR_NO_MEMORY = -4,
    UCC_ERR_NO_RESOURCE = -5,
    UCC_ERR_NO_MESSAGE = -6, /* Any failure that has no code of its own. */
    UCC_ERR_NOT_FOUND = -7,
    UCC_ERR_TIMED_OUT = -8,
    UCC_ERR_IO_ERROR = -9,
    UCC_ERR_LAST = -100
} ucc_status_t;

/* Static text. For an unknown value, it lasts until this thread asks about another unknown one. */
const char *ucc_status_string(ucc_status_t status);

END_C_DECLS

#endif
