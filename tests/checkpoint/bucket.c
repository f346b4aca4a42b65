/* Preloaded, it takes from each folder named "bucket" what Mountpoint for S3 lacks: renames, links, modes, locks, and
   any writing but that of a whole file from its start. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define STOCK(name) ((int (*)())dlsym(RTLD_NEXT, #name))
#define LACKS(name, is_inside, parameters, arguments) \
    int name parameters { return is_inside ? (errno = ENOSYS, -1) : STOCK(name) arguments; }

static int inside(const char *path) { return strstr(path, "bucket/") != NULL; }

static int is_open_inside(int file) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && inside(path);
}

LACKS(rename, inside(to), (const char *from, const char *to), (from, to))
LACKS(renameat, inside(to), (int a, const char *from, int b, const char *to), (a, from, b, to))
LACKS(link, inside(to), (const char *from, const char *to), (from, to))
LACKS(chmod, inside(path), (const char *path, mode_t mode), (path, mode))
LACKS(flock, is_open_inside(file), (int file, int how), (file, how))
LACKS(ftruncate64, is_open_inside(file), (int file, off64_t size), (file, size))

#define LOCKLESS(name)                                                                                  \
    int name(int file, int command, ...) {                                                              \
        va_list rest;                                                                                   \
        va_start(rest, command);                                                                        \
        void *argument = va_arg(rest, void *);                                                          \
        va_end(rest);                                                                                   \
        int locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW; \
        return locks && is_open_inside(file) ? (errno = ENOSYS, -1) : STOCK(name)(file, command, argument); \
    }
LOCKLESS(fcntl)
LOCKLESS(fcntl64)

#define WHOLE_FILES(name)                                                                               \
    int name(const char *path, int flags, ...) {                                                        \
        va_list rest;                                                                                   \
        va_start(rest, flags);                                                                          \
        mode_t mode = va_arg(rest, mode_t);                                                             \
        va_end(rest);                                                                                   \
        int changes = (flags & O_ACCMODE) != O_RDONLY && !(flags & (O_TRUNC | O_EXCL));                 \
        return changes && inside(path) && !access(path, F_OK) ? (errno = EPERM, -1) : STOCK(name)(path, flags, mode); \
    }
WHOLE_FILES(open)
WHOLE_FILES(open64)
