#ifndef FO_MEMORY_POOL_H
#define FO_MEMORY_POOL_H

#include "fastoffload.h"

struct fo_pool {
    char *base;
    size_t nbytes;
    int node;
};

#endif
