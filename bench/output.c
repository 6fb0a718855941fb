/* One description of a row serves both the table and the JSON, so the two cannot disagree. */
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

#define PROGRAM "fastoffload bench"
#define TEXT_WIDTH 17
#define NUMBER_WIDTH 8

/* ---- Messages ------------------------------------------------------------------------------- */

bench_size_text bench_size(uint64_t nbytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)nbytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < BENCH_COUNT(units); unit++)
        value /= 1024;
    bench_size_text size;
    snprintf(size.text, sizeof size.text, "%.4g %s", value, units[unit]);
    return size;
}

void bench_print_error(int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fputs(PROGRAM ": error: ", stderr);
    vfprintf(stderr, format, args);
    fputs(status == BENCH_BAD_INPUT ? "\nRun '" PROGRAM " --help' for usage.\n" : "\n", stderr);
    va_end(args);
}

static void add_fallback(bench_run *run, const char *text, size_t length)
{
    char *line = run->fallbacks;
    for (; *line; line += strcspn(line, "\n") + 1)
        if (strncmp(line, text, length) == 0 && line[length] == '\n')
            return;
    fprintf(stderr, PROGRAM ": note: %.*s\n", (int)length, text);
    size_t room = sizeof run->fallbacks - (size_t)(line - run->fallbacks);
    if (length + 2 <= room)
        snprintf(line, room, "%.*s\n", (int)length, text);
}

static void add_fallbacks(bench_run *run, const char *lines)
{
    for (size_t start = 0, end = strlen(lines); start < end;) {
        size_t length = strcspn(lines + start, "\n");
        if (length > 0)
            add_fallback(run, lines + start, length);
        start += length + 1;
    }
}

void bench_fallback(bench_run *run, const char *format, ...)
{
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    add_fallbacks(run, text);
}

void bench_take_fallbacks(bench_run *run, fo_report *report)
{
    add_fallbacks(run, report->fallbacks);
    report->fallbacks[0] = '\0';
}

/* ---- JSON ----------------------------------------------------------------------------------- */

