#include "base/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void fo_report_error(fo_report *report, const char *format, ...)
{
    if (!report)
        return;
    va_list args;
    va_start(args, format);
    (void)vsnprintf(report->error, sizeof report->error, format, args);
    va_end(args);
}

void fo_report_fallback(fo_report *report, const char *format, ...)
{
    if (!report)
        return;
    char line[sizeof report->fallbacks - 1];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(line, sizeof line, format, args);
    va_end(args);
    if (strstr(report->fallbacks, line))
        return;
    size_t used = strlen(report->fallbacks);
    (void)snprintf(report->fallbacks + used, sizeof report->fallbacks - used, "%s\n", line);
}
