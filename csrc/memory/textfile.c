#include "memory/textfile.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

FILE *fo_text_open(const char *dir, const char *name)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", dir, name) >= (int)sizeof path)
        return NULL;
    return fopen(path, "re");
}

bool fo_text_number(const char *dir, const char *name, const char *key, uint64_t *out)
{
    FILE *file = fo_text_open(dir, name);
    if (!file)
        return false;
    char word[128];
    bool next = !key;
    while (!next && fscanf(file, "%127s", word) == 1)
        next = strcmp(word, key) == 0;
    bool found = next && fscanf(file, "%127s", word) == 1 && isdigit((unsigned char)word[0]);
    if (found)
        *out = strtoull(word, NULL, 10);
    (void)fclose(file);
    return found;
}
