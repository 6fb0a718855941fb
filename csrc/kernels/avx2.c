#include "kernels/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c")))
#define KERNELS fo_kernels_avx2
#include "kernels/vector.h"

INLINE vf vec_sqrt(vf x)
{
    return _mm256_sqrt_ps(x);
}

INLINE vi vec_round(vf x)
{
    return (vi)_mm256_cvtps_epi32(x);
}

INLINE void vec_widen(vf x, vd out[2])
{
    out[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    out[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
}

INLINE vu vec_min(vu a, vu b)
{
    return (vu)_mm256_min_epu32((__m256i)a, (__m256i)b);
}

INLINE vu vec_max(vu a, vu b)
{
    return (vu)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

INLINE vu vec_largest(vu x)
{
    x = vec_max(x, (vu)_mm256_permute2x128_si256((__m256i)x, (__m256i)x, 1));
    x = vec_max(x, (vu)_mm256_shuffle_epi32((__m256i)x, _MM_SHUFFLE(1, 0, 3, 2)));
    return vec_max(x, (vu)_mm256_shuffle_epi32((__m256i)x, _MM_SHUFFLE(2, 3, 0, 1)));
}

INLINE vu vec_pair_max(vu a, vu b)
{
    return (vu)_mm256_max_epu16((__m256i)a, (__m256i)b);
}

INLINE vu vec_pair_excess(vu a, vu b)
{
    return (vu)_mm256_subs_epu16((__m256i)a, (__m256i)b);
}

INLINE vu vec_pair_largest(vu x)
{
    x = vec_pair_max(x, (vu)_mm256_permute2x128_si256((__m256i)x, (__m256i)x, 1));
    x = vec_pair_max(x, (vu)_mm256_shuffle_epi32((__m256i)x, _MM_SHUFFLE(1, 0, 3, 2)));
    return vec_pair_max(x, (vu)_mm256_shuffle_epi32((__m256i)x, _MM_SHUFFLE(2, 3, 0, 1)));
}

INLINE void vec_unzip(vf x[2])
{
    vf lower = _mm256_permute2f128_ps(x[0], x[1], 0x20);
    vf upper = _mm256_permute2f128_ps(x[0], x[1], 0x31);
    x[0] = _mm256_shuffle_ps(lower, upper, _MM_SHUFFLE(2, 0, 2, 0));
    x[1] = _mm256_shuffle_ps(lower, upper, _MM_SHUFFLE(3, 1, 3, 1));
}

INLINE void vec_zip(vf x[2])
{
    vf lower = _mm256_unpacklo_ps(x[0], x[1]);
    vf upper = _mm256_unpackhi_ps(x[0], x[1]);
    x[0] = _mm256_permute2f128_ps(lower, upper, 0x20);
    x[1] = _mm256_permute2f128_ps(lower, upper, 0x31);
}

INLINE vu vec_load_8(const void *at)
{
    return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at));
}

INLINE void vec_store_8(void *at, vu x)
{
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                      _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(at, _mm_packus_epi16(halves, halves));
}

INLINE vh vec_load_u8(const void *at)
{
    return (vh)_mm256_cvtepu8_epi16(_mm_loadu_si128(at));
}

INLINE vu vec_load_u16(const void *at)
{
    return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(at));
}

INLINE vi vec_load_i16(const void *at)
{
    return (vi)_mm256_cvtepi16_epi32(_mm_loadu_si128(at));
}

INLINE void vec_store_16(void *at, vu x)
{
    __m256i low = (__m256i)(x & 0xFFFFU); /* The pack saturates. */
    _mm_storeu_si128(
        at, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE vf vec_load_half(const void *at)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(at));
}

INLINE vf vec_store_half(void *at, vf x)
{
    __m128i half = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    _mm_storeu_si128(at, half);
    return _mm256_cvtph_ps(half);
}

#include "kernels/body.h"
#endif
