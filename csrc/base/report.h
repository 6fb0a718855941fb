/* Filling in an fo_report. */
#ifndef FO_BASE_REPORT_H
#define FO_BASE_REPORT_H

#include "fastoffload.h"

/* Set the error text and return `rc`, so that a failure is one statement. */
#define fo_fail(report, rc, ...) (fo_report_error((report), __VA_ARGS__), (rc))
/* For a small allocation. `what` is a literal format. */
#define fo_fail_no_memory(report, what, ...)                                                       \
    fo_fail(report, -ENOMEM,                                                                       \
            "out of memory for " what "; lower host_memory or raise `ulimit -v`", ##__VA_ARGS__)

__attribute__((format(printf, 2, 3))) void fo_report_error(fo_report *report, const char *format,
                                                           ...);

/* Append a line to the fallbacks, unless it is there already. */
__attribute__((format(printf, 2, 3))) void fo_report_fallback(fo_report *report, const char *format,
                                                              ...);

#endif
