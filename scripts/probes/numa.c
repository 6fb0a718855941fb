/* Compiles and links only where libnuma can be used. Shared by setup.py and the Makefile. */
#include <numa.h>
#include <numaif.h>

int main(void)
{
    return numa_available();
}
