#ifndef FO_MEMORY_WORKERS_H
#define FO_MEMORY_WORKERS_H

#include "base/request.h"

/* A task's work is its `done` callback. The tasks of one node start in FIFO order, on the workers
 * that fo_workers_run describes. */
void fo_workers_submit(fo_workers *workers, int node, fo_request *task);

/* The id of the node that worker `index` runs on. */
int fo_workers_node(const fo_workers *workers, unsigned index);

#endif
