/* A stand-in libibverbs for faults and NICs that Soft-RoCE cannot show. Single-threaded, and
 * connected only to itself. $STAND_IN_ROOT holds its sysfs and its trace of calls. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* The header wraps these names in macros; we define the functions behind them. */
#undef ibv_query_port
#undef ibv_reg_mr

enum quirk {
    NONE,
    NEEDS_GRH,
    NO_ATOMICS,
    BIG_ENDIAN_ATOMICS,
    SMALL_MESSAGES,
    REFUSES_RTS,
    BONDED,
    IWARP,
    NOT_PERMITTED,
};

struct gid_row {
    int index;
    const char *address; /* "unreadable" fails with EINVAL, as in a container */
    enum ibv_gid_type type;
};

struct model {
    const char *name;
    const char *pci_address;
    enum quirk quirk;
    uint16_t lid;  /* nonzero on InfiniBand */
    uint8_t ports; /* 0 means 1; only port 1 is active */
    uint32_t speed;
    struct gid_row gids[9];
    struct ibv_device device;
};

const struct model *model_of(struct ibv_context *context);
uint32_t max_message(const struct model *model);
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
extern const struct ibv_context_ops data_path;
