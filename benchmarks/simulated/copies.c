/* Preloaded into a server's processes, it adds up the bytes of every large memcpy and memmove in a shared file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

static void *(*real)(void *, const void *, size_t);
static unsigned long *copied;

__attribute__((constructor)) static void start(void) {
    copied = mmap(0, sizeof *copied, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("COPIES_FILE"), O_RDWR), 0);
}

void *memmove(void *to, const void *from, size_t size) {
    if (!real) real = dlsym(RTLD_NEXT, "memmove");
    if (size >= 16384 && copied) __atomic_fetch_add(copied, size, __ATOMIC_RELAXED);
    return real(to, from, size);
}

void *memcpy(void *to, const void *from, size_t size) { return memmove(to, from, size); }
