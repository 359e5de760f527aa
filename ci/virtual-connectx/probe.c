/* Prints "NAME BIT-OFFSET BIT-SIZE" for each name on the command line.
 * A field that the kernel's header lacks has a fourth word, "not-in-kernel". */
#include <stdio.h>

#include "fields.h"

static bool print(const char *name) {
    struct field field;
    if (!find_field(name, &field)) return fprintf(stderr, "probe: mlx5_ifc.h has no %s\n", name), false;
    printf("%s %u %u%s\n", name, field.offset, field.bits, field.in_kernel ? "" : " not-in-kernel");
    return true;
}

int main(int count, char **names) {
    bool all = true;
    for (int i = 1; i < count; i++) all &= print(names[i]);
    return !all;
}
