/* Arithmetic and an intrusive FIFO, so that queueing work never allocates. */
#ifndef FO_BASE_UTIL_H
#define FO_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FO_MIB ((size_t)1 << 20)
#define FO_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define FO_CONTAINER_OF(pointer, type, member)                                                     \
    ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

static inline uint64_t fo_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t fo_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t fo_div_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline uint64_t fo_round_up(uint64_t value, uint64_t unit)
{
    return fo_div_up(value, unit) * unit;
}

/* Homes and device addresses travel as integers, since not all of them are pointers here. */
static inline void *fo_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

typedef struct fo_link {
    struct fo_link *next;
} fo_link;

typedef struct fo_queue {
    fo_link *head, *tail;
} fo_queue;

static inline void fo_queue_push(fo_queue *queue, fo_link *link)
{
    link->next = NULL;
    if (queue->head)
        queue->tail->next = link;
    else
        queue->head = link;
    queue->tail = link;
}

static inline void fo_queue_push_front(fo_queue *queue, fo_link *link)
{
    if (!queue->head)
        queue->tail = link;
    link->next = queue->head;
    queue->head = link;
}

/* NULL when empty. */
static inline fo_link *fo_queue_pop(fo_queue *queue)
{
    fo_link *link = queue->head;
    if (link)
        queue->head = link->next;
    return link;
}

#endif
