#include "pipeline/timeline.h"

#include "base/os.h"

bool fo_timeline_init(fo_timeline *timeline, size_t capacity)
{
    *timeline = (fo_timeline){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .spans = capacity ? fo_os_calloc(capacity, sizeof(fo_span)) : NULL,
                              .capacity = capacity};
    return timeline->spans || !capacity;
}

fo_span fo_timeline_begin(const fo_timeline *timeline, fo_activity activity, uint32_t tensor)
{
    return (fo_span){
        .start = timeline ? fo_os_nanoseconds() : 0, .tensor = tensor, .activity = activity};
}

void fo_timeline_end(fo_timeline *timeline, fo_span span)
{
    if (!timeline)
        return;
    span.end = fo_os_nanoseconds();
    pthread_mutex_lock(&timeline->lock);
    if (timeline->added - timeline->taken < timeline->capacity)
        timeline->spans[timeline->added++ % timeline->capacity] = span;
    else
        timeline->lost++;
    pthread_mutex_unlock(&timeline->lock);
}

size_t fo_timeline_take(fo_timeline *timeline, fo_span *out, size_t capacity, uint64_t *lost_count)
{
    size_t count = 0;
    pthread_mutex_lock(&timeline->lock);
    while (count < capacity && timeline->taken < timeline->added)
        out[count++] = timeline->spans[timeline->taken++ % timeline->capacity];
    *lost_count = timeline->lost;
    timeline->lost = 0;
    pthread_mutex_unlock(&timeline->lock);
    return count;
}
