// A vector of floats for the variant being compiled, and its loads and stores in each storage format.
//
// Everything has internal linkage: the linker must never serve one variant with another's instructions.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef VARIANT_AMX
#define VARIANT_AVX512_BF16
#endif
#ifdef VARIANT_AVX512_BF16
#define VARIANT_AVX512
#endif

#if defined(VARIANT_AVX512) || defined(VARIANT_AVX2)
#include <immintrin.h>
#elif defined(VARIANT_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

#if defined(VARIANT_AVX512)
constexpr int lanes = 16;
#elif defined(VARIANT_AVX2)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * lanes)));
typedef uint32_t Words __attribute__((vector_size(4 * lanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * lanes)));
typedef double Doubles __attribute__((vector_size(4 * lanes)));

struct BFloat16 {
    uint16_t bits;
};
struct Float16 {
    uint16_t bits;
};

template <class Vector>
INLINE Vector read(const void* from) {
    Vector vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void write(void* to, Vector vector) {
    __builtin_memcpy(to, &vector, sizeof vector);
}

template <class Mask>
INLINE Words choose(Mask mask, Words yes, Words no) {
    return (Words(mask) & yes) | (~Words(mask) & no);
}

#if defined(VARIANT_AVX512)

// The masked forms spare GCC 12 a false warning about the plain ones.
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats root(Floats x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
INLINE Words widen(Halves x) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }
INLINE Halves narrow(Words x) { return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x))); }
INLINE Floats from_fp16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
INLINE Halves to_fp16(Floats x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Doubles lower(Floats x) { return _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(x, 0)); }
INLINE Doubles upper(Floats x) { return _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(x, 1)); }

// Zipping the halves of 16 vectors four times over transposes them.
INLINE void transpose(Words (&square)[lanes]) {
    const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED for (int round = 0; round < 4; ++round) {
        Words zipped[lanes];
        UNROLLED for (int at = 0; at < lanes; ++at)
            zipped[at] = Words(_mm512_permutex2var_epi32(__m512i(square[at / 2]), __m512i(low + at % 2 * 8), __m512i(square[at / 2 + 8])));
        UNROLLED for (int at = 0; at < lanes; ++at) square[at] = zipped[at];
    }
}

#elif defined(VARIANT_AVX2)

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Halves narrow(Words x) {
    return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
INLINE Floats from_fp16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
INLINE Halves to_fp16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Doubles lower(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
INLINE Doubles upper(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

#elif defined(VARIANT_NEON)

INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats root(Floats x) { return Floats(vsqrtq_f32(float32x4_t(x))); }
INLINE Words widen(Halves x) { return Words(vmovl_u16(uint16x4_t(x))); }
INLINE Halves narrow(Words x) { return Halves(vmovn_u32(uint32x4_t(x))); }
INLINE Floats from_fp16(Halves x) { return Floats(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(x)))); }
INLINE Halves to_fp16(Floats x) { return Halves(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x)))); }
INLINE Doubles lower(Floats x) { return Doubles(vcvt_f64_f32(vget_low_f32(float32x4_t(x)))); }
INLINE Doubles upper(Floats x) { return Doubles(vcvt_high_f64_f32(float32x4_t(x))); }

#else

INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats root(Floats x) {
    return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
INLINE Doubles lower(Floats x) { return Doubles{x[0], x[1]}; }
INLINE Doubles upper(Floats x) { return Doubles{x[2], x[3]}; }

constexpr uint32_t rebias = (127 - 15) << 23;  // from fp16's exponent to fp32's
constexpr uint32_t half_bits = 126 << 23;      // 0.5, whose last place is fp16's smallest subnormal

INLINE Floats from_fp16(Halves x) {
    Words bits = widen(x), size = bits & 0x7fff;
    Words normal = (size << 13) + rebias, subnormal = Words(Floats(size | half_bits) - 0.5f);
    Words magnitude = choose(size >= 0x7c00, normal + rebias, choose(size < 0x0400, subnormal, normal));
    return Floats(magnitude | ((bits & 0x8000) << 16));
}

INLINE Halves to_fp16(Floats x) {
    Words bits = Words(x), size = bits & 0x7fffffff;
    Words normal = (size - rebias + 0xfff + ((size >> 13) & 1)) >> 13;
    Words subnormal = Words(Floats(size) + 0.5f) - half_bits;
    Words beyond = choose(size > 0x7f800000, Words{} + 0x7e00, Words{} + 0x7c00);
    Words magnitude = choose(size >= (143u << 23), beyond, choose(size < (113u << 23), subnormal, normal));
    return narrow(magnitude | ((bits >> 16) & 0x8000));
}

#endif

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BFloat16* from) { return Floats(widen(read<Halves>(from)) << 16); }
INLINE Floats load(const Float16* from) { return from_fp16(read<Halves>(from)); }

INLINE void store(float* to, Floats x) { write(to, x); }
INLINE void store(Float16* to, Floats x) { write(to, to_fp16(x)); }

// To nearest even, as torch does. AVX-512's own conversion would flush subnormals to zero.
INLINE void store(BFloat16* to, Floats x) {
    Words bits = Words(x);
    write(to, narrow(choose(x != x, Words{} + 0x7fc0, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)));
}

// The first `count` lanes, with zeros in the rest, so that a tail goes through the same arithmetic.
template <class T>
INLINE Floats load(const T* from, int count) {
    if (count == lanes) return load(from);
    T padded[lanes] = {};
    __builtin_memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

template <class T>
INLINE void store(T* to, Floats x, int count) {
    if (count == lanes) return store(to, x);
    T padded[lanes];
    store(padded, x);
    __builtin_memcpy(to, padded, count * sizeof(T));
}

template <class Body>
INLINE void for_each_vector(size_t count, Body body) {
    size_t at = 0;
    for (; at + lanes <= count; at += lanes) body(at, lanes);
    if (at < count) body(at, int(count - at));
}

constexpr float log2_e = 1.44269504f;

INLINE int least(int one, int other) { return one < other ? one : other; }

INLINE Floats all(float x) { return x - Floats{}; }
INLINE Floats larger(Floats one, Floats other) { return one > other ? one : other; }

INLINE Floats lane_numbers() {
    constexpr float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Floats>(numbers);
}

// Joins the lanes in halves.
template <class Join>
INLINE float joined(Floats x, Join join) {
    typedef float Four __attribute__((vector_size(16)));
    Four fours[lanes / 4];
    __builtin_memcpy(fours, &x, sizeof x);
    for (int half = lanes / 8; half; half /= 2)
        for (int at = 0; at < half; ++at) fours[at] = join(fours[at], fours[at + half]);
    return join(join(fours[0][0], fours[0][2]), join(fours[0][1], fours[0][3]));
}

INLINE float added(Floats x) {
    return joined(x, [](auto one, auto other) { return one + other; });
}

INLINE float highest(Floats x) {
    return joined(x, [](auto one, auto other) { return one > other ? one : other; });
}

// For x up to a little above 0, to about one unit in the last place. NaN stays NaN. Below -100 it is 0, which keeps
// slow subnormal numbers out of the matmuls that follow.
INLINE Floats power_of_two(Floats x) {
    constexpr float rounder = 12582912;  // 1.5 * 2^23, whose last place is 1
    constexpr float series[] = {1.52527338e-5f, 1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f,
                                5.55041087e-2f, 0.240226507f,   0.693147181f,   1};  // ln(2)^n / n!
    const Floats shifted = x + rounder, rest = x - (shifted - rounder);
    Floats power = all(series[0]);
    UNROLLED for (int term = 1; term < 8; ++term) power = fused(power, rest, all(series[term]));
    return x < -100 ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
}

}  // namespace
