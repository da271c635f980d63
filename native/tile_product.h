// A matmul in bf16, summed in fp32 and rounded once, on AMX.
//
// Tiles multiply faster than memory delivers, so the order serves memory. The left operand is packed whole, and the right
// one a strip at a time, wide enough that it is read and the result is written in long runs. While a piece is
// multiplied, its place in the result and a part of the next strip are fetched. Part of kernels.cpp, whose rules hold here.
#pragma once

#include "kernels.h"
#include "panels.h"
#include "tiles.h"
#include "vectors.h"

namespace phalanx {
namespace {

class Product : public Workspace<8 * panel_lines> {
public:
    using Workspace::Workspace;

    void multiply() const {
        const int rows = run_.left.count, columns = run_.right.count;
        for (int start = 0; start < run_.terms; start += depth_) {
            const int terms = least(depth_, run_.terms - start);
            float* kept = sums_;
            Source(run_.left, 0, rows, start, terms).pack_by_line(left_, side * words_);
            for (int first = 0; first < columns; first += strip) {
                Source next = pack_strip(first, start, terms);
                for (int row = 0; row < rows; row += side)
                    for (int column = first; column < least(first + strip, columns); column += side, kept += side * side)
                        piece(row, column, padded(terms) / side, kept, start == 0, start + terms == run_.terms, next);
            }
        }
    }

private:
    static constexpr int side = panel_lines;

    // `side` x `side` of the result. Between the parts of a long sum it waits in `kept`.
    INLINE void piece(int row, int column, int steps, float* kept, bool is_first, bool is_last, Source& next) const {
        const uint32_t *a = left_ + row * words_, *b = right_ + column % strip * words_;
        BFloat16* out = reinterpret_cast<BFloat16*>(run_.out) + row * run_.out_stride + column;
        const int share = side * side / run_.left.count + 1, rows_a_step = (side + steps - 1) / steps;
        is_first ? Tiles::clear() : Tiles::load(kept, side);
        for (int step = 0, at = 0; step < steps; ++step, a += lanes * side, b += lanes * side) {
            Tiles::add(a, lanes, b, side);
            for (const int end = least(at + rows_a_step, side); at < end; ++at) {  // in a burst they would stall the tiles
                if (is_last) fetch_line(out + at * run_.out_stride);
                if (!(is_first && is_last)) fetch_line(kept + (side + at) * side), fetch_line(kept + (side + at) * side + lanes);
            }
            next.fetch(share);
        }
        if (!is_last) return Tiles::store(kept, side);
        alignas(64) float sums[side * side];
        Tiles::store(sums, side);
        const Ending ending(run_, column);
        for (int at = 0; at < least(side, run_.left.count - row); ++at)
            ending.round(out + at * run_.out_stride, load(sums + at * side) + ending.bias[0],
                         load(sums + at * side + lanes) + ending.bias[1]);
    }

    const Tiles tiles_;
};

}  // namespace
}  // namespace phalanx
