// What the matmuls share. They pack their operands into panels of 32 lines, with two terms in a word and zeros
// up to a multiple of 32 terms. Part of kernels.cpp, whose rules hold here.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace phalanx {
namespace {

constexpr int panel_lines = 2 * lanes;
constexpr int most_terms = 640;  // at a time, so that the left operand stays in a core's cache

INLINE int padded(int count) { return (count + panel_lines - 1) / panel_lines * panel_lines; }
INLINE __mmask32 first_of(int count) { return count >= panel_lines ? ~0u : (1u << count) - 1; }
INLINE void fetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }

// Of each part of a sum: they are even, and of whole vectors.
INLINE int depth_for(int terms) {
    const int parts = (terms + most_terms - 1) / most_terms;
    return padded((terms + parts - 1) / parts);
}

// The bias of a panel's columns, and the way into those that the result has.
struct Ending {
    INLINE Ending(const ProductRun& run, int column) : inside(first_of(run.right.count - column)) {
        if (!run.bias) return;
        BFloat16 values[panel_lines];
        write(values, _mm512_maskz_loadu_epi16(inside, run.bias + column * sizeof(BFloat16)));
        bias[0] = load(values), bias[1] = load(values + lanes);
    }

    INLINE void round(BFloat16* out, Floats low, Floats high) const {
        _mm512_mask_storeu_epi16(out, inside, __m512i(_mm512_cvtne2ps_pbh(high, low)));
    }

    const __mmask32 inside;
    Floats bias[2] = {};
};

// What some panels are made from: `runs` stretches of memory, each `length` elements long, which are read in order.
class Source {
public:
    INLINE Source(const Lines& of, int first, int most_lines, int start, int terms)
        : data_(reinterpret_cast<const BFloat16*>(of.data) + first * of.line_stride + start * of.term_stride),
          by_line_(of.term_stride == 1), stride_(by_line_ ? of.line_stride : of.term_stride),
          runs_(by_line_ ? least(most_lines, of.count - first) : terms),
          length_(by_line_ ? terms : least(most_lines, of.count - first)) {}

    // Asks for its next cache lines.
    INLINE void fetch(int count) {
        for (; count && length_ > 0 && fetched_run_ < runs_; --count) {
            fetch_line(data_ + fetched_run_ * stride_ + fetched_);
            if ((fetched_ += panel_lines) >= length_) fetched_ = 0, ++fetched_run_;
        }
    }

    // For each word, a panel has its lines side by side. Panels are `size` words apart.
    void pack_by_word(uint32_t* panels, int size) const {
        if (by_line_) return pack<true>(panels, size);
        const Source from = *this;  // which the writes cannot alias
        for (int term = 0; term < padded(from.runs_); term += 2, panels += panel_lines)
            for (int line = 0, at = 0; line < from.length_; line += panel_lines, at += size) {
                const Words low = from.pairs(term, line, 0), high = from.pairs(term, line, lanes);
                write(panels + at, low), write(panels + at + lanes, high);
            }
    }

    // For each 16 words, a panel has one line after another.
    void pack_by_line(uint32_t* panels, int size) const { pack<false>(panels, size); }

private:
    template <bool by_word>
    INLINE void pack(uint32_t* panels, int size) const {
        const Source from = *this;
        for (int run = 0; run < padded(from.runs_); run += from.by_line_ ? lanes : 2 * lanes)
            for (int at = 0; at < padded(from.length_); at += from.by_line_ ? 2 * lanes : lanes) {
                Words square[lanes];
                if (from.by_line_)
                    UNROLLED for (int row = 0; row < lanes; ++row) square[row] = Words(from.load(run + row, at));
                else
                    UNROLLED for (int row = 0; row < lanes; ++row)
                        square[row] = from.pairs(run + 2 * row, at - at % panel_lines, at % panel_lines);
                if (from.by_line_ == by_word) transpose(square);
                const int line = from.by_line_ ? run : at, term = from.by_line_ ? at : run;
                uint32_t* corner = panels + line / panel_lines * size + term * lanes + line % panel_lines * (by_word ? 1 : lanes);
                UNROLLED for (int row = 0; row < lanes; ++row) write(corner + row * (by_word ? panel_lines : lanes), square[row]);
            }
    }

    // Zeros beyond its edges.
    INLINE __m512i load(int run, int at) const {
        return run < runs_ ? _mm512_maskz_loadu_epi16(first_of(length_ - at), data_ + run * stride_ + at) : __m512i{};
    }

    // Two terms of 16 lines of the panel at `start`, from runs that are terms.
    INLINE Words pairs(int term, int start, int first) const {
        const Words places = (Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first) * 0x10001 + (32 << 16);
        return Words(_mm512_permutex2var_epi16(load(term, start), __m512i(places), load(term + 1, start)));
    }

    const BFloat16* data_;
    bool by_line_;
    ptrdiff_t stride_;
    int runs_, length_, fetched_run_ = 0, fetched_ = 0;
};

// A matmul's scratch: `strip` lines of the right operand, all of the left one, and the sums between a long sum's parts.
template <int lines>
class Workspace {
public:
    static size_t scratch_floats(int rows, int columns, int terms) {
        const size_t words = depth_for(terms) / 2;
        return (padded(rows) + strip) * words + (terms > most_terms) * size_t(padded(rows)) * padded(columns);
    }

    Workspace(const ProductRun& run, float* scratch)
        : run_(run), depth_(depth_for(run.terms)), words_(depth_ / 2), right_(reinterpret_cast<uint32_t*>(scratch)),
          left_(right_ + strip * words_), sums_(scratch + size_t(padded(run.left.count) + strip) * words_) {}

protected:
    static constexpr int strip = lines;

    // Packs the strip at column `first`, and returns the one that follows it.
    INLINE Source pack_strip(int first, int start, int terms) const {
        Source(run_.right, first, strip, start, terms).pack_by_word(right_, panel_lines * words_);
        const bool wraps = first + strip >= run_.right.count;
        const int later = wraps ? start + terms : start;
        return Source(run_.right, wraps ? 0 : first + strip, strip, later, least(depth_, run_.terms - later));
    }

    const ProductRun run_;
    const int depth_, words_;
    uint32_t *const right_, *const left_;
    float* const sums_;
};

}  // namespace
}  // namespace phalanx
