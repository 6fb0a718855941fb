/* The arithmetic, as one table of kernels per instruction set. */
#ifndef FO_ADAM_KERNELS_H
#define FO_ADAM_KERNELS_H

#include <fenv.h>

#include "fastoffload.h"

/* An fo_adam, worked out in double precision and rounded once, as PyTorch does. */
typedef struct fo_adam_coef {
    float grad_scale, l2, decay, one_minus_beta1, beta2, one_minus_beta2;
    float inv_sqrt_bias2, eps, step_size;
    uint32_t step; /* Seeds the rounding of 8-bit moments. */
} fo_adam_coef;

typedef struct fo_kernels {
    /* By value, so that stores cannot alias the arguments. */
    void (*adam)(fo_adam_coef coef, fo_adam_span span);
    /* `grad` += `addend`, unless that is NULL. Returns the sum of squares of the result. */
    double (*accumulate)(fo_dtype dtype, void *grad, const void *addend, size_t count);
    void (*split)(fo_dtype dtype, const float *master, void *weight, int16_t *low, size_t count);
    void (*join)(fo_dtype dtype, const void *weight, const int16_t *low, float *master,
                 size_t count);
} fo_kernels;

extern const fo_kernels fo_kernels_portable, fo_kernels_avx2, fo_kernels_avx512;

int fo_kernels_select(const fo_kernels **out, fo_isa isa, fo_report *report);
int fo_adam_coef_make(fo_adam_coef *out, const fo_adam *adam, fo_report *report);

/* Run a kernel on a caller's thread, which unlike a worker may flush subnormals to zero. */
#define FO_IN_DEFAULT_FENV(call)                                                                   \
    do {                                                                                           \
        fenv_t callers;                                                                            \
        fegetenv(&callers);                                                                        \
        fesetenv(FE_DFL_ENV);                                                                      \
        call;                                                                                      \
        fesetenv(&callers);                                                                        \
    } while (0)

static inline size_t fo_dtype_size(fo_dtype dtype)
{
    if (dtype == FO_BYTES)
        return 1;
    return dtype == FO_FP32 ? 4 : 2;
}

#endif
