/* Numbers from the text files of /proc and /sys. */
#ifndef FO_MEMORY_TEXTFILE_H
#define FO_MEMORY_TEXTFILE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

FILE *fo_text_open(const char *dir, const char *name);

/* The number after the word `key` in `dir`/`name`, or the one the file starts with if `key` is
 * NULL. False, with `out` untouched, if there is none, as for "max" and "-1". */
bool fo_text_number(const char *dir, const char *name, const char *key, uint64_t *out);

#endif
