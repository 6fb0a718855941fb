/* The command line. getopt is avoided because its state is global to the host process. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common.h"

#define BAD_INPUT(...) BENCH_FAIL(BENCH_BAD_INPUT, __VA_ARGS__)

const char bench_usage[] =
    "usage: fastoffload bench [COMMAND] [OPTIONS]\n"
    "\n"
    "Measure what limits offloaded training on this machine. A GB is 10^9 bytes.\n"
    "\n"
    "commands:\n"
    "  ram                RAM on each NUMA node: read, write, read-modify-write\n"
    "  link               Pinned RAM to the GPU, back, and both at once\n"
    "  swap DIR [DIR...]  Swap striped over the directories: read, write, mixed\n"
    "  adam               Adam per instruction set and dtype, against read-modify-write\n"
    "  gpu                Adam and the gradient sum on the GPU, against its memory's bandwidth\n"
    "  all [DIR...]       All of these (the default), but swap needs a directory and gpu a GPU\n"
    "\n"
    "options:\n"
    "  --json             Print one JSON object instead of tables\n"
    "  --seconds S        Time for each row (default: 1)\n"
    "  --threads N        Workers for ram and adam (default: one per usable CPU)\n"
    "  --size SIZE        Bytes to work through, such as 4GiB or 512MB (default: far more than\n"
    "                     the caches for ram and adam, 256MiB for link, 2GiB for swap,\n"
    "                     8GiB for gpu)\n"
    "  -h, --help         Show this text\n"
    "\n"
    "link and gpu options:\n"
    "  --device N         CUDA device (default: 0; host memory stands in if there is no GPU)\n"
    "\n"
    "swap options:\n"
    "  --block-size SIZE  Bytes in one request, a multiple of 4KiB (default: 1MiB)\n"
    "  --queue-depth N    Requests in flight per directory (default: 32)\n"
    "  --tune             Try several of both, and print the settings to train with\n"
    "  --backend NAME     auto, io_uring or threads (default: auto)\n"
    "\n"
    "adam options, which can be repeated (default: all that this CPU supports):\n"
    "  --isa NAME         portable, avx2, avx512, or auto for the one that training uses\n"
    "  --dtype NAME       fp32, fp16 or bf16 (for gpu too)\n";

const char *const bench_dtype_names[FO_BYTES] = {
    [FO_FP32] = "fp32", [FO_FP16] = "fp16", [FO_BF16] = "bf16"};

/* ---- Values --------------------------------------------------------------------------------- */

static int parse_count(const char *flag, const char *text, unsigned min, unsigned max,
                       unsigned *out)
{
    char *end = NULL;
    unsigned long long value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end != '\0' || value < min || value > max)
        return BAD_INPUT("%s '%s' is out of range or not a whole number; give one from %u to %u",
                         flag, text, min, max);
    *out = (unsigned)value;
    return BENCH_OK;
}

/* Bytes per `unit`, or 0. A lone letter is binary, as it is for dd and fio. */
static double unit_nbytes(const char *unit)
{
    static const char prefixes[] = "KMGT";
    if (unit[0] == '\0' || strcasecmp(unit, "B") == 0)
        return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)unit[0]));
    bool decimal = strcasecmp(unit + 1, "B") == 0;
    if (!prefix || !(decimal || unit[1] == '\0' || strcasecmp(unit + 1, "iB") == 0))
        return 0;
    double nbytes = 1;
    for (const char *p = prefixes; p <= prefix; p++)
        nbytes *= decimal ? 1000 : 1024;
    return nbytes;
}

static int parse_nbytes(const char *flag, const char *text, uint64_t min, uint64_t max,
                        uint64_t *out)
{
    char *end = NULL;
    double number = strtod(text, &end);
    double unit = unit_nbytes(end + strspn(end, " "));
    if (!isdigit((unsigned char)text[0]) || unit == 0)
        return BAD_INPUT("%s '%s' is not a size; give a number and a unit, such as 4GiB or 512MB",
                         flag, text);
    double nbytes = number * unit;
    if (nbytes < (double)min || nbytes > (double)max)
        return BAD_INPUT("%s '%s' is out of range; give a size from %s to %s", flag, text,
                         bench_size(min).text, bench_size(max).text);
    *out = (uint64_t)nbytes;
    return BENCH_OK;
}

