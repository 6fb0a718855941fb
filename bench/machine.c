/* Names for the hardware. They only label the figures, so a missing one is never an error. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

#include "common.h"

#define LINE_NBYTES 1024

/* Read the first line of `path` that contains `needle`, without its trailing blanks. */
static bool find_line(const char *path, const char *needle, char line[LINE_NBYTES])
{
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool found = false;
    while (!found && fgets(line, LINE_NBYTES, file))
        found = strstr(line, needle) != NULL;
    fclose(file);
    if (found)
        for (size_t end = strlen(line); end > 0 && strchr(" \n", line[end - 1]); end--)
            line[end - 1] = '\0';
    return found;
}

static uint64_t largest_cache_nbytes(void)
{
    uint64_t largest = 0;
    for (unsigned index = 0;; index++) {
        char path[64];
        char line[LINE_NBYTES];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%u/size", index);
        if (!find_line(path, "K", line))
            return largest;
        largest = bench_max(largest, strtoull(line, NULL, 10) << 10U);
    }
}

int bench_machine_detect(bench_machine *machine, fo_report *report)
{
    struct utsname system = {0};
    uname(&system);
    snprintf(machine->kernel, sizeof machine->kernel, "%.32s %s", system.sysname, system.release);

    char line[LINE_NBYTES];
    const char *model = find_line("/proc/cpuinfo", "model name", line) ? strstr(line, ": ") : NULL;
    snprintf(machine->cpu, sizeof machine->cpu, "%.127s", model ? model + 2 : system.machine);
    machine->cache_nbytes = largest_cache_nbytes();

    int rc = fo_limits_read(&machine->limits, NULL, report);
    return rc < 0 ? rc : fo_topology_detect(&machine->topology, report);
}

static bool find_drive_model(dev_t device, char model[LINE_NBYTES])
{
    static const char *const places[] = {".", ".."}; /* A partition's drive is its parent. */
    for (size_t i = 0; i < BENCH_COUNT(places); i++) {
        char path[96];
        snprintf(path, sizeof path, "/sys/dev/block/%u:%u/%s/device/model", major(device),
                 minor(device), places[i]);
        if (find_line(path, "", model))
            return true;
    }
    return false;
}

void bench_disk_describe(const char *dir, char *text, size_t capacity)
{
    snprintf(text, capacity, "unknown drive");
    struct stat info;
    if (stat(dir, &info) != 0)
        return;

    char number[32];
    char line[LINE_NBYTES];
    snprintf(number, sizeof number, " %u:%u ", major(info.st_dev), minor(info.st_dev));
    const char *tail = find_line("/proc/self/mountinfo", number, line) ? strstr(line, " - ") : NULL;
    char type[32];
    char source[64];
    if (!tail || sscanf(tail, " - %31s %63s", type, source) != 2)
        return;
    if (find_drive_model(info.st_dev, line))
        snprintf(text, capacity, "%s on %s, %.64s", type, source, line);
    else
        snprintf(text, capacity, "%s on %s", type, source);
}