/* The length of the UTF-8 sequence that starts `text`, or 0 if it is malformed. */
static size_t utf8_length(const unsigned char *text, size_t room)
{
    unsigned lead = text[0];
    if (lead < 0x80)
        return 1;
    size_t length = 2 + (size_t)(lead >= 0xE0) + (size_t)(lead >= 0xF0);
    if (lead < 0xC2 || lead > 0xF4 || length > room)
        return 0;
    uint32_t code = lead & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0U) != 0x80)
            return 0;
        code = code << 6U | (text[i] & 0x3FU);
    }
    static const uint32_t smallest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code < smallest[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

/* Messages quote paths, which may hold any bytes, while JSON must be UTF-8. */
static void write_string(FILE *file, const char *text, size_t nbytes)
{
    const unsigned char *bytes = (const unsigned char *)text;
    fputc('"', file);
    for (size_t i = 0; i < nbytes;) {
        size_t length = utf8_length(bytes + i, nbytes - i);
        if (length == 0)
            fputs("\\ufffd", file);
        else if (bytes[i] < ' ' || bytes[i] == '"' || bytes[i] == '\\')
            fprintf(file, "\\u%04x", bytes[i]);
        else
            fwrite(bytes + i, 1, length, file);
        i += length ? length : 1;
    }
    fputc('"', file);
}

static void write_object(FILE *file, const bench_field *fields, size_t count)
{
    fputc('{', file);
    for (size_t i = 0; i < count; i++) {
        const bench_field *field = &fields[i];
        fprintf(file, "%s\"%s\": ", i ? ", " : "", field->key);
        if (field->kind == BENCH_TEXT)
            write_string(file, field->text, strlen(field->text));
        else if (field->kind == BENCH_FLAG)
            fputs(field->number != 0 ? "true" : "false", file);
        else if (!isfinite(field->number))
            fputs("null", file);
        else
            fprintf(file, field->kind == BENCH_INTEGER ? "%.0f" : "%.6g", field->number);
    }
    fputc('}', file);
}

static void print_json(const bench_run *run)
{
    const bench_machine *machine = &run->machine;
    const bench_field fields[] = {
        {"cpu", NULL, BENCH_TEXT, machine->cpu, 0},
        {"isa", NULL, BENCH_TEXT, fo_isa_name(fo_isa_best()), 0},
        {"cpus", NULL, BENCH_INTEGER, NULL, fo_topology_cpu_count(&machine->topology)},
        {"threads", NULL, BENCH_INTEGER, NULL, fo_workers_count(run->workers)},
        {"nodes", NULL, BENCH_INTEGER, NULL, machine->topology.node_count},
        {"cache_nbytes", NULL, BENCH_INTEGER, NULL, (double)machine->cache_nbytes},
        {"total_nbytes", NULL, BENCH_INTEGER, NULL, (double)machine->limits.total_nbytes},
        {"available_nbytes", NULL, BENCH_INTEGER, NULL, (double)machine->limits.available_nbytes},
        {"kernel", NULL, BENCH_TEXT, machine->kernel, 0},
    };
    fputs("{\n  \"machine\": ", stdout);
    write_object(stdout, fields, BENCH_COUNT(fields));
    printf(",\n  \"results\": [%s\n  ],\n  \"fallbacks\": [", run->rows_text);
    for (const char *line = run->fallbacks; *line; line += strcspn(line, "\n") + 1) {
        fputs(line == run->fallbacks ? "\n    " : ",\n    ", stdout);
        write_string(stdout, line, strcspn(line, "\n"));
    }
    fputs(run->fallbacks[0] ? "\n  ]\n}\n" : "]\n}\n", stdout);
}

/* ---- Tables --------------------------------------------------------------------------------- */

static void print_machine(const bench_run *run)
{
    const bench_machine *machine = &run->machine;
    printf("CPU     %s (%s), %u usable, %u in use\n", machine->cpu, fo_isa_name(fo_isa_best()),
           fo_topology_cpu_count(&machine->topology), fo_workers_count(run->workers));
    printf("Memory  %s, %s available, %u NUMA node%s",
           bench_size(machine->limits.total_nbytes).text,
           bench_size(machine->limits.available_nbytes).text, machine->topology.node_count,
           machine->topology.node_count == 1 ? "" : "s");
    if (machine->cache_nbytes > 0)
        printf(", %s last-level cache", bench_size(machine->cache_nbytes).text);
    printf("\nKernel  %s\n", machine->kernel);
    fflush(stdout);
}

static void print_line(const bench_field *fields, size_t count, bool headings)
{
    while (count > 0 && !fields[count - 1].heading)
        count--;
    for (size_t i = 0; i < count; i++) {
        const bench_field *field = &fields[i];
        if (!field->heading)
            continue;
        int width = (int)bench_max(strlen(field->heading), NUMBER_WIDTH);
        if (field->kind == BENCH_TEXT)
            printf("  %-*s", i + 1 < count ? TEXT_WIDTH : 0,
                   headings ? field->heading : field->text);
        else if (headings)
            printf("  %*s", width, field->heading);
        else
            printf("  %*.*f", width, field->kind == BENCH_REAL ? 2 : 0, field->number);
    }
    putchar('\n');
    fflush(stdout);
}

/* ---- Either --------------------------------------------------------------------------------- */

int bench_output_begin(bench_run *run)
{
    if (!run->options.json) {
        print_machine(run);
        return BENCH_OK;
    }
    run->rows = open_memstream(&run->rows_text, &run->rows_nbytes);
    return run->rows ? BENCH_OK : BENCH_FAIL(BENCH_FAILED, "out of memory; free some and retry");
}

void bench_output_title(bench_run *run, const char *format, ...)
{
    if (run->options.json)
        return;
    va_list args;
    va_start(args, format);
    putchar('\n');
    vprintf(format, args);
    putchar('\n');
    va_end(args);
    fflush(stdout);
    run->needs_headings = true;
}

void bench_output_row(bench_run *run, const bench_field *fields, size_t count)
{
    if (run->options.json) {
        fputs(run->row_count++ ? ",\n    " : "\n    ", run->rows);
        write_object(run->rows, fields, count);
        return;
    }
    if (run->needs_headings)
        print_line(fields, count, true);
    run->needs_headings = false;
    print_line(fields, count, false);
}

int bench_output_end(bench_run *run, int status)
{
    if (!run->options.json)
        return status;
    bool truncated = ferror(run->rows) != 0;
    if ((fclose(run->rows) != 0 || truncated) && status == BENCH_OK)
        status = BENCH_FAIL(BENCH_FAILED, "out of memory; free some and retry");
    if (status == BENCH_OK)
        print_json(run);
    free(run->rows_text);
    return status;
}
