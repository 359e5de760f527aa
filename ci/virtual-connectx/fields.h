/* Where the fields of firmware commands lie, in bits from the most significant of the first byte. */
#pragma once

#include <stdbool.h>

struct field {
    const char *structure;
    const char *name; /* empty for the structure as a whole */
    const char *type; /* the structure that this member is, or null */
    unsigned offset, bits;
    bool in_kernel;
};

/* Ends with a null structure. */
extern const struct field all_fields[];

/* Finds "qpc", "qpc.pd" or "create_qp_in.qpc.pd". The offset counts from the first structure. */
bool find_field(const char *path, struct field *found);
