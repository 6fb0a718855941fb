#include "scratch.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/util.h"
#include "check.h"

static char dirs[128][256];
static size_t dir_count;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void remove_all(void)
{
    for (size_t i = 0; i < dir_count; i++)
        nftw(dirs[i], remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_dir(void)
{
    CHECK(dir_count < FO_COUNT_OF(dirs));
    if (dir_count == 0)
        CHECK_OK(atexit(remove_all));
    const char *parent = getenv("TMPDIR");
    char *dir = dirs[dir_count++];
    snprintf(dir, sizeof dirs[0], "%s/fo-XXXXXX", parent ? parent : "/tmp");
    CHECK_THAT(mkdtemp(dir), "cannot make %s", dir);
    return dir;
}

void scratch_write(const char *dir, const char *path, const char *text)
{
    char full[PATH_MAX];
    snprintf(full, sizeof full, "%s/%s", dir, path);
    for (char *slash = full + strlen(dir); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        CHECK(mkdir(full, 0700) == 0 || errno == EEXIST);
        *slash = '/';
    }
    FILE *file = fopen(full, "we");
    CHECK_THAT(file, "cannot write %s", full);
    fputs(text, file);
    CHECK_OK(fclose(file));
}

unsigned scratch_entry_count(const char *dir)
{
    DIR *listing = opendir(dir);
    CHECK(listing);
    unsigned count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));)
        count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    closedir(listing);
    return count;
}
