/* An update of arrays in host memory, outside any pipeline. */
#include <errno.h>

#include "base/report.h"
#include "base/util.h"
#include "kernels/kernels.h"

typedef struct update {
    const fo_rule *rule;
    fo_kernel kernel;
    fo_task task;
    size_t piece_count; /* Elements per worker's call. */
} update;

static void update_piece(void *context, size_t index)
{
    const update *job = context;
    fo_task piece = job->task;
    size_t start = index * job->piece_count;
    piece.count = fo_min(job->piece_count, piece.count - start);
    piece.first_index += start;
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (piece.arrays[i])
            piece.arrays[i] =
                (char *)piece.arrays[i] + fo_array_nbytes(piece.dtype, job->rule, i, start);
    job->kernel(piece);
}

static bool is_whole(const fo_rule *rule, const fo_task *task)
{
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (fo_update_needs(task->dtype, rule, i) && !task->arrays[i])
            return false;
    return (unsigned)task->dtype < FO_BYTES;
}

int fo_update_in_ram(const fo_rule *rule, const fo_step *step, fo_task task, fo_isa isa,
                     fo_workers *workers, fo_report *report)
{
    enum { LEAST_PIECE_COUNT = 1 << 15 }; /* Below this, waking a worker costs more. */
    const fo_kernel *kernels = NULL;
    int rc = fo_kernels_select(&kernels, isa, report);
    if (rc == 0)
        rc = fo_coef_make(&task.coef, rule, step, report);
    if (rc < 0 || task.count == 0)
        return rc;
    if (!is_whole(rule, &task))
        return fo_fail(report, -EINVAL,
                       "an update needs an fp32, fp16 or bf16 weight, its gradient and all its "
                       "state");
    update job = {.rule = rule, .kernel = kernels[fo_rule_kernel(rule)], .task = task};
    if (!workers || task.count <= LEAST_PIECE_COUNT) {
        FO_IN_DEFAULT_FENV(job.kernel(task));
        return 0;
    }
    size_t share = fo_div_up(task.count, fo_workers_count(workers));
    job.piece_count = fo_min(fo_round_up(share, LEAST_PIECE_COUNT), FO_CHUNK_COUNT);
    fo_workers_run(workers, FO_ANY_NODE, update_piece, &job,
                   fo_div_up(task.count, job.piece_count));
    return 0;
}

int fo_adam_update(const fo_adam *adam, const fo_adam_span *span, fo_isa isa, fo_workers *workers,
                   fo_report *report)
{
    fo_step step = {
        {adam->lr, adam->beta1, adam->beta2, adam->eps, adam->weight_decay, adam->decoupled},
        adam->grad_scale,
        adam->step};
    bool packed = span->scales != NULL;
    fo_task task = {.arrays = {span->weight, span->low, (void *)span->grad, NULL,
                               packed ? (void *)span->exp_avg_8bit : span->exp_avg,
                               packed ? (void *)span->exp_avg_sq_8bit : span->exp_avg_sq,
                               span->scales},
                    .count = span->count,
                    .first_index = span->first_index,
                    .dtype = span->dtype};
    return fo_update_in_ram(fo_rule_named(packed ? "adam_8bit" : "adam"), &step, task, isa, workers,
                            report);
}
