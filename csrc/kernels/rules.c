/* The table of rules, and the sizes of arrays that follow from it. */
#include "kernels/rules.h"

#include <errno.h>
#include <string.h>

#include "base/util.h"
#include "kernels/kernels.h"

#define ROW(name) {&name##_rule, name##_prepare},

static const struct {
    const fo_rule *rule;
    bool (*prepare)(float *coefficients, const fo_step *step, fo_report *report);
} rows[] = {FO_RULES(ROW)};

const fo_rule *fo_rule_at(size_t index)
{
    return index < FO_COUNT_OF(rows) ? rows[index].rule : NULL;
}

const fo_rule *fo_rule_named(const char *name)
{
    size_t i = 0;
    while (i < FO_COUNT_OF(rows) && strcmp(rows[i].rule->name, name) != 0)
        i++;
    return fo_rule_at(i);
}

static size_t row_of(const fo_rule *rule)
{
    size_t i = 0;
    while (i < FO_COUNT_OF(rows) && rows[i].rule != rule)
        i++;
    return i;
}

bool fo_rule_is_known(const fo_rule *rule)
{
    return row_of(rule) < FO_COUNT_OF(rows);
}

unsigned fo_rule_kernel(const fo_rule *rule)
{
    return FO_KERNEL_RULES + (unsigned)row_of(rule);
}

int fo_coef_make(fo_coef *out, const fo_rule *rule, const fo_step *step, fo_report *report)
{
    size_t row = row_of(rule);
    if (row == FO_COUNT_OF(rows))
        return fo_fail(report, -EINVAL, "the rule is unknown: take one from fo_rule_named()");
    if (step->step == 0)
        return fo_fail(report, -EINVAL, "step=0: steps count from 1");
    *out = (fo_coef){.grad_scale = (float)step->grad_scale, .step = (uint32_t)step->step};
    return rows[row].prepare(out->of, step, report) ? 0 : -EINVAL;
}

int fo_rule_check(const fo_rule *rule, const fo_step *step, fo_report *report)
{
    fo_coef unused;
    return fo_coef_make(&unused, rule, step, report);
}

#define NAME(name) "fo_run_" #name,

const char *fo_kernel_name(unsigned kernel)
{
    static const char *const names[FO_MAX_KERNELS] = {FO_KERNELS(NAME) NULL};
    return kernel < FO_MAX_KERNELS ? names[kernel] : NULL;
}

uint64_t fo_array_nbytes(fo_dtype dtype, const fo_rule *rule, size_t array, uint64_t count)
{
    if (array == FO_WEIGHT || array == FO_GRAD)
        return count * fo_dtype_size(dtype);
    if (array < FO_STATE)
        return fo_dtype_is_split(dtype) ? count * sizeof(int16_t) : 0;
    const fo_state *state = rule ? &rule->state[array - FO_STATE] : NULL;
    return state && state->name ? fo_div_up(count, state->item_count) * state->item_nbytes : 0;
}

bool fo_update_needs(fo_dtype dtype, const fo_rule *rule, size_t array)
{
    return array != FO_LOW && array != FO_CARRY && fo_array_nbytes(dtype, rule, array, 1) > 0;
}

uint64_t fo_plain_sum_limit(fo_dtype dtype)
{
    if (!fo_dtype_is_split(dtype))
        return 0;
    return dtype == FO_BF16 ? 8 : 64;
}

unsigned fo_sum_kernel(fo_dtype dtype, uint64_t count)
{
    uint64_t limit = fo_plain_sum_limit(dtype);
    if (count == 0)
        return FO_KERNEL_REPLACE;
    if (limit == 0 || count < limit)
        return FO_KERNEL_ADD;
    return count == limit ? FO_KERNEL_START_CARRY : FO_KERNEL_CARRY;
}
