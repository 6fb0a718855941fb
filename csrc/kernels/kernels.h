/* The arithmetic, as one table of kernels per instruction set. */
#ifndef FO_KERNELS_KERNELS_H
#define FO_KERNELS_KERNELS_H

#include <fenv.h>

#include "kernels/task.h"

/* By value, so that stores cannot alias the argument. */
typedef double (*fo_kernel)(fo_task task);

extern const fo_kernel fo_kernels_portable[], fo_kernels_avx2[], fo_kernels_avx512[];

int fo_kernels_select(const fo_kernel **out, fo_isa isa, fo_report *report);

/* The kernel that puts a gradient into a sum of `count` others. */
unsigned fo_sum_kernel(fo_dtype dtype, uint64_t count);

bool fo_rule_is_known(const fo_rule *rule);
unsigned fo_rule_kernel(const fo_rule *rule);
int fo_coef_make(fo_coef *out, const fo_rule *rule, const fo_step *step, fo_report *report);

/* Of `count` elements of `array`. 0 where `dtype` and `rule`, which may be NULL, have no such. */
uint64_t fo_array_nbytes(fo_dtype dtype, const fo_rule *rule, size_t array, uint64_t count);
/* Whether an update by `rule` reads `array`. */
bool fo_update_needs(fo_dtype dtype, const fo_rule *rule, size_t array);

/* As fo_adam_update(), for any rule. The coefficients in `task` are not read. */
int fo_update_in_ram(const fo_rule *rule, const fo_step *step, fo_task task, fo_isa isa,
                     fo_workers *workers, fo_report *report);

/* Run a kernel on a caller's thread, which unlike a worker may flush subnormals to zero. */
#define FO_IN_DEFAULT_FENV(call)                                                                   \
    do {                                                                                           \
        fenv_t callers;                                                                            \
        fegetenv(&callers);                                                                        \
        fesetenv(FE_DFL_ENV);                                                                      \
        call;                                                                                      \
        fesetenv(&callers);                                                                        \
    } while (0)

#endif
