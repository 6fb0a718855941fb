/* The arithmetic, as one table of kernels per instruction set. */
#ifndef FO_KERNELS_KERNELS_H
#define FO_KERNELS_KERNELS_H

#include <fenv.h>

#include "kernels/launch.h"

/* By value, so that stores cannot alias the argument. */
typedef double (*fo_kernel)(fo_task task);

extern const fo_kernel fo_kernels_portable[], fo_kernels_avx2[], fo_kernels_avx512[];

int fo_kernels_select(const fo_kernel **out, fo_isa isa, fo_report *report);
const fo_kernel *fo_best_kernels(void);

/* The same kernels for a GPU, and the name of each in that text. NULL past the last. */
extern const char fo_kernels_ptx[] __attribute__((visibility("hidden")));
const char *fo_kernel_name(unsigned kernel);
#define FO_MAX_KERNELS 32

/* pre: `launch` has room, and `task` has elements. */
void fo_launch_add(fo_launch *launch, unsigned kernel, const fo_task *task, double *sums);
/* What the GPU would do, on this thread. */
void fo_launch_on_cpu(unsigned kernel, const fo_launch *launch);

/* The kernel that puts a gradient into a sum of `count` others. */
unsigned fo_sum_kernel(fo_dtype dtype, uint64_t count);

bool fo_rule_is_known(const fo_rule *rule);
unsigned fo_rule_kernel(const fo_rule *rule);
int fo_coef_make(fo_coef *out, const fo_rule *rule, const fo_step *step, fo_report *report);

/* Of `count` elements of `array`. 0 where `dtype` and `rule`, which may be NULL, have no such. */
uint64_t fo_array_nbytes(fo_dtype dtype, const fo_rule *rule, size_t array, uint64_t count);
/* Whether an update by `rule` cannot do without `array`. */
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
