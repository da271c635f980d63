// Intel's AMX: eight registers of 16 rows of 64 bytes. Four hold 32 x 32 sums in fp32, and four a step's operands.
//
// It is assembly because GCC's intrinsics do not tell the optimiser which memory they touch.
// Part of kernels.cpp, whose rules hold here.
#pragma once

#include "vectors.h"

namespace {

// Shapes the registers while it lives. Torch's own kernels may count on finding the shape that they left.
class Tiles {
public:
    Tiles() {
        static constexpr Shape ours = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
        asm volatile("sttilecfg %0; ldtilecfg %1" : "=m"(found_) : "m"(ours));
    }
    ~Tiles() { asm volatile("ldtilecfg %0" : : "m"(found_)); }

    static INLINE void clear() { asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3"); }

    // Strides count words of four bytes.
    static INLINE void load(const float* sums, ptrdiff_t stride) {
        asm volatile("tileloadd (%0,%2), %%tmm0; tileloadd 64(%0,%2), %%tmm1;"
                     "tileloadd (%1,%2), %%tmm2; tileloadd 64(%1,%2), %%tmm3"
                     : : "r"(sums), "r"(sums + 16 * stride), "r"(4 * stride) : "memory");
    }

    static INLINE void store(float* sums, ptrdiff_t stride) {
        asm volatile("tilestored %%tmm0, (%0,%2); tilestored %%tmm1, 64(%0,%2);"
                     "tilestored %%tmm2, (%1,%2); tilestored %%tmm3, 64(%1,%2)"
                     : : "r"(sums), "r"(sums + 16 * stride), "r"(4 * stride) : "memory");
    }

    // Adds left [32 rows, 16 words] x right [16 words, 32 columns], where a word is two terms. The right one is read as
    // a stream, which leaves the left one in the nearest cache.
    static INLINE void add(const uint32_t* left, ptrdiff_t left_stride, const uint32_t* right, ptrdiff_t right_stride) {
        asm volatile("tileloadd (%0,%2), %%tmm4; tileloaddt1 (%3,%4), %%tmm6;"
                     "tileloaddt1 64(%3,%4), %%tmm7; tileloadd (%1,%2), %%tmm5;"
                     "tdpbf16ps %%tmm6, %%tmm4, %%tmm0; tdpbf16ps %%tmm7, %%tmm4, %%tmm1;"
                     "tdpbf16ps %%tmm6, %%tmm5, %%tmm2; tdpbf16ps %%tmm7, %%tmm5, %%tmm3"
                     : : "r"(left), "r"(left + 16 * left_stride), "r"(4 * left_stride), "r"(right), "r"(4 * right_stride)
                     : "memory");
    }

private:
    struct alignas(64) Shape {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } found_;
};

}  // namespace