static int parse_choice(const char *flag, const char *text, const char *const *names, size_t count,
                        unsigned *out)
{
    char choices[128] = "";
    for (size_t i = 0; i < count; i++) {
        if (strcmp(text, names[i]) == 0) {
            *out = (unsigned)i;
            return BENCH_OK;
        }
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", i ? ", " : "", names[i]);
    }
    return BAD_INPUT("%s '%s' is unknown; choose one of %s", flag, text, choices);
}

/* ---- Flags that take a value ---------------------------------------------------------------- */

static int set_seconds(bench_options *options, const char *flag, const char *text)
{
    char *end = NULL;
    options->seconds = strtod(text, &end);
    if (*end != '\0' || !(options->seconds > 0 && options->seconds <= 3600))
        return BAD_INPUT("%s '%s' is out of range or not a number; give one above 0, up to 3600",
                         flag, text);
    return BENCH_OK;
}

static int set_threads(bench_options *options, const char *flag, const char *text)
{
    return parse_count(flag, text, 1, FO_MAX_CPUS, &options->threads);
}

static int set_size(bench_options *options, const char *flag, const char *text)
{
    return parse_nbytes(flag, text, BENCH_MIB, BENCH_GIB << 16U, &options->nbytes);
}

static int set_device(bench_options *options, const char *flag, const char *text)
{
    return parse_count(flag, text, 0, 1023, &options->device);
}

static int set_block_size(bench_options *options, const char *flag, const char *text)
{
    int status = parse_nbytes(flag, text, FO_IO_ALIGN, BENCH_GIB, &options->block_nbytes);
    if (status == BENCH_OK && options->block_nbytes % FO_IO_ALIGN != 0)
        return BAD_INPUT("%s '%s' is not a multiple of 4 KiB, which direct I/O needs; "
                         "use a binary unit, such as 256KiB or 1MiB",
                         flag, text);
    return status;
}

static int set_queue_depth(bench_options *options, const char *flag, const char *text)
{
    return parse_count(flag, text, 1, 1024, &options->queue_depth);
}

static int set_backend(bench_options *options, const char *flag, const char *text)
{
    static const char *const names[] = {
        [FO_IO_AUTO] = "auto", [FO_IO_URING] = "io_uring", [FO_IO_THREADS] = "threads"};
    unsigned backend = FO_IO_AUTO;
    int status = parse_choice(flag, text, names, BENCH_COUNT(names), &backend);
    options->backend = (fo_io_backend)backend;
    return status;
}

static int add_isa(bench_options *options, const char *flag, const char *text)
{
    const char *const names[] = {"auto", fo_isa_name(FO_ISA_PORTABLE), fo_isa_name(FO_ISA_AVX2),
                                 fo_isa_name(FO_ISA_AVX512)};
    unsigned index = FO_ISA_AUTO;
    int status = parse_choice(flag, text, names, BENCH_COUNT(names), &index);
    if (status != BENCH_OK)
        return status;
    fo_isa isa = index == FO_ISA_AUTO ? fo_isa_best() : (fo_isa)index;
    if (!fo_isa_supported(isa))
        return BAD_INPUT("%s '%s' is not supported by this CPU; the best it has is %s", flag, text,
                         fo_isa_name(fo_isa_best()));
    options->isas |= 1U << isa;
    return BENCH_OK;
}

static int add_dtype(bench_options *options, const char *flag, const char *text)
{
    unsigned dtype = FO_FP32;
    int status = parse_choice(flag, text, bench_dtype_names, FO_BYTES, &dtype);
    options->dtypes |= 1U << dtype;
    return status;
}

static const struct flag {
    const char *name;
    unsigned benchmarks; /* Those that it affects. */
    int (*set)(bench_options *options, const char *flag, const char *text);
} flags[] = {
    {"--seconds", BENCH_ALL, set_seconds},
    {"--threads", BENCH_ALL, set_threads},
    {"--size", BENCH_ALL, set_size},
    {"--device", BENCH_LINK | BENCH_GPU, set_device},
    {"--block-size", BENCH_SWAP, set_block_size},
    {"--queue-depth", BENCH_SWAP, set_queue_depth},
    {"--backend", BENCH_SWAP, set_backend},
    {"--isa", BENCH_ADAM, add_isa},
    {"--dtype", BENCH_ADAM | BENCH_GPU, add_dtype},
};

/* ---- The whole line ------------------------------------------------------------------------- */

typedef struct parser {
    bench_options options;
    const char *command;
    bool flags_given[BENCH_COUNT(flags)];
} parser;

static const char *const command_names[] = {"ram", "link", "swap", "adam", "gpu", "all"};
static const unsigned command_bits[] = {BENCH_RAM,  BENCH_LINK, BENCH_SWAP,
                                        BENCH_ADAM, BENCH_GPU,  BENCH_ALL};

