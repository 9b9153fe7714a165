// What the CPU kernels share: vectors as wide as the machine's, and the three float types.
// All that depends on the instruction set is here.

#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define PADDED(count) (CEIL_DIV(count, LANES) * LANES)

#if defined(__AVX512F__) && defined(__AVX512DQ__) && defined(__AVX512BW__) && defined(__FMA__)
#define LANES 16
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7})
#elif defined(__aarch64__)
#define LANES 4
#define LANE_NUMBERS ((Ints){0, 1, 2, 3})
#else
#error "this CPU has neither AVX2 nor NEON"
#endif

typedef int64_t Size;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef float FourFloats __attribute__((vector_size(16)));
typedef uint32_t FourWords __attribute__((vector_size(16)));

// At any alignment.
#define LOAD(Type, from) ({ Type loaded_; memcpy(&loaded_, from, sizeof loaded_); loaded_; })
#define STORE(to, value) ({ __auto_type stored_ = (value); memcpy(to, &stored_, sizeof stored_); })

#if LANES == 16
#include <immintrin.h>
INLINE Ints load_int8(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE Words extend(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Floats from_float16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words repeat(FourWords x) { return (Words)_mm512_broadcast_i32x4((__m128i)x); }
// The entries of a table of 16 that the lanes' lowest four bits name.
INLINE Floats entries(const Floats *table, Words index) { return _mm512_permutexvar_ps((__m512i)index, table[0]); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE __m256 fold(Floats x) { return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1); }
#elif LANES == 8
#include <immintrin.h>
INLINE Ints load_int8(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE Words extend(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Floats from_float16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words repeat(FourWords x) { return (Words)_mm256_broadcastsi128_si256((__m128i)x); }
INLINE Floats entries(const Floats *table, Words index) {
    __m256 low = _mm256_permutevar8x32_ps(table[0], (__m256i)index);
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(table[1], (__m256i)index), (__m256)(index << 28));
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE __m256 fold(Floats x) { return x; }
#else
#include <arm_neon.h>
INLINE Ints load_int8(const void *from) {
    return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(LOAD(uint32_t, from)))));
}
INLINE Words extend(Shorts x) { return (Words)vmovl_u16((uint16x4_t)x); }
INLINE Floats from_float16(Shorts x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }
INLINE Words repeat(FourWords x) { return x; }
INLINE Floats entries(const Floats *table, Words index) {
    uint8x16x4_t bytes = {{(uint8x16_t)table[0], (uint8x16_t)table[1], (uint8x16_t)table[2], (uint8x16_t)table[3]}};
    return (Floats)vqtbl4q_u8(bytes, (uint8x16_t)((index & 15) * 0x04040404 + 0x03020100));
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#endif

// Fixed point. A lane holds a pair of int16, or an int32 that sums their products. NEON is no faster that way.
#define HAS_PAIRS (LANES > 4)
#if LANES == 16
INLINE Floats to_pairs(Floats a, Floats b) {  // Takes four from each in turn.
    return (Floats)_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
}
INLINE Words load_int8_pairs(const void *from) { return (Words)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE Ints pair_products(Words a, Floats b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#elif LANES == 8
INLINE Floats to_pairs(Floats a, Floats b) {
    return (Floats)_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
}
INLINE Words load_int8_pairs(const void *from) { return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Ints pair_products(Words a, Floats b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
INLINE Floats to_pairs(Floats a, Floats b) { __builtin_trap(); }
INLINE Words load_int8_pairs(const void *from) { __builtin_trap(); }
INLINE Ints pair_products(Words a, Floats b) { __builtin_trap(); }
#endif

// Around the intrinsics for these instructions, GCC copies every sum from register to register.
INLINE Floats add_pair_products(Floats sums, Floats a, Floats b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif HAS_PAIRS
    Floats products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sums;
}

// The sum of each vector's lanes.
INLINE FourFloats four_sums(Floats a, Floats b, Floats c, Floats d) {
#if LANES == 4
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
#else
    __m256 ab = _mm256_unpacklo_ps(fold(a), fold(b)) + _mm256_unpackhi_ps(fold(a), fold(b));
    __m256 cd = _mm256_unpacklo_ps(fold(c), fold(d)) + _mm256_unpackhi_ps(fold(c), fold(d));
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#endif
}

// The lanes of the first or the second halves of two vectors, in turns.
INLINE Floats interleave(Floats a, Floats b, int half) {
#if LANES == 16
    return _mm512_permutex2var_ps(a, (__m512i)(LANE_NUMBERS / 2 + LANE_NUMBERS % 2 * 16 + half * 8), b);
#elif LANES == 8
    __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return half ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
#else
    return half ? vzip2q_f32(a, b) : vzip1q_f32(a, b);
#endif
}

// Of a square of LANES lines. The strides are in floats.
INLINE void transpose(float *to, Size to_stride, const float *from, Size from_stride) {
    Floats lines[LANES], mixed[LANES];
    UNROLLED for (int n = 0; n < LANES; n++) lines[n] = LOAD(Floats, from + n * from_stride);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLLED for (int n = 0; n < LANES; n++) mixed[n] = interleave(lines[n / 2], lines[n / 2 + LANES / 2], n % 2);
        UNROLLED for (int n = 0; n < LANES; n++) lines[n] = mixed[n];
    }
    UNROLLED for (int n = 0; n < LANES; n++) STORE(to + n * to_stride, lines[n]);
}

// For a vector with several uses: GCC would read it from memory for each, and reads are scarcer than arithmetic.
INLINE Floats load_once(const float *from) {
    Floats x = LOAD(Floats, from);
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE float sum(Floats x) { return four_sums(x, x, x, x)[0]; }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

// Sizes are compared by their bits, so that a NaN is the largest.
INLINE Floats size_of(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats larger_size(Floats a, Floats b) {
    return choose((Ints)size_of(a) > (Ints)size_of(b), size_of(a), size_of(b));
}
INLINE float largest_size(Floats x) {
    int32_t bits[LANES], largest = 0;
    STORE(bits, size_of(x));
    _Pragma("GCC unroll 1") for (int n = 0; n < LANES; n++) largest = MAX(largest, bits[n]);  // So it is vectorised.
    return LOAD(float, &largest);
}

// exp(x) = 2 ** n * exp(rest), within 3e-7. It is 0 from -87 down, stops growing at 88, and keeps a NaN.
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f + 127;  // Adding it leaves n, as a biased exponent, in the lowest bits.
    x = choose(x > 88.0f, splat(88), x);
    Floats biased = x * 1.44269504f + rounder, n = biased - rounder;
    Floats rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int term = 0; term < 6; term++) series = series * rest + terms[term];
    return choose(x < -87.0f, splat(0), series * (Floats)((Words)biased << 23));
}

enum { FLOAT32, FLOAT16, BFLOAT16, INT8 };

INLINE Size bytes_of(Size type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE void *element(const void *start, Size type, Size index) { return (char *)start + index * bytes_of(type); }

INLINE Floats load(const void *from, Size type) {
    if (type == FLOAT32) return LOAD(Floats, from);
    if (type == INT8) return to_floats(load_int8(from));
    return type == FLOAT16 ? from_float16(LOAD(Shorts, from)) : (Floats)(extend(LOAD(Shorts, from)) << 16);
}

INLINE void store(void *to, Size type, Floats x) {
    if (type == FLOAT32) STORE(to, x);
    else if (type == FLOAT16) STORE(to, to_float16(x));
    else {
        Words rounded = (Words)x + 0x7FFF + ((Words)x >> 16 & 1);  // To the nearest, and ties to even.
        STORE(to, __builtin_convertvector((rounded | (Words)(x != x)) >> 16, Shorts));
    }
}

// Reads `count` elements and no more, and writes whole vectors, padded with zeros.
INLINE void widen(float *to, const void *from, Size type, Size count) {
    Size done = 0;
    for (; done + LANES <= count; done += LANES) STORE(to + done, load(element(from, type, done), type));
    if (done == count) return;
    char rest[4 * LANES] = {0};
    memcpy(rest, element(from, type, done), (count - done) * bytes_of(type));
    STORE(to + done, load(rest, type));
}

// Reads whole vectors, and writes `count` elements and no more.
INLINE void narrow(void *to, Size type, const float *from, Size count) {
    Size done = 0;
    for (; done + LANES <= count; done += LANES) store(element(to, type, done), type, LOAD(Floats, from + done));
    if (done == count) return;
    char rest[4 * LANES];
    store(rest, type, LOAD(Floats, from + done));
    memcpy(element(to, type, done), rest, (count - done) * bytes_of(type));
}
