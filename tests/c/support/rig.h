/* A pipeline with everything around it, and a model of it: the same calls on plain arrays. */
#ifndef TESTS_RIG_H
#define TESTS_RIG_H

#include "fastoffload.h"

/* In the order of a spec's letters. A 16-bit gradient has a carry in its own tier. */
enum { WEIGHT, LOW, EXP_AVG, EXP_AVG_SQ, GRAD, ARRAY_COUNT, CARRY = ARRAY_COUNT };

typedef struct rig_spec {
    fo_dtype dtype;
    size_t count;
    const char *tiers; /* A letter per array: host, device, swap, or '-'. fp32 ignores LOW's. */
} rig_spec;

typedef struct rig_options {
    const rig_spec *specs;
    size_t count;
    bool cuda;            /* The mock driver, not the host back end. */
    size_t stream_nbytes; /* With any, every update asks to be streamed. */
    fo_io_backend backend;
    unsigned buffer_count, worker_count; /* Default: 1 and 3. */
    const char *const *names;
    size_t span_capacity;
} rig_options;

typedef struct rig_tensor {
    fo_tensor given;
    void *expected[CARRY + 1];
    double sum_squares;
    uint64_t fetched, incoming[2]; /* On the device: for the weight, and for two gradients. */
    void *produced[2];             /* Those gradients, before a kernel delivers them. */
} rig_tensor;

typedef struct rig {
    bool cuda;
    size_t count;
    rig_tensor *tensors;
    size_t *all; /* Every index. */
    const char *dir;
    void *stream;
    fo_pool *checksums;
    fo_pipeline_options parts;
    fo_pipeline *pipeline;
    fo_report report;
} rig;

fo_place *rig_place(rig_tensor *t, int array);

rig *rig_create(rig_options options);
void rig_destroy(rig *r); /* Checks that nothing leaked. */

/* Each makes the pipeline call of its name, returns its result, and on success updates the model.
 * A gradient is new each time; between waits, a tensor can take one with a count of 0 and one
 * other. */
int rig_put_grad(rig *r, size_t tensor, uint64_t count);
int rig_put_grads(rig *r, uint64_t count); /* Of every tensor. */
int rig_update(rig *r, uint64_t step);     /* Of every tensor that has optimizer state. */
int rig_fetch(rig *r);                     /* Of every tensor. */
int rig_wait(rig *r);

/* Write new values to the place of `array` and to the model. pre: the pipeline is idle. */
void rig_overwrite(rig *r, size_t tensor, int array);

void rig_check_places(rig *r);
void rig_check_fetched(const rig *r);
void rig_check_sums(const rig *r);

#endif
