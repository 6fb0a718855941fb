/* The kernels for NVIDIA GPUs. `make ptx` compiles this file to gpu.ptx, and no build does.
 *
 * A thread's unit is eight neighbouring elements. It loads them into registers, runs the arithmetic
 * that the CPU runs, and stores them. Eight threads share a block of packed moments. */
#include "kernels/launch.h"

#ifdef __NVPTX__
#define LANES 4
#define TARGET
#define UNIT_COUNT 8
#define LINE_COUNT UNIT_COUNT
#define BLOCK_COUNT UNIT_COUNT
#define PAIRS_ARE_FAST false
#include "kernels/generic.h"

#define WARP_THREADS 32
#define WHOLE_WARP 0xFFFFFFFFU
#define GLOBAL __attribute__((address_space(1)))
#define SHARED __attribute__((address_space(3), loader_uninitialized))

/* Up to 2^11 the bits of an fp16 count units of 2^-24, so its subtraction is exact. */
INLINE vu vec_pair_excess(vu a, vu b)
{
    vu excess;
    for (size_t lane = 0; lane < LANES; lane++)
        __asm__("sub.rn.sat.f16x2 %0, %1, %2;" : "=r"(excess[lane]) : "r"(a[lane]), "r"(b[lane]));
    return excess;
}

INLINE vu vec_pair_max(vu a, vu b)
{
    return b + vec_pair_excess(a, b);
}

/* pre: the whole warp comes here. */
INLINE vu vec_pair_largest(vu x)
{
    x = vec_pair_max(x, (vu){x[2], x[3], x[0], x[1]});
    x = vec_pair_max(x, (vu){x[1], x[0], x[3], x[2]});
    for (int distance = 1; distance < FO_SCALE_COUNT / UNIT_COUNT; distance *= 2) {
        int other = __nvvm_shfl_sync_bfly_i32(WHOLE_WARP, (int)x[0], distance, WARP_THREADS - 1);
        x = vec_pair_max((vu){0} + x[0], (vu){0} + (uint32_t)other);
    }
    return x;
}

/* pre: the whole warp comes here. */
INLINE vu vec_largest(vu x)
{
    x = largest_of_four(x);
    for (int distance = 1; distance < FO_SCALE_COUNT / UNIT_COUNT; distance *= 2) {
        int other = __nvvm_shfl_sync_bfly_i32(WHOLE_WARP, (int)x[0], distance, WARP_THREADS - 1);
        x = vec_max((vu){0} + x[0], (vu){0} + (uint32_t)other);
    }
    return x;
}

INLINE vh vec_load_u8(const void *at)
{
    int words[2];
    __builtin_memcpy(words, at, sizeof words);
    vi wide;
    for (size_t lane = 0; lane < LANES; lane++) /* Each digit selects a byte, and 4 a zero. */
        wide[lane] = __nvvm_prmt(words[lane / 2], 0, lane % 2 ? 0x4342 : 0x4140);
    return (vh)wide;
}

typedef _Float16 halves __attribute__((vector_size(LANES * 2)));

INLINE vf vec_load_half(const void *at)
{
    halves narrow;
    __builtin_memcpy(&narrow, at, sizeof narrow);
    return CONVERT(narrow, vf);
}

INLINE vf vec_store_half(void *at, vf x)
{
    halves narrow = CONVERT(x, halves);
    __builtin_memcpy(at, &narrow, sizeof narrow);
    return CONVERT(narrow, vf);
}

#include "kernels/unit.h"

/* ---- Between memory and registers ----------------------------------------------------------- */

typedef uint32_t two_words __attribute__((vector_size(8)));

/* The bytes that one unit has of an array: 4, 8, 16 or 32. */
INLINE size_t held_nbytes(use of)
{
    return (of.item_count < UNIT_COUNT ? UNIT_COUNT / of.item_count : 1) * of.item_nbytes;
}

