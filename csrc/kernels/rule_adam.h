/* torch.optim.Adam and AdamW, with fp32 moments; see rules.h. */
#ifndef FO_KERNELS_RULE_ADAM_H
#define FO_KERNELS_RULE_ADAM_H

#include "base/report.h"
#include "kernels/task.h"

#define ADAM_SETTINGS "lr", "beta1", "beta2", "eps", "weight_decay", "decoupled"

static const fo_rule adam_rule = {
    .name = "adam",
    .settings = {ADAM_SETTINGS},
    .state = {{"exp_avg", "float32", 4, 1}, {"exp_avg_sq", "float32", 4, 1}},
};

enum {
    ADAM_L2,
    ADAM_DECAY,
    ADAM_ONE_MINUS_BETA1,
    ADAM_BETA2,
    ADAM_ONE_MINUS_BETA2,
    ADAM_INV_SQRT_BIAS2,
    ADAM_EPS,
    ADAM_STEP_SIZE,
};

static inline bool adam_prepare(float *c, const fo_step *step, fo_report *report)
{
    const double *given = step->settings;
    double lr = given[0], beta1 = given[1], beta2 = given[2], weight_decay = given[4];
    bool decoupled = given[5] != 0;
    if (!(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1))
        return fo_fail(report, false, "betas=(%g, %g): each must be at least 0 and below 1", beta1,
                       beta2);
    double count = (double)step->step;
    c[ADAM_L2] = decoupled ? 0 : (float)weight_decay;
    c[ADAM_DECAY] = decoupled ? (float)(1 - lr * weight_decay) : 1;
    c[ADAM_ONE_MINUS_BETA1] = (float)(1 - beta1);
    c[ADAM_BETA2] = (float)beta2;
    c[ADAM_ONE_MINUS_BETA2] = (float)(1 - beta2);
    c[ADAM_INV_SQRT_BIAS2] = (float)(1 / __builtin_sqrt(1 - __builtin_pow(beta2, count)));
    c[ADAM_EPS] = (float)given[3];
    c[ADAM_STEP_SIZE] = (float)(lr / (1 - __builtin_pow(beta1, count)));
    return true;
}

#ifdef LANES
#include "kernels/format_float.h"

INLINE void adam_lanes(const fo_coef *coef, vf g, vf *p, vf *m, vf *v)
{
    const float *c = coef->of;
    g = g * coef->grad_scale;
    if (c[ADAM_L2] != 0)
        g = g + *p * c[ADAM_L2];
    *m = *m + (g - *m) * c[ADAM_ONE_MINUS_BETA1];
    *v = *v * c[ADAM_BETA2] + g * c[ADAM_ONE_MINUS_BETA2] * g;
    vf root = vec_sqrt(*v) * c[ADAM_INV_SQRT_BIAS2] + c[ADAM_EPS];
    *p = *p * c[ADAM_DECAY] - *m / root * c[ADAM_STEP_SIZE];
}

INLINE void adam_update(fo_dtype dtype, const fo_task *t, size_t start, vf *p)
{
    for (size_t k = 0, i = start; k < LINE_VECTORS; k++, i += LANES) {
        vf m = load(FO_FP32, t->arrays[FO_STATE], i);
        vf v = load(FO_FP32, t->arrays[FO_STATE + 1], i);
        adam_lanes(&t->coef, load(dtype, t->arrays[FO_GRAD], i), &p[k], &m, &v);
        store(FO_FP32, t->arrays[FO_STATE], i, m);
        store(FO_FP32, t->arrays[FO_STATE + 1], i, v);
    }
}
#endif

#endif
