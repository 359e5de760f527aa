/* The kernel's mlx5_ifc.h declares one byte for each bit, so offsetof and sizeof count bits. */
#include "fields.h"

#include <linux/types.h>
#include <stddef.h>
#include <string.h>

typedef unsigned char u8;
#define BIT(n) (1u << (n))
#define BIT_ULL(n) (1ull << (n))
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#include <mlx5_ifc.h>

#define WHOLE(kind, s) {#s, "", 0, 0, sizeof(kind mlx5_ifc_##s##_bits), true},
#define FIELD(kind, s, name, type) \
    {#s, #name, type, offsetof(kind mlx5_ifc_##s##_bits, name), sizeof(((kind mlx5_ifc_##s##_bits *)0)->name), true},

const struct field all_fields[] = {
#include "kernel_fields.inc"

    /* Only user space sets these, and the kernel calls their bits reserved. The offsets are those of
     * NCCL 2.30.7, in src/transport/net_ib/gdaki/doca-gpunetio/include/host/mlx5_ifc.h. */
    {"qpc", "send_dbr_mode", 0, 0x80, 2, false},
    {"qpc", "dbr_umem_id", 0, 0x720, 32, false},
    {"cqc", "dbr_umem_id", 0, 0x20, 32, false},
    {"create_cq_in", "cq_umem_offset", 0, 0x280, 64, false},
    {"create_cq_in", "cq_umem_id", 0, 0x2c0, 32, false},
    {"cmd_hca_cap_2", "send_dbr_mode_no_dbr_ext", 0, 0x2e1, 1, false},
    {0},
};

static bool is(const char *name, const char *text, size_t length) { return !strncmp(name, text, length) && !name[length]; }

bool find_field(const char *path, struct field *found) {
    const char *structure = path;
    size_t structure_length = strcspn(path, ".");
    unsigned offset = 0;
    for (path += structure_length;;) {
        path += *path == '.';
        size_t length = strcspn(path, ".");
        const struct field *field = all_fields;
        while (field->structure && !(is(field->structure, structure, structure_length) && is(field->name, path, length))) field++;
        if (!field->structure) return false;
        *found = *field;
        found->offset = offset += field->offset;
        if (!*(path += length)) return true;
        if (!(structure = field->type)) return false;
        structure_length = strlen(structure);
    }
}
