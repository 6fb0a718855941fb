/* The objects that most tests need before they can start. */
#ifndef TESTS_MACHINE_H
#define TESTS_MACHINE_H

#include "fastoffload.h"

fo_workers *start_workers(unsigned count);
fo_pool *make_pool(size_t nbytes);
fo_device *open_device(int ordinal);

/* Call `test` with each swap back end that works here. */
#define RUN_ON_EACH_BACKEND(test) (fprintf(stderr, "%s\n", #test), for_each_backend(test))
void for_each_backend(void (*test)(fo_io_backend backend));
bool have_io_uring(void); /* Reports a skip if not. */

#endif
