// A matmul in bf16, summed in fp32 and rounded once, for CPUs that multiply bf16 in pairs.
//
// The left operand's panels are all kept, and the right one's one at a time. The next panel of each is fetched while
// this one is multiplied. Part of kernels.cpp, whose rules hold here.
#pragma once

#include "kernels.h"
#include "panels.h"
#include "vectors.h"

namespace phalanx {
namespace {

class Product : public Workspace<panel_lines> {
public:
    using Workspace::Workspace;

    void multiply() const {
        const int rows = run_.left.count, columns = run_.right.count;
        for (int start = 0; start < run_.terms; start += depth_) {
            const int terms = least(depth_, run_.terms - start);
            float* sums = sums_;
            for (int column = 0; column < columns; column += width) {
                Source next = pack_strip(column, start, terms);
                const int share = (depth_ + 2 * width) * height / rows + 1;
                for (int first = 0; first < rows; first += width) {
                    if (!column) Source(run_.left, first, width, start, terms).pack_by_word(left_ + first * depth_ / 2, 0);
                    Source below(run_.left, first + width, width, start, column ? 0 : terms);
                    for (int row = first; row < least(first + width, rows); row += height, sums += height * width) {
                        next.fetch(share);
                        tile(row, column, (terms + 1) / 2, sums, start == 0, start + terms == run_.terms, below);
                    }
                }
            }
        }
    }

private:
    static constexpr int width = panel_lines, height = 8;  // of the sums that stay in registers

    // A `height` x `width` piece of the result. Between the parts of a long sum it waits in `kept`.
    INLINE void tile(int row, int column, int words, float* kept, bool is_first, bool is_last, Source& ahead) const {
        const uint32_t *a = left_ + row / width * width * depth_ / 2 + row % width, *b = right_;
        BFloat16* out = reinterpret_cast<BFloat16*>(run_.out) + row * run_.out_stride + column;
        const Ending ending(run_, column);
        Floats sums[2 * height];
        UNROLLED for (int at = 0; at < 2 * height; ++at) sums[at] = is_first ? ending.bias[at % 2] : load(kept + at * lanes);
        if (is_last)
            UNROLLED for (int at = 0; at < height; ++at) __builtin_prefetch(out + at * run_.out_stride, 1);
        if (!(is_first && is_last))
            UNROLLED for (int at = 0; at < 2 * height; ++at) __builtin_prefetch(kept + height * width + at * lanes, 1);
        for (int word = 0; word < words; ++word, a += width, b += width) {
            ahead.fetch(1);
            const __m512bh low = read<__m512bh>(b), high = read<__m512bh>(b + lanes);
            UNROLLED for (int at = 0; at < height; ++at) {
                const __m512bh each = __m512bh(Words{} + a[at]);
                sums[2 * at] = _mm512_dpbf16_ps(sums[2 * at], low, each);
                sums[2 * at + 1] = _mm512_dpbf16_ps(sums[2 * at + 1], high, each);
            }
        }
        UNROLLED for (int at = 0; at < height; ++at) {
            if (!is_last)
                store(kept + at * width, sums[2 * at]), store(kept + at * width + lanes, sums[2 * at + 1]);
            else if (row + at < run_.left.count)
                ending.round(out + at * run_.out_stride, sums[2 * at], sums[2 * at + 1]);
        }
    }
};

}  // namespace
}  // namespace phalanx
