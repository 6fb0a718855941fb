/* RAM and CPU limits. A scheduler such as Slurm sets them on an ancestor of the process's own
 * cgroup, so every level up to the mount point counts. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "memory/textfile.h"

typedef struct memory_files {
    const char *limits[2], *usage, *cache_keys[2], *inherited_key;
} memory_files;

static const memory_files v1_files = {{"memory.limit_in_bytes", NULL},
                                      "memory.usage_in_bytes",
                                      {"total_active_file", "total_inactive_file"},
                                      "hierarchical_memory_limit"};
static const memory_files v2_files = {
    {"memory.max", "memory.high"}, "memory.current", {"active_file", "inactive_file"}, NULL};

static void apply_memory(fo_limits *limits, const char *dir, const memory_files *files)
{
    uint64_t limit = UINT64_MAX;
    uint64_t held = 0;
    /* The only sign of an ancestor's limit where a container's mount hides that ancestor. */
    if (files->inherited_key)
        fo_text_number(dir, "memory.stat", files->inherited_key, &limit);
    fo_text_number(dir, files->usage, NULL, &held);
    for (size_t i = 0; i < 2; i++) {
        uint64_t value = 0;
        if (files->limits[i] && fo_text_number(dir, files->limits[i], NULL, &value))
            limit = fo_min(limit, value);
        if (fo_text_number(dir, "memory.stat", files->cache_keys[i], &value))
            held -= fo_min(held, value);
    }
    limits->total_nbytes = fo_min(limits->total_nbytes, limit);
    limits->available_nbytes = fo_min(limits->available_nbytes, limit - fo_min(limit, held));
}

static void apply_quota(fo_limits *limits, uint64_t quota, uint64_t period)
{
    if (!quota || !period)
        return;
    unsigned cpus = (unsigned)fo_min(fo_div_up(quota, period), FO_MAX_CPUS);
    if (!limits->cpu_quota || cpus < limits->cpu_quota)
        limits->cpu_quota = cpus;
}

/* Files of the other version, or of other controllers, are simply absent. */
static void apply_level(fo_limits *limits, const char *dir)
{
    apply_memory(limits, dir, &v1_files);
    apply_memory(limits, dir, &v2_files);

    uint64_t quota = 0;
    uint64_t period = 0;
    if (fo_text_number(dir, "cpu.cfs_quota_us", NULL, &quota))
        fo_text_number(dir, "cpu.cfs_period_us", NULL, &period);
    if (fo_text_number(dir, "cpu.max", NULL, &quota)) { /* It reads "QUOTA PERIOD". */
        char key[24];
        (void)snprintf(key, sizeof key, "%llu", (unsigned long long)quota);
        fo_text_number(dir, "cpu.max", key, &period);
    }
    apply_quota(limits, quota, period);
}

static bool lists(const char *comma_list, const char *item)
{
    size_t length = strlen(item);
    for (const char *at = comma_list; at; at = strchr(at, ',')) {
        at += *at == ',';
        if (strncmp(at, item, length) == 0 && (at[length] == ',' || at[length] == '\0'))
            return true;
    }
    return false;
}

/* Walk from cgroup `path` up to a mount that shows the hierarchy from `mount_root` down. */
static void apply_ancestors(fo_limits *limits, const char *root, const char *mount_root,
                            const char *mount_point, const char *path)
{
    size_t hidden = strcmp(mount_root, "/") == 0 ? 0 : strlen(mount_root);
    bool is_below = strncmp(path, mount_root, hidden) == 0 && path[hidden] == '/';
    path = is_below ? path + hidden : "";
    char dir[PATH_MAX];
    if (snprintf(dir, sizeof dir, "%s%s%s", root, mount_point, path) >= (int)sizeof dir)
        return;
    char *top = dir + strlen(root) + strlen(mount_point);
    for (;;) {
        apply_level(limits, dir);
        char *slash = strrchr(top, '/');
        if (!slash)
            return;
        *slash = '\0';
    }
}

