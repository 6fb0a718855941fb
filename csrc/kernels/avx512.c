#include "kernels/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw")))
#define KERNELS fo_kernels_avx512
#include "kernels/vector.h"

INLINE vf vec_sqrt(vf x)
{
    return _mm512_sqrt_ps(x);
}

INLINE vi vec_round(vf x)
{
    return (vi)_mm512_cvtps_epi32(x);
}

INLINE void vec_widen(vf x, vd out[2])
{
    out[0] = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    out[1] = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
}

INLINE vu vec_min(vu a, vu b)
{
    return (vu)_mm512_min_epu32((__m512i)a, (__m512i)b);
}

INLINE vu vec_max(vu a, vu b)
{
    return (vu)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

INLINE vu vec_largest(vu x)
{
    x = vec_max(x, (vu)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, _MM_PERM_BADC));
    x = vec_max(x, (vu)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, _MM_PERM_CDAB));
    x = vec_max(x, (vu)_mm512_shuffle_epi32((__m512i)x, _MM_PERM_BADC));
    return vec_max(x, (vu)_mm512_shuffle_epi32((__m512i)x, _MM_PERM_CDAB));
}

INLINE vu vec_pair_max(vu a, vu b)
{
    return (vu)_mm512_max_epu16((__m512i)a, (__m512i)b);
}

INLINE vu vec_pair_excess(vu a, vu b)
{
    return (vu)_mm512_subs_epu16((__m512i)a, (__m512i)b);
}

INLINE vu vec_pair_largest(vu x)
{
    x = vec_pair_max(x, (vu)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, _MM_PERM_BADC));
    x = vec_pair_max(x, (vu)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, _MM_PERM_CDAB));
    x = vec_pair_max(x, (vu)_mm512_shuffle_epi32((__m512i)x, _MM_PERM_BADC));
    return vec_pair_max(x, (vu)_mm512_shuffle_epi32((__m512i)x, _MM_PERM_CDAB));
}

INLINE void vec_unzip(vf x[2])
{
    const vi evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    vf first = x[0];
    x[0] = _mm512_permutex2var_ps(first, (__m512i)evens, x[1]);
    x[1] = _mm512_permutex2var_ps(first, (__m512i)(evens + 1), x[1]);
}

INLINE void vec_zip(vf x[2])
{
    const vi in_turn = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    vf even = x[0];
    x[0] = _mm512_permutex2var_ps(even, (__m512i)in_turn, x[1]);
    x[1] = _mm512_permutex2var_ps(even, (__m512i)(in_turn + 8), x[1]);
}

INLINE vu vec_load_8(const void *at)
{
    return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(at));
}

INLINE void vec_store_8(void *at, vu x)
{
    _mm_storeu_si128(at, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE vh vec_load_u8(const void *at)
{
    return (vh)_mm512_cvtepu8_epi16(_mm256_loadu_si256(at));
}

INLINE vu vec_load_u16(const void *at)
{
    return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at));
}

INLINE vi vec_load_i16(const void *at)
{
    return (vi)_mm512_cvtepi16_epi32(_mm256_loadu_si256(at));
}

INLINE void vec_store_16(void *at, vu x)
{
    _mm256_storeu_si256(at, _mm512_cvtepi32_epi16((__m512i)x));
}

INLINE vf vec_load_half(const void *at)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(at));
}

INLINE vf vec_store_half(void *at, vf x)
{
    __m256i half = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    _mm256_storeu_si256(at, half);
    return _mm512_cvtph_ps(half);
}

#include "kernels/body.h"
#endif
