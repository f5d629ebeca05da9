/* Handles and the small types that the rest of the interface is made of. */
#ifndef UCC_DEF_H_
#define UCC_DEF_H_

#include <stddef.h>
#include <stdint.h>

#include <ucc/api/ucc_status.h>

#define UCC_BIT(position) (1ul << (position))
#define UCC_MASK(width) (UCC_BIT(width) - 1)

/* Opaque handles, in the order in which a program makes them. */
typedef struct ucc_lib_config *ucc_lib_config_h;
typedef struct ucc_lib_info *ucc_lib_h;
typedef struct ucc_context_config *ucc_context_config_h;
typedef struct ucc_context *ucc_context_h;
typedef struct ucc_team *ucc_team_h;
typedef struct ucc_ee *ucc_ee_h;

/* The visible head of a request. Read it with ucc_collective_test(). */
typedef struct ucc_coll_req {
    ucc_status_t status;
} ucc_coll_req_t;
typedef ucc_coll_req_t *ucc_coll_req_h;

/* Runs once each time a request ends, after the status is stored, inside post or progress.
 * It may call the library, and may finalize the request. */
typedef struct ucc_coll_callback {
    void (*cb)(void *data, ucc_status_t status);
    void *data;
} ucc_coll_callback_t;

typedef uint64_t ucc_count_t;   /* A number of elements. */
typedef uint64_t ucc_aint_t;    /* A displacement in elements. */
typedef uint16_t ucc_coll_id_t; /* A tag. */

typedef void *ucc_context_addr_h;
typedef size_t ucc_context_addr_len_t;

/* The low bits of a datatype tell its class. The rest are a number, or a generic type's address. */
typedef enum {
    UCC_DATATYPE_PREDEFINED = 0,
    UCC_DATATYPE_GENERIC = 1,
    UCC_DATATYPE_SHIFT = 3,
    UCC_DATATYPE_CLASS_MASK = 7
} ucc_dt_type_t;
#define UCC_PREDEFINED_DT(number) ((ucc_datatype_t)(number) << UCC_DATATYPE_SHIFT)
typedef struct ucc_dt_generic ucc_dt_generic_t;

typedef enum {
    UCC_CONFIG_PRINT_CONFIG = 0x1, /* NAME=value lines. */
    UCC_CONFIG_PRINT_HEADER = 0x2, /* The title, and a heading for each component. */
    UCC_CONFIG_PRINT_DOC = 0x4,    /* Each setting's help. */
    UCC_CONFIG_PRINT_HIDDEN = 0x8  /* Also the keys that are accepted but have no effect. */
} ucc_config_print_flags_t;

/* Declared so that sources compile. Tutti uses neither. */
typedef struct ucc_mem_handle *ucc_mem_h;
typedef void *ucc_p2p_conn_t;

#endif
