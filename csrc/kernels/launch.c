/* The host's side of a launch, and the GPU's code as text. */
#include "base/util.h"
#include "kernels/kernels.h"

/* The path is from the root of the repository, where every build runs. */
__asm__(".pushsection .rodata\n"
        ".globl fo_kernels_ptx\n"
        ".hidden fo_kernels_ptx\n"
        "fo_kernels_ptx:\n"
        ".incbin \"csrc/kernels/gpu.ptx\"\n"
        ".byte 0\n"
        ".popsection\n");

void fo_launch_add(fo_launch *launch, unsigned kernel, const fo_task *task, double *sums)
{
    uint32_t at = launch->task_count++;
    uint64_t tiles =
        fo_div_up(task->count, fo_kernel_sums(kernel) ? FO_CHUNK_COUNT : FO_TILE_COUNT);
    launch->tile_ends[at] = (at ? launch->tile_ends[at - 1] : 0) + (uint32_t)tiles;
    launch->sums[at] = sums;
    launch->tasks[at] = *task;
}

static void run_by_chunk(fo_kernel run, const fo_task *task, double *sums)
{
    for (uint64_t start = 0; start < task->count; start += FO_CHUNK_COUNT) {
        fo_task chunk = *task;
        chunk.count = fo_min(task->count - start, FO_CHUNK_COUNT);
        for (size_t i = 0; i < FO_STATE; i++) /* A sum's arrays all have the gradient's size. */
            if (chunk.arrays[i])
                chunk.arrays[i] = (char *)chunk.arrays[i] + start * fo_dtype_size(task->dtype);
        sums[start / FO_CHUNK_COUNT] = run(chunk);
    }
}

void fo_launch_on_cpu(unsigned kernel, const fo_launch *launch)
{
    fo_kernel run = fo_best_kernels()[kernel];
    for (size_t i = 0; i < launch->task_count; i++) {
        if (fo_kernel_sums(kernel))
            FO_IN_DEFAULT_FENV(run_by_chunk(run, &launch->tasks[i], launch->sums[i]));
        else
            FO_IN_DEFAULT_FENV(run(launch->tasks[i]));
    }
}
