// The types of an FP8 KV cache, as in float8.py. The compiler vectorises these loops.

#include "vectors.h"

enum { E4M3 = 8, E5M2 };  // Apart from the types of vectors.h.

INLINE int is_float8(Size type) { return type >= E4M3; }
INLINE float widening_factor(Size type) { return type == E4M3 ? 256 : 1; }

// To the bits of float16 values, which lack `widening_factor`.
INLINE void widen_float8(uint16_t *restrict to, const uint8_t *restrict from, Size type, Size count) {
    for (Size n = 0; n < count; n++) {
        uint16_t bits = from[n] << 7;
        to[n] = type == E4M3 ? bits ^ ((0x3F7F - bits) & 0xC000) : from[n] << 8;
    }
}

// To the nearest, and ties to even. It saturates, and keeps a NaN.
INLINE void narrow_float8(uint8_t *restrict to, Size type, const float *restrict from, float factor, Size count) {
    int32_t dropped = type == E4M3 ? 20 : 21, least_exponent = 127 - (type == E4M3 ? 6 : 14);
    float largest = type == E4M3 ? 448 : 57344;
    for (Size n = 0; n < count; n++) {
        float x = from[n] * factor;
        int32_t bits = LOAD(int32_t, &x), size = MIN(bits & INT32_MAX, LOAD(int32_t, &largest));
        int32_t exponent = MAX(size >> 23, least_exponent), rounder = (exponent + dropped) << 23;
        float rounded = LOAD(float, &size) + LOAD(float, &rounder);
        int32_t code = LOAD(int32_t, &rounded) - rounder + ((exponent - least_exponent) << (23 - dropped));
        to[n] = code | (x != x) * 0x7F | (bits >> 24 & 0x80);
    }
}
