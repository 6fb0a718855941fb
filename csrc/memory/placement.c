/* Where memory and threads go: pure functions of a topology. */
#include <string.h>

#include "base/util.h"
#include "memory/topology.h"

static unsigned node_cpu_count(const fo_node *node)
{
    unsigned count = 0;
    for (size_t i = 0; i < FO_COUNT_OF(node->cpus); i++)
        count += (unsigned)__builtin_popcountll(node->cpus[i]);
    return count;
}

unsigned fo_topology_cpu_count(const fo_topology *topology)
{
    unsigned count = 0;
    for (unsigned i = 0; i < topology->node_count; i++)
        count += node_cpu_count(&topology->nodes[i]);
    if (topology->cpu_quota)
        count = (unsigned)fo_min(count, topology->cpu_quota);
    return count ? count : 1;
}

int fo_topology_index(const fo_topology *topology, int id)
{
    for (unsigned i = 0; i < topology->node_count; i++)
        if (topology->nodes[i].id == id)
            return (int)i;
    return -1;
}

int fo_topology_place(fo_topology *topology, int near_node, uint64_t nbytes)
{
    int near = fo_topology_index(topology, near_node);
    fo_node *emptiest = &topology->nodes[0];
    fo_node *nearest = NULL;
    unsigned least = UINT32_MAX;
    for (unsigned i = 0; i < topology->node_count; i++) {
        fo_node *node = &topology->nodes[i];
        if (node->free_nbytes > emptiest->free_nbytes)
            emptiest = node;
        if (near < 0 || node->free_nbytes < nbytes)
            continue;
        unsigned distance = (int)i == near ? 0 : 1U + topology->nodes[near].distance[i];
        if (distance < least) {
            least = distance;
            nearest = node;
        }
    }
    fo_node *chosen = nearest ? nearest : emptiest;
    chosen->free_nbytes -= fo_min(chosen->free_nbytes, nbytes);
    return chosen->id;
}

void fo_topology_share_threads(const fo_topology *topology, unsigned count,
                               unsigned shares[FO_MAX_NODES])
{
    memset(shares, 0, FO_MAX_NODES * sizeof *shares);
    while (count--) { /* Each thread goes where it has the most CPUs to itself. */
        unsigned best = 0;
        for (unsigned i = 1; i < topology->node_count; i++)
            if (node_cpu_count(&topology->nodes[i]) * (shares[best] + 1) >
                node_cpu_count(&topology->nodes[best]) * (shares[i] + 1))
                best = i;
        shares[best]++;
    }
}
