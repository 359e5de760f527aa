/* Preloaded into a program that names /sys itself, as NCCL does. It leads the paths of the virtual devices into
 * VIRTUAL_CONNECTX_SYSFS, and leaves those of real devices alone. */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *redirect(const char *path, char room[PATH_MAX]) {
    static const char *const ours[] = {"/sys/class/infiniband/mlx5_virtual", "/sys/class/pci_bus/00fe:"};
    for (size_t i = 0; path && i < sizeof ours / sizeof *ours; i++) {
        const char *root = strncmp(path, ours[i], strlen(ours[i])) ? NULL : getenv("VIRTUAL_CONNECTX_SYSFS");
        if (root && *root && snprintf(room, PATH_MAX, "%s%s", root, path + strlen("/sys")) < PATH_MAX) return room;
    }
    return path;
}

/* Each function does its work through another of the C library's, which is not replaced. */
char *realpath(const char *path, char *out) {
    char room[PATH_MAX], *found = canonicalize_file_name(redirect(path, room));
    if (!found || !out) return found;
    strcpy(out, found);
    free(found);
    return out;
}

FILE *fopen(const char *path, const char *mode) {
    char room[PATH_MAX];
    return fopen64(redirect(path, room), mode);
}

int open(const char *path, int flags, ...) {
    char room[PATH_MAX];
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return openat(AT_FDCWD, redirect(path, room), flags, mode);
}
