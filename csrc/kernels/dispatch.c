/* Choosing kernels at run time, so that one build serves every CPU. */
#include <errno.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/report.h"
#include "kernels/kernels.h"

#ifdef __x86_64__
static bool has_f16c;

/* Asked once, since a hypervisor traps CPUID. Older compilers have no built-in test for it. */
__attribute__((constructor)) static void detect_f16c(void)
{
    unsigned registers[4] = {0};
    __get_cpuid(1, &registers[0], &registers[1], &registers[2], &registers[3]);
    has_f16c = registers[2] & bit_F16C;
}
#endif

/* __builtin_cpu_supports also checks that the kernel saves the wide registers. */
static const fo_kernel *kernels_of(fo_isa isa)
{
#ifdef __x86_64__
    if (isa == FO_ISA_AVX512 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"))
        return fo_kernels_avx512;
    if (isa == FO_ISA_AVX2 && __builtin_cpu_supports("avx2") && has_f16c)
        return fo_kernels_avx2;
#endif
    return isa == FO_ISA_PORTABLE ? fo_kernels_portable : NULL;
}

bool fo_isa_supported(fo_isa isa)
{
    return isa == FO_ISA_AUTO || kernels_of(isa);
}

fo_isa fo_isa_best(void)
{
    if (kernels_of(FO_ISA_AVX512))
        return FO_ISA_AVX512;
    return kernels_of(FO_ISA_AVX2) ? FO_ISA_AVX2 : FO_ISA_PORTABLE;
}

const char *fo_isa_name(fo_isa isa)
{
    static const char *const names[] = {"auto", "portable", "avx2", "avx512"};
    return (unsigned)isa <= FO_ISA_AVX512 ? names[isa] : "unknown";
}

int fo_kernels_select(const fo_kernel **out, fo_isa isa, fo_report *report)
{
    const fo_kernel *kernels = kernels_of(isa == FO_ISA_AUTO ? fo_isa_best() : isa);
    if (!kernels)
        return fo_fail(report, -ENOTSUP, "isa='%s' cannot run on this CPU; use 'auto' or '%s'",
                       fo_isa_name(isa), fo_isa_name(fo_isa_best()));
    *out = kernels;
    return 0;
}

const fo_kernel *fo_best_kernels(void)
{
    return kernels_of(fo_isa_best());
}

static void convert(unsigned kernel, fo_dtype dtype, void *master, void *weight, void *low,
                    size_t count)
{
    fo_task task = {.arrays = {[FO_WEIGHT] = weight, [FO_LOW] = low, [FO_MASTER] = master},
                    .count = count,
                    .dtype = dtype};
    FO_IN_DEFAULT_FENV(fo_best_kernels()[kernel](task));
}

void fo_master_split(fo_dtype dtype, const float *master, void *weight, int16_t *low, size_t count)
{
    convert(FO_KERNEL_SPLIT, dtype, (void *)master, weight, low, count);
}

void fo_master_join(fo_dtype dtype, const void *weight, const int16_t *low, float *master,
                    size_t count)
{
    convert(FO_KERNEL_JOIN, dtype, master, (void *)weight, (void *)low, count);
}