INLINE void load_whole(vu held[2], const GLOBAL char *at, size_t nbytes)
{
    if (nbytes == 4)
        held[0][0] = *(const GLOBAL uint32_t *)at;
    if (nbytes == 8) {
        two_words both = *(const GLOBAL two_words *)at;
        held[0] = (vu){both[0], both[1]};
    }
    for (size_t k = 0; k < nbytes / sizeof(vu); k++)
        held[k] = ((const GLOBAL vu *)at)[k];
}

INLINE void store_whole(const vu held[2], GLOBAL char *at, size_t nbytes)
{
    if (nbytes == 4)
        *(GLOBAL uint32_t *)at = held[0][0];
    if (nbytes == 8)
        *(GLOBAL two_words *)at = (two_words){held[0][0], held[0][1]};
    for (size_t k = 0; k < nbytes / sizeof(vu); k++)
        ((GLOBAL vu *)at)[k] = held[k];
}

/* For a tail, or an array that is not aligned. Past `nbytes` there are zeros. */
static __attribute__((noinline)) vu load_bytes(const GLOBAL uint8_t *at, int nbytes)
{
    vu words = {0};
    for (int i = 0; i < (int)sizeof words; i++)
        words[i / 4] |= i < nbytes ? (uint32_t)at[i] << (i % 4 * 8) : 0;
    return words;
}

static __attribute__((noinline)) void store_bytes(vu words, GLOBAL uint8_t *at, int nbytes)
{
    for (int i = 0; i < (int)sizeof words; i++) {
        if (i < nbytes)
            at[i] = (uint8_t)(words[i / 4] >> (i % 4 * 8));
    }
}

INLINE void move_unit(fo_dtype dtype, unsigned kernel, const fo_task *t, uint64_t start,
                      vu held[][2], bool is_whole, bool stores)
{
    FOR_EACH_ARRAY(a) {
        use of = use_of(dtype, kernel, a);
        if (!(stores ? of.writes : of.reads) || (a == FO_LOW && !has_low(kernel, t)))
            continue;
        int64_t offset = (int64_t)(start / of.item_count * of.item_nbytes);
        GLOBAL char *at = (GLOBAL char *)t->arrays[a] + offset;
        int64_t nbytes = (int64_t)held_nbytes(of);
        if (is_whole) {
            (stores ? store_whole(held[a], at, nbytes) : load_whole(held[a], at, nbytes));
            continue;
        }
        int64_t end = (int64_t)((t->count + of.item_count - 1) / of.item_count * of.item_nbytes);
        int left = (int)(end - offset < nbytes ? end - offset : nbytes);
        for (int k = 0; k * 16 < nbytes; k++) {
            if (stores)
                store_bytes(held[a][k], (GLOBAL uint8_t *)at + k * 16, left - k * 16);
            else
                held[a][k] = load_bytes((GLOBAL uint8_t *)at + k * 16, left - k * 16);
        }
    }
}

INLINE bool is_aligned(fo_dtype dtype, unsigned kernel, const fo_task *t)
{
    uintptr_t stray_bits = 0;
    FOR_EACH_ARRAY(a) {
        use of = use_of(dtype, kernel, a);
        if (of.reads || of.writes)
            stray_bits |= (uintptr_t)t->arrays[a] & (held_nbytes(of) - 1) % sizeof(vu);
    }
    return stray_bits == 0;
}

/* `start` may be past the end. */
INLINE void run_thread(fo_dtype dtype, unsigned kernel, const fo_task *t, uint64_t start,
                       vf *summed)
{
    vu held[FO_ARRAY_COUNT][2] = {0};
    fo_task unit = {.first_index = t->first_index + start, .coef = t->coef};
    FOR_EACH_ARRAY(a)
        unit.arrays[a] = held[a];
    bool is_whole = start + UNIT_COUNT <= t->count && is_aligned(dtype, kernel, t);
    if (is_whole)
        move_unit(dtype, kernel, t, start, held, true, false);
    else
        move_unit(dtype, kernel, t, start, held, false, false);
    run_unit(dtype, kernel, has_low(kernel, t), &unit, 0, summed);
    if (is_whole)
        move_unit(dtype, kernel, t, start, held, true, true);
    else
        move_unit(dtype, kernel, t, start, held, false, true);
}

