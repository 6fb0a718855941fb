/* torch.optim.SGD, without a momentum buffer and with one; see rules.h. */
#ifndef FO_KERNELS_RULE_SGD_H
#define FO_KERNELS_RULE_SGD_H

#include "base/report.h"
#include "kernels/task.h"

#define SGD_SETTINGS "lr", "momentum", "dampening", "weight_decay", "nesterov"

static const fo_rule sgd_rule = {.name = "sgd", .settings = {SGD_SETTINGS}};

static const fo_rule sgd_momentum_rule = {
    .name = "sgd_momentum",
    .settings = {SGD_SETTINGS},
    .state = {{"momentum_buffer", "float32", 4, 1}},
};

enum { SGD_LR, SGD_L2, SGD_MOMENTUM, SGD_GAIN, SGD_NESTEROV };

/* The first step copies the gradient into the buffer, which holds zeros, and is not dampened. */
static inline bool sgd_momentum_prepare(float *c, const fo_step *step, fo_report *report)
{
    (void)report;
    const double *given = step->settings;
    c[SGD_LR] = (float)given[0];
    c[SGD_MOMENTUM] = (float)given[1];
    c[SGD_GAIN] = step->step == 1 ? 1 : (float)(1 - given[2]);
    c[SGD_L2] = (float)given[3];
    c[SGD_NESTEROV] = given[4] != 0 ? 1 : 0;
    return true;
}

static inline bool sgd_prepare(float *c, const fo_step *step, fo_report *report)
{
    if (step->settings[1] != 0)
        return fo_fail(report, false, "momentum=%g needs a buffer: use the rule sgd_momentum",
                       step->settings[1]);
    return sgd_momentum_prepare(c, step, report);
}

#ifdef LANES
#include "kernels/format_float.h"

INLINE vf sgd_gradient(fo_dtype dtype, const fo_task *t, size_t i, vf p)
{
    vf g = load(dtype, t->arrays[FO_GRAD], i) * t->coef.grad_scale;
    return t->coef.of[SGD_L2] != 0 ? g + p * t->coef.of[SGD_L2] : g;
}

INLINE void sgd_update(fo_dtype dtype, const fo_task *t, size_t start, vf *p)
{
    for (size_t k = 0, i = start; k < LINE_VECTORS; k++, i += LANES)
        p[k] = p[k] - sgd_gradient(dtype, t, i, p[k]) * t->coef.of[SGD_LR];
}

INLINE void sgd_momentum_update(fo_dtype dtype, const fo_task *t, size_t start, vf *p)
{
    const float *c = t->coef.of;
    if (c[SGD_MOMENTUM] == 0) { /* The buffer waits for a schedule to bring the momentum back. */
        sgd_update(dtype, t, start, p);
        return;
    }
    for (size_t k = 0, i = start; k < LINE_VECTORS; k++, i += LANES) {
        vf g = sgd_gradient(dtype, t, i, p[k]);
        vf buffer = load(FO_FP32, t->arrays[FO_STATE], i) * c[SGD_MOMENTUM] + g * c[SGD_GAIN];
        store(FO_FP32, t->arrays[FO_STATE], i, buffer);
        vf direction = c[SGD_NESTEROV] != 0 ? g + buffer * c[SGD_MOMENTUM] : buffer;
        p[k] = p[k] - direction * c[SGD_LR];
    }
}
#endif

#endif
