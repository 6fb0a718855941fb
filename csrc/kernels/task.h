/* What a kernel is given, on the CPU and on the GPU. It needs no C library. */
#ifndef FO_KERNELS_TASK_H
#define FO_KERNELS_TASK_H

#include "fastoffload.h"

/* The first five leave a gradient and return its sum of squares. */
enum {
    FO_KERNEL_MEASURE,
    FO_KERNEL_REPLACE,
    FO_KERNEL_ADD,
    FO_KERNEL_START_CARRY, /* Adds to a split sum whose carry is taken as zero. */
    FO_KERNEL_CARRY,
    FO_KERNEL_SPLIT,
    FO_KERNEL_JOIN,
    FO_KERNEL_RULES /* One for each rule from here on, in the order of rules.h. */
};

static inline bool fo_kernel_sums(unsigned kernel)
{
    return kernel <= FO_KERNEL_CARRY;
}

/* The squares of a chunk go to this many sums in turn, which are then added in their order. */
#define FO_SUM_COUNT 32

/* Two arrays that belong to no tensor take the numbers of those that their kernels do not use. */
enum { FO_ADDEND = FO_WEIGHT, FO_MASTER = FO_GRAD };

/* An fo_step, worked out in double precision and rounded once, as PyTorch does. */
typedef struct fo_coef {
    float grad_scale;
    uint32_t step;
    float of[8]; /* Each rule numbers its own. */
} fo_coef;

/* `count` elements of each array, at any alignment. */
typedef struct fo_task {
    void *arrays[FO_ARRAY_COUNT];
    uint64_t count;
    uint64_t first_index; /* In the whole tensor. With the step, it seeds random rounding. */
    fo_dtype dtype;
    fo_coef coef; /* For a rule. */
} fo_task;

static inline size_t fo_dtype_size(fo_dtype dtype)
{
    if (dtype == FO_BYTES)
        return 1;
    return dtype == FO_FP32 ? 4 : 2;
}

static inline bool fo_dtype_is_split(fo_dtype dtype)
{
    return dtype == FO_FP16 || dtype == FO_BF16;
}

#endif
