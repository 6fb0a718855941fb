/* The standalone benchmarks, as one entry point for the program and for `fastoffload bench`. */
#ifndef FASTOFFLOAD_BENCH_H
#define FASTOFFLOAD_BENCH_H

/* Run the command line in `argv`, whose first element is the program's name. Results go to stdout
 * and errors to stderr, both flushed. It never exits, keeps no state and leaves `argv` as it is.
 * Returns an exit status: 0, 1 if a benchmark could not run, or 2 for bad input. */
int fo_bench_main(int argc, char **argv);

#endif
