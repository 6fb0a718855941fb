/* The list of update rules. Each has a header, which defines
 *   NAME_rule     its fo_rule: the names of its settings, and its state arrays;
 *   NAME_prepare  which checks the settings and makes the coefficients of a step;
 *   NAME_update   where LANES is defined, the arithmetic on one unit of elements.
 *
 * NAME_update gets the unit's master weights in `p` and leaves the new ones there. A unit has
 * LINE_COUNT elements. If some state is kept by the block, it has BLOCK_COUNT, and `p` is unzipped.
 * Loops, tails, prefetching and how the weight is stored are no concern of a rule. */
#ifndef FO_KERNELS_RULES_H
#define FO_KERNELS_RULES_H

#include "kernels/rule_adam.h"
#include "kernels/rule_adam_4bit.h"
#include "kernels/rule_adam_8bit.h"
#include "kernels/rule_lion.h"
#include "kernels/rule_sgd.h"

#define FO_RULES(X) X(adam) X(adam_8bit) X(adam_4bit) X(sgd) X(sgd_momentum) X(lion)

/* Every kernel, in the order of their numbers. */
#define FO_KERNELS(X)                                                                              \
    X(measure) X(replace) X(add) X(start_carry) X(carry) X(split) X(join) FO_RULES(X)

#endif
