#ifndef FO_MEMORY_TOPOLOGY_H
#define FO_MEMORY_TOPOLOGY_H

#include "fastoffload.h"

/* The position of node `id` in `topology->nodes`, or -1. */
int fo_topology_index(const fo_topology *topology, int id);

/* Share `count` threads among the nodes in proportion to their CPUs. `shares` is by position. */
void fo_topology_share_threads(const fo_topology *topology, unsigned count,
                               unsigned shares[FO_MAX_NODES]);

#endif