/* mountinfo writes a space, and a backslash, as a backslash and three octal digits. */
static const char *unescape(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        if (in[0] == '\\' && strspn(in + 1, "01234567") >= 3) {
            *out++ = (char)((in[1] - '0') * 64 + (in[2] - '0') * 8 + (in[3] - '0'));
            in += 3;
        } else {
            *out++ = *in;
        }
    }
    *out = '\0';
    return text;
}

/* `controller` is NULL for the v2 hierarchy. */
static void apply_hierarchy(fo_limits *limits, const char *root, const char *controller,
                            const char *path)
{
    FILE *mounts = fo_text_open(root, "proc/self/mountinfo");
    if (!mounts)
        return;
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, mounts) > 0) {
        char mount_root[1024];
        char mount_point[1024];
        char type[32];
        char options[256];
        const char *tail = strstr(line, " - ");
        if (!tail || sscanf(line, "%*s %*s %*s %1023s %1023s", mount_root, mount_point) != 2 ||
            sscanf(tail, " - %31s %*s %255s", type, options) != 2)
            continue;
        if (controller ? strcmp(type, "cgroup") == 0 && lists(options, controller)
                       : strcmp(type, "cgroup2") == 0)
            apply_ancestors(limits, root, unescape(mount_root), unescape(mount_point), path);
    }
    free(line);
    (void)fclose(mounts);
}

static void apply_cgroups(fo_limits *limits, const char *root)
{
    FILE *groups = fo_text_open(root, "proc/self/cgroup");
    if (!groups)
        return;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) { /* "ID:CONTROLLERS:PATH" */
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path)
            continue;
        *path++ = '\0';
        path[strcspn(path, "\n")] = '\0';
        if (!*controllers)
            apply_hierarchy(limits, root, NULL, path);
        if (lists(controllers, "memory"))
            apply_hierarchy(limits, root, "memory", path);
        if (lists(controllers, "cpu"))
            apply_hierarchy(limits, root, "cpu", path);
    }
    (void)fclose(groups);
}

/* ZFS's cache shrinks under pressure as far as `c_min`, but MemAvailable counts it as used. */
static uint64_t zfs_reclaimable_nbytes(const char *root)
{
    FILE *stats = fo_text_open(root, "proc/spl/kstat/zfs/arcstats");
    if (!stats)
        return 0;
    uint64_t size = 0;
    uint64_t least = UINT64_MAX;
    char line[256];
    while (fgets(line, sizeof line, stats)) { /* "NAME TYPE VALUE" */
        char name[64];
        char value[32];
        if (sscanf(line, "%63s %*s %31s", name, value) != 2)
            continue;
        if (strcmp(name, "size") == 0)
            size = strtoull(value, NULL, 10);
        else if (strcmp(name, "c_min") == 0)
            least = strtoull(value, NULL, 10);
    }
    (void)fclose(stats);
    return size - fo_min(size, least);
}

int fo_limits_read(fo_limits *out, const char *root, fo_report *report)
{
    root = root ? root : "";
    uint64_t total_kib = 0;
    uint64_t available_kib = 0;
    errno = 0;
    if (!fo_text_number(root, "proc/meminfo", "MemTotal:", &total_kib) ||
        !fo_text_number(root, "proc/meminfo", "MemAvailable:", &available_kib)) {
        bool has_no_descriptor = errno == EMFILE;
        return fo_fail(report, has_no_descriptor ? -EMFILE : -ENOENT,
                       "cannot read MemTotal and MemAvailable from %s/proc/meminfo; %s", root,
                       has_no_descriptor ? "too many files are open, so raise `ulimit -n`"
                                         : "mount /proc");
    }
    fo_limits limits = {.total_nbytes = total_kib << 10, .available_nbytes = available_kib << 10};
    limits.available_nbytes +=
        fo_min(zfs_reclaimable_nbytes(root), (total_kib - fo_min(total_kib, available_kib)) << 10);
    apply_cgroups(&limits, root);
    *out = limits;
    return 0;
}
