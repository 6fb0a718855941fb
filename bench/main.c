#include "bench.h"

int main(int argc, char **argv)
{
    return fo_bench_main(argc, argv);
}
