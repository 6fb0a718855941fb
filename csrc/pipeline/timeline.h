/* A ring of spans that any thread adds to. A NULL timeline records nothing and reads no clock. */
#ifndef FO_PIPELINE_TIMELINE_H
#define FO_PIPELINE_TIMELINE_H

#include <pthread.h>

#include "fastoffload.h"

typedef struct fo_timeline {
    pthread_mutex_t lock;
    fo_span *spans; /* From fo_os_calloc, for the owner to free. */
    size_t capacity;
    uint64_t added, taken, lost;
} fo_timeline;

bool fo_timeline_init(fo_timeline *timeline, size_t capacity); /* False without memory. */
fo_span fo_timeline_begin(const fo_timeline *timeline, fo_activity activity, uint32_t tensor);
void fo_timeline_end(fo_timeline *timeline, fo_span span);
size_t fo_timeline_take(fo_timeline *timeline, fo_span *out, size_t capacity, uint64_t *lost_count);

#endif
