/* The one seam for system calls that can fail. Tests replace os_linux.c at link time.
 * Each returns 0, or a count, or a negative errno. */
#ifndef FO_BASE_OS_H
#define FO_BASE_OS_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define FO_HUGE_PAGE ((size_t)2 << 20)

void *fo_os_calloc(size_t count, size_t size); /* NULL on failure. */
void fo_os_free(void *memory);

/* The thread takes no signals, so that they reach the application's own. `cpus` is a bit set of
 * FO_MAX_CPUS, or NULL; affinity and name are hints. */
int fo_os_thread_start(pthread_t *out, void *(*fn)(void *), void *arg, const char *name,
                       const uint64_t *cpus);
void fo_os_thread_join(pthread_t thread);
/* Let any thread that wakes go before this one, without lowering this one's share of the CPU. */
void fo_os_thread_give_way(void);

uint64_t fo_os_nanoseconds(void); /* Of CLOCK_MONOTONIC. */

size_t fo_os_page_size(void);
/* Whole pages of zeros on a huge-page boundary, which fork() leaves out. */
int fo_os_map(void **out, size_t nbytes);
/* Addresses only, to be filled by fo_os_map_file. */
int fo_os_reserve(void **out, size_t nbytes);
int fo_os_map_file(void *at, size_t nbytes, int fd, uint64_t offset);
void fo_os_unmap(void *base, size_t nbytes);
int fo_os_use_huge_pages(void *base, size_t nbytes);
int fo_os_prefer_node(void *base, size_t nbytes, int node);
int fo_os_populate(void *base, size_t nbytes);
/* Read in the pages under a part of a file mapping, or let go of them but not of their contents. */
int fo_os_read_mapping(void *start, size_t nbytes);
void fo_os_leave_mapping(void *start, size_t nbytes);
/* Write out a file mapping's dirty pages and let go of all of them. */
int fo_os_flush_mapping(void *base, size_t nbytes);

/* Sleep until `word`, which processes may share, is woken or is not `seen`. May return early. */
void fo_os_wait_word(_Atomic uint32_t *word, uint32_t seen, int timeout_ms);
void fo_os_wake_word(_Atomic uint32_t *word);

/* A file of zeros in RAM, with no name and mode 0600. Returns its descriptor. */
int fo_os_create_memfd(const char *label, uint64_t nbytes);
/* A file in `dir` with no name and mode 0600. Returns its descriptor. */
int fo_os_open_scratch(const char *dir);
int fo_os_allocate(int fd, uint64_t nbytes);
int fo_os_truncate(int fd, uint64_t nbytes);
int fo_os_use_direct_io(int fd);
void fo_os_drop_cache(int fd);
ssize_t fo_os_transfer(int fd, bool write, void *buffer, size_t nbytes, uint64_t offset);
void fo_os_close(int fd);

struct io_uring;
struct iovec;
int fo_os_ring_open(struct io_uring *ring, unsigned depth);
int fo_os_ring_register(struct io_uring *ring, const struct iovec *buffers, unsigned count);
void fo_os_ring_close(struct io_uring *ring);

#endif
