/* Assertions for the C tests. The first failure ends the program. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* _exit, because other threads may still be running. */
#define CHECK_THAT(condition, ...)                                                                 \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n    ", __FILE__, __LINE__, #condition);            \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

#define CHECK(condition) CHECK_THAT(condition, "in %s", __func__)

#define CHECK_EQUAL(actual, expected)                                                              \
    do {                                                                                           \
        long long got = (long long)(actual);                                                       \
        long long wanted = (long long)(expected);                                                  \
        CHECK_THAT(got == wanted, "%s is %lld, not %lld", #actual, got, wanted);                   \
    } while (0)

#define CHECK_OK(call) CHECK_EQUAL(call, 0)
#define CHECK_MENTIONS(text, part) CHECK_THAT(strstr(text, part), "the text is \"%s\"", text)

/* The name comes first, so that the last line of a hung program's output is the test that hung. */
#define RUN(test) (fprintf(stderr, "%s\n", #test), (test)())

/* pytest shows these lines as the reason for a skip. */
#define REPORT_SKIP(reason) fprintf(stderr, "skipped: %s\n", reason)

#endif
