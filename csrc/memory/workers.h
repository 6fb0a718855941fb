#ifndef FO_MEMORY_WORKERS_H
#define FO_MEMORY_WORKERS_H

#include "base/request.h"

/* A task's work is its `done` callback. It runs in FIFO order on `node`, as in fo_workers_run. */
void fo_workers_submit(fo_workers *workers, int node, fo_request *task);

#endif
