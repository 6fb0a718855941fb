/* The spans that a pipeline records. */
#include "base/os.h"
#include "support/check.h"
#include "support/rig.h"

static const rig_spec specs[] = {{FO_FP16, 50, "hhhhh"}, {FO_FP32, FO_CHUNK_COUNT + 1, "h-shh"}};

static rig *after_a_step(size_t span_capacity)
{
    rig *r = rig_create((rig_options){.specs = specs, .count = 2, .span_capacity = span_capacity});
    CHECK_OK(rig_put_grad(r, 1, 0));
    CHECK_OK(rig_update(r, 1));
    CHECK_OK(rig_fetch(r));
    CHECK_OK(rig_wait(r));
    return r;
}

static void test_each_piece_of_work_is_one_span_in_the_order_of_its_stages(void)
{
    uint64_t before = fo_os_nanoseconds();
    rig *r = after_a_step(100);
    fo_span spans[100];
    uint64_t lost = 1;
    size_t count = fo_pipeline_take_spans(r->pipeline, spans, 100, &lost);
    CHECK_EQUAL(lost, 0);
    unsigned counts[2][FO_SPAN_UPDATE + 1] = {0};
    uint64_t last_end[FO_SPAN_UPDATE + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        CHECK(before <= spans[i].start && spans[i].start <= spans[i].end);
        CHECK(spans[i].end <= fo_os_nanoseconds());
        counts[spans[i].tensor][spans[i].activity]++;
        if (spans[i].tensor == 1)
            last_end[spans[i].activity] = spans[i].end;
    }
    const unsigned expected[2][FO_SPAN_UPDATE + 1] = {{1, 0, 0, 0, 0, 1}, {1, 2, 2, 2, 2, 2}};
    CHECK(memcmp(counts, expected, sizeof counts) == 0);
    CHECK(last_end[FO_SPAN_D2H] <= last_end[FO_SPAN_SWAP_READ]);
    CHECK(last_end[FO_SPAN_SWAP_READ] <= last_end[FO_SPAN_UPDATE]);
    CHECK(last_end[FO_SPAN_UPDATE] <= last_end[FO_SPAN_SWAP_WRITE]);
    CHECK(last_end[FO_SPAN_SWAP_WRITE] <= last_end[FO_SPAN_H2D]);
    rig_destroy(r);
}

static void test_spans_that_find_no_room_are_counted(void)
{
    for (size_t capacity = 0; capacity < 6; capacity += 5) {
        rig *r = after_a_step(capacity);
        fo_span spans[3];
        uint64_t lost = 0;
        CHECK_EQUAL(fo_pipeline_take_spans(r->pipeline, spans, 3, &lost), capacity ? 3 : 0);
        CHECK_EQUAL(lost, capacity ? 13 - capacity : 0);
        CHECK_EQUAL(fo_pipeline_take_spans(r->pipeline, spans, 3, &lost), capacity ? 2 : 0);
        CHECK_EQUAL(lost, 0);
        fo_pipeline_stop_recording(r->pipeline);
        CHECK_OK(rig_fetch(r));
        CHECK_OK(rig_wait(r));
        CHECK_EQUAL(fo_pipeline_take_spans(r->pipeline, spans, 3, &lost), 0);
        rig_destroy(r);
    }
}

int main(void)
{
    RUN(test_each_piece_of_work_is_one_span_in_the_order_of_its_stages);
    RUN(test_spans_that_find_no_room_are_counted);
    return 0;
}