/* Take "--flag VALUE" or "--flag=VALUE" at `argv[*index]`, leaving `*index` on its last word. */
static int take_flag(parser *p, int argc, char **argv, int *index)
{
    const char *word = argv[*index];
    size_t length = strcspn(word, "=");
    for (size_t i = 0; i < BENCH_COUNT(flags); i++) {
        if (strlen(flags[i].name) != length || strncmp(word, flags[i].name, length) != 0)
            continue;
        p->flags_given[i] = true;
        if (word[length] == '=')
            return flags[i].set(&p->options, flags[i].name, word + length + 1);
        if (++*index == argc)
            return BAD_INPUT("%s has no value; put one after it", word);
        return flags[i].set(&p->options, flags[i].name, argv[*index]);
    }
    return BAD_INPUT("option '%s' is unknown", word);
}

static int take_command(parser *p, const char *word)
{
    unsigned index = 0;
    int status = parse_choice("command", word, command_names, BENCH_COUNT(command_names), &index);
    p->command = word;
    p->options.benchmarks = command_bits[index];
    return status;
}

static int take_dir(parser *p, const char *dir)
{
    if (!(p->options.benchmarks & BENCH_SWAP))
        return BAD_INPUT("'%s' is one argument too many: %s takes no directory; remove it", dir,
                         p->command);
    if (p->options.dir_count == BENCH_MAX_DIRS)
        return BAD_INPUT("'%s' is one directory too many; give %d at most", dir, BENCH_MAX_DIRS);

    struct stat info;
    if (stat(dir, &info) == 0 && !S_ISDIR(info.st_mode))
        return BAD_INPUT("'%s' is not a directory; name one on the drive to measure", dir);
    if (access(dir, W_OK | X_OK) != 0)
        return BAD_INPUT("cannot write in '%s': %s; create it, or name a writable directory", dir,
                         strerror(errno));
    p->options.dirs[p->options.dir_count++] = dir;
    return BENCH_OK;
}

static int finish(parser *p)
{
    bench_options *options = &p->options;
    if (options->tune && options->benchmarks != BENCH_SWAP)
        return BAD_INPUT("--tune is for swap alone; run swap --tune DIR");
    if (options->dir_count == 0) {
        if (options->benchmarks == BENCH_SWAP)
            return BAD_INPUT("swap has no directory; name one on the drive to measure");
        options->benchmarks &= ~BENCH_SWAP;
    }
    for (size_t i = 0; i < BENCH_COUNT(flags); i++) {
        bool tuned = flags[i].set == set_block_size || flags[i].set == set_queue_depth;
        if (p->flags_given[i] && tuned && options->tune)
            return BAD_INPUT("--tune chooses %s itself; remove either", flags[i].name);
        if (!p->flags_given[i] || flags[i].benchmarks & options->benchmarks)
            continue;
        size_t owner = 0;
        while (owner + 1 < BENCH_COUNT(command_bits) && command_bits[owner] != flags[i].benchmarks)
            owner++;
        return BAD_INPUT("%s only affects %s, which would not run; remove it, or run %s%s",
                         flags[i].name, command_names[owner], command_names[owner],
                         flags[i].benchmarks == BENCH_SWAP ? " DIR" : "");
    }
    if (options->isas == 0)
        options->isas = ~0U;
    if (options->dtypes == 0)
        options->dtypes = ~0U;
    return BENCH_OK;
}

int bench_options_parse(bench_options *out, int argc, char **argv)
{
    parser p = {.options = {.benchmarks = BENCH_ALL,
                            .seconds = 1,
                            .block_nbytes = BENCH_BLOCK_NBYTES,
                            .queue_depth = BENCH_QUEUE_DEPTH}};
    int status = BENCH_OK;
    for (int i = 1; i < argc && status == BENCH_OK && !p.options.help; i++) {
        const char *word = argv[i];
        if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
            p.options.help = true;
        else if (strcmp(word, "--json") == 0)
            p.options.json = true;
        else if (strcmp(word, "--tune") == 0)
            p.options.tune = true;
        else if (word[0] == '-')
            status = take_flag(&p, argc, argv, &i);
        else
            status = p.command ? take_dir(&p, word) : take_command(&p, word);
    }
    if (status == BENCH_OK && !p.options.help)
        status = finish(&p);
    if (status == BENCH_OK)
        *out = p.options;
    return status;
}
