/* Directories under $TMPDIR that are deleted when the program ends. */
#ifndef TESTS_SCRATCH_H
#define TESTS_SCRATCH_H

const char *scratch_dir(void); /* A new, empty one each time. */

/* Write `text` to `dir`/`path`, making the directories between. */
void scratch_write(const char *dir, const char *path, const char *text);

unsigned scratch_entry_count(const char *dir);

#endif