/* ---- Tiles ---------------------------------------------------------------------------------- */

INLINE void run_tile(fo_dtype dtype, unsigned kernel, const fo_task *t, uint64_t tile)
{
    _Static_assert(FO_TILE_COUNT == FO_BLOCK_THREADS * UNIT_COUNT, "a unit for each thread");
    uint64_t start = tile * FO_TILE_COUNT + __nvvm_read_ptx_sreg_tid_x() * UNIT_COUNT;
    run_thread(dtype, kernel, t, start, NULL);
}

#define LOADER_THREADS (FO_SUM_THREADS - FO_SUM_COUNT)
#define ROUND_COUNT (LOADER_THREADS * UNIT_COUNT)

_Static_assert(FO_SUM_COUNT == WARP_THREADS, "each thread of one warp has one of the sums");

static SHARED union {
    vf units[LOADER_THREADS][LINE_VECTORS];
    float rows[ROUND_COUNT / FO_SUM_COUNT][FO_SUM_COUNT];
} rounds[2];

/* The CPU's order leaves only one warp's worth of sums in a chunk. So the last warp adds up what
 * the others left in shared memory a round earlier, while they wait for the next elements. */
INLINE void sum_chunk(fo_dtype dtype, unsigned kernel, const fo_task *t, uint64_t chunk,
                      double *out)
{
    const unsigned thread = __nvvm_read_ptx_sreg_tid_x();
    const uint64_t first = chunk * FO_CHUNK_COUNT;
    const unsigned count = t->count - first < FO_CHUNK_COUNT ? t->count - first : FO_CHUNK_COUNT;
    const unsigned round_count = (count + ROUND_COUNT - 1) / ROUND_COUNT;
    double sum = 0;
#pragma nounroll
    for (unsigned round = 0; round <= round_count; round++) {
        if (thread < LOADER_THREADS && round < round_count) {
            vf summed[LINE_VECTORS];
            run_thread(dtype, kernel, t, first + round * ROUND_COUNT + thread * UNIT_COUNT, summed);
            rounds[round % 2].units[thread][0] = summed[0];
            rounds[round % 2].units[thread][1] = summed[1];
        } else if (thread >= LOADER_THREADS && round > 0) {
#pragma unroll 16
            for (unsigned row = 0; row < ROUND_COUNT / FO_SUM_COUNT; row++) {
                double wide = rounds[(round - 1) % 2].rows[row][thread - LOADER_THREADS];
                sum = __builtin_fma(wide, wide, sum); /* The square is exact, so this is a sum. */
            }
        }
        __nvvm_barrier_sync(0);
    }
    static SHARED double sums[FO_SUM_COUNT];
    if (thread >= LOADER_THREADS)
        sums[thread - LOADER_THREADS] = sum;
    __nvvm_barrier_sync(0);
    if (thread == 0) {
        double total = 0;
#pragma nounroll
        for (unsigned k = 0; k < FO_SUM_COUNT; k++)
            total += sums[k];
        *(GLOBAL double *)out = total;
    }
}

/* There is a block of threads for each tile. */
INLINE void run_launch(unsigned kernel, const fo_launch *launch)
{
    const uint32_t tile = __nvvm_read_ptx_sreg_ctaid_x();
    uint32_t i = 0;
    uint32_t first_tile = 0;
    while (launch->tile_ends[i] <= tile)
        first_tile = launch->tile_ends[i++];
    const fo_task *task = &launch->tasks[i];
    const uint32_t own = tile - first_tile;
    if (fo_kernel_sums(kernel))
        SPECIALISE(task->dtype, sum_chunk, kernel, task, own, launch->sums[i] + own);
    else
        SPECIALISE(task->dtype, run_tile, kernel, task, own);
}

#define DEFINE(name)                                                                               \
    __attribute__((nvptx_kernel)) void fo_run_##name(const fo_launch launch)                       \
    {                                                                                              \
        run_launch(KERNEL_##name, &launch);                                                        \
    }

FO_KERNELS(DEFINE)
#endif
