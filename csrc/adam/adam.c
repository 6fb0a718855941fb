/* Adam over arrays in host memory. */
#include <errno.h>
#include <math.h>

#include "adam/kernels.h"
#include "base/report.h"
#include "base/util.h"

int fo_adam_coef_make(fo_adam_coef *out, const fo_adam *adam, fo_report *report)
{
    if (adam->step == 0)
        return fo_fail(report, -EINVAL, "step=0: Adam's steps count from 1");
    if (!(adam->beta1 >= 0 && adam->beta1 < 1 && adam->beta2 >= 0 && adam->beta2 < 1))
        return fo_fail(report, -EINVAL, "betas=(%g, %g): each must be at least 0 and below 1",
                       adam->beta1, adam->beta2);
    double step = (double)adam->step;
    *out = (fo_adam_coef){
        .grad_scale = (float)adam->grad_scale,
        .l2 = adam->decoupled ? 0 : (float)adam->weight_decay,
        .decay = adam->decoupled ? (float)(1 - adam->lr * adam->weight_decay) : 1,
        .one_minus_beta1 = (float)(1 - adam->beta1),
        .beta2 = (float)adam->beta2,
        .one_minus_beta2 = (float)(1 - adam->beta2),
        .inv_sqrt_bias2 = (float)(1 / sqrt(1 - pow(adam->beta2, step))),
        .eps = (float)adam->eps,
        .step_size = (float)(adam->lr / (1 - pow(adam->beta1, step))),
        .step = (uint32_t)adam->step,
    };
    return 0;
}

typedef struct update {
    const fo_kernels *kernels;
    fo_adam_coef coef;
    fo_adam_span span;
    size_t piece_count; /* Elements per task. */
} update;

static void *advanced(const void *array, size_t count, size_t size)
{
    return array ? (char *)array + count * size : NULL;
}

static void update_piece(void *context, size_t index)
{
    const update *job = context;
    const fo_adam_span *span = &job->span;
    size_t start = index * job->piece_count;
    fo_adam_span piece = {
        .dtype = span->dtype,
        .count = fo_min(job->piece_count, span->count - start),
        .weight = advanced(span->weight, start, fo_dtype_size(span->dtype)),
        .low = advanced(span->low, start, sizeof(int16_t)),
        .exp_avg = advanced(span->exp_avg, start, sizeof(float)),
        .exp_avg_sq = advanced(span->exp_avg_sq, start, sizeof(float)),
        .grad = advanced(span->grad, start, fo_dtype_size(span->dtype)),
        .exp_avg_8bit = advanced(span->exp_avg_8bit, start, 1),
        .exp_avg_sq_8bit = advanced(span->exp_avg_sq_8bit, start, 1),
        .scales = advanced(span->scales, start / FO_SCALE_COUNT, sizeof(uint32_t)),
        .first_index = span->first_index + start,
    };
    job->kernels->adam(job->coef, piece);
}

int fo_adam_update(const fo_adam *adam, const fo_adam_span *span, fo_isa isa, fo_workers *workers,
                   fo_report *report)
{
    enum { LEAST_PIECE_COUNT = 1 << 15 }; /* Below this, waking a worker costs more. */
    update job = {.span = *span};
    int rc = fo_kernels_select(&job.kernels, isa, report);
    if (rc == 0)
        rc = fo_adam_coef_make(&job.coef, adam, report);
    if (rc < 0 || span->count == 0)
        return rc;
    bool has_moments = span->scales ? span->exp_avg_8bit && span->exp_avg_sq_8bit
                                    : span->exp_avg && span->exp_avg_sq;
    if ((unsigned)span->dtype > FO_BF16 || !span->weight || !span->grad || !has_moments ||
        (span->dtype != FO_FP32 && !span->low))
        return fo_fail(report, -EINVAL,
                       "Adam needs an fp32, fp16 or bf16 weight, its gradient, both moments and, "
                       "for 16 bits, the low half");
    if (!workers || span->count <= LEAST_PIECE_COUNT) {
        FO_IN_DEFAULT_FENV(job.kernels->adam(job.coef, *span));
        return 0;
    }
    size_t share = fo_div_up(span->count, fo_workers_count(workers));
    job.piece_count = fo_min(fo_round_up(share, LEAST_PIECE_COUNT), FO_CHUNK_COUNT);
    fo_workers_run(workers, FO_ANY_NODE, update_piece, &job,
                   fo_div_up(span->count, job.piece_count));
    return 0;
}
