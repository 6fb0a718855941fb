/* Lion (Chen et al., 2023), with an fp32 momentum; see rules.h. */
#ifndef FO_KERNELS_RULE_LION_H
#define FO_KERNELS_RULE_LION_H

#include "base/report.h"
#include "kernels/task.h"

static const fo_rule lion_rule = {
    .name = "lion",
    .settings = {"lr", "beta1", "beta2", "weight_decay"},
    .state = {{"exp_avg", "float32", 4, 1}},
};

enum { LION_LR, LION_DECAY, LION_BETA1, LION_GAIN1, LION_BETA2, LION_GAIN2 };

static inline bool lion_prepare(float *c, const fo_step *step, fo_report *report)
{
    const double *given = step->settings;
    double lr = given[0], beta1 = given[1], beta2 = given[2];
    if (!(beta1 >= 0 && beta1 <= 1 && beta2 >= 0 && beta2 <= 1))
        return fo_fail(report, false, "betas=(%g, %g): each must be from 0 to 1", beta1, beta2);
    c[LION_LR] = (float)lr;
    c[LION_DECAY] = (float)(1 - lr * given[3]);
    c[LION_BETA1] = (float)beta1;
    c[LION_GAIN1] = (float)(1 - beta1);
    c[LION_BETA2] = (float)beta2;
    c[LION_GAIN2] = (float)(1 - beta2);
    return true;
}

#ifdef LANES
#include "kernels/format_float.h"

INLINE void lion_update(fo_dtype dtype, const fo_task *t, size_t start, vf *p)
{
    const float *c = t->coef.of;
    for (size_t k = 0, i = start; k < LINE_VECTORS; k++, i += LANES) {
        vf g = load(dtype, t->arrays[FO_GRAD], i) * t->coef.grad_scale;
        vf m = load(FO_FP32, t->arrays[FO_STATE], i);
        vf blend = m * c[LION_BETA1] + g * c[LION_GAIN1];
        vi sign = (blend < 0) - (blend > 0); /* A true comparison is -1. */
        p[k] = p[k] * c[LION_DECAY] - CONVERT(sign, vf) * c[LION_LR];
        store(FO_FP32, t->arrays[FO_STATE], i, m * c[LION_BETA2] + g * c[LION_GAIN2]);
    }
}
#endif

#endif
