// Causal attention over one document, a tile of queries at a time, so that nothing above the diagonal is computed.
//
// Operands are first packed into words of four bytes: one float, or two bf16 where the CPU multiplies those in pairs.
// Sums are always fp32. Part of kernels.cpp, whose rules hold here.
#pragma once

#include "kernels.h"
#include "vectors.h"
#ifdef VARIANT_AMX
#include "tiles.h"
#endif

namespace phalanx {
namespace {

constexpr int tile = 32;                   // queries at a time
constexpr int block = 8 * tile;            // keys whose scores are held at once
constexpr int pitch = block + 16;          // of a row of them; a power of two would crowd into few sets of the cache
constexpr int panel = lanes == 8 ? 4 : 8;  // rows of a matmul that stay in registers, two vectors wide

// How elements of type T become words, and how words are multiplied.
template <class T>
struct Packed {
    static constexpr int per_word = 1;
    static INLINE Floats multiply_add(Floats sum, Words a, Words b) { return fused(Floats(a), Floats(b), sum); }
    static INLINE void put(uint32_t* row, int column, Floats x) { write(row + column, x); }
    static INLINE void put_two(uint32_t* rows, int stride, Floats even, Floats odd) {
        write(rows, even);
        write(rows + stride, odd);
    }
};

#ifdef VARIANT_AVX512_BF16
template <>
struct Packed<BFloat16> {
    static constexpr int per_word = 2;
    static INLINE Halves rounded(Floats x) { return Halves(_mm512_cvtneps_pbh(x)); }
    static INLINE Floats multiply_add(Floats sum, Words a, Words b) {
        return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
    }
    static INLINE void put(uint32_t* row, int column, Floats x) { write(row + column / 2, rounded(x)); }
    static INLINE void put_two(uint32_t* rows, int, Floats even, Floats odd) {
        write(rows, widen(rounded(even)) | widen(rounded(odd)) << 16);
    }
};
#endif

struct Factor {
    const uint32_t* words;
    int row_stride, step;  // to the next row of the result, and to the next term of its sums
};

template <class T>
class Attention {
public:
    Attention(const AttentionRun& run, float* scratch)
        : run_(run), width_(padded(run.width)), words_(width_ / per_word), length_(padded(run.length)),
          factor_(run.scale * log2_e), free_(scratch) {}

    void forward() {
        uint32_t *queries = take(tile * words_), *weights = take(tile * pitch);
        const uint32_t *keys = columns(run_.key, queries), *values = interleaved(run_.value);
        float *scores = take<float>(tile * pitch), *sums = take<float>(tile * width_);
        for (int head = 0; head < run_.group; ++head)
            for (int first = 0; first < length_; first += tile) {
                float tops[tile], totals[tile] = {};
                for (float& top : tops) top = -__builtin_inff();
                pack_rows(queries, run_.query, head, first);
                clear(sums, tile);
                for (int start = 0; start <= first; start += block) {
                    const int count = least(block, first + tile - start);
                    score(scores, queries, keys, start, count);
                    hide_later(scores, first - start);
                    for (int row = 0; row < tile; ++row) {
                        const float* line = scores + row * pitch;
                        Floats high = all(tops[row]), total = {};
                        for (int at = 0; at < count; at += lanes) high = larger(high, load(line + at));
                        const float top = highest(high);
                        for (int at = 0; at < count; at += lanes) {
                            Floats weight = power_of_two((load(line + at) - top) * factor_);
                            Form::put(weights + row * pitch, at, weight);
                            total += weight;
                        }
                        if (start) {  // the earlier blocks were weighted against a lower top
                            const Floats fade = power_of_two(all((tops[row] - top) * factor_));
                            for (float* at = sums + row * width_; at < sums + (row + 1) * width_; at += lanes)
                                store(at, load(at) * fade);
                            totals[row] *= fade[0];
                        }
                        tops[row] = top, totals[row] += added(total);
                    }
                    multiply(sums, width_, {weights, pitch, 1}, values + start * words_, tile, width_, count, true);
                }
                for (int row = 0; row < least(tile, run_.length - first); ++row) {
                    unpack(run_.out, head, first + row, sums + row * width_, 1 / totals[row]);
                    float* noted = normalizer(head, first + row);
                    noted[0] = tops[row], noted[1] = 1 / totals[row];
                }
            }
    }

    void backward() {
        uint32_t *queries = take(tile * words_), *grads = take(tile * words_);
        uint32_t *queries_down = take(tile * words_), *grads_down = take(tile * words_);
        uint32_t *weights_down = take(tile * pitch), *slopes_down = take(tile * pitch), *slopes = take(tile * pitch);
        const uint32_t *keys = columns(run_.key, queries), *values = columns(run_.value, queries);
        const uint32_t* keys_down = interleaved(run_.key);
        float *scores = take<float>(tile * pitch), *pulls = take<float>(tile * pitch);
        float *to_queries = take<float>(tile * width_), *to_keys = take<float>(size_t(length_) * width_);
        float* to_values = take<float>(size_t(length_) * width_);
        clear(to_keys, length_), clear(to_values, length_);
        for (int head = 0; head < run_.group; ++head)
            for (int first = 0; first < length_; first += tile) {
                const int rows = least(tile, run_.length - first);
                float tops[tile] = {}, shares[tile] = {}, mean_pulls[tile] = {};
                for (int row = 0; row < rows; ++row) {
                    Floats total = {};
                    for (int at = 0; at < run_.width; at += lanes)
                        total += fetch(run_.out, head, first + row, at) * fetch(run_.out_grad, head, first + row, at);
                    const float* noted = normalizer(head, first + row);
                    tops[row] = noted[0], shares[row] = noted[1], mean_pulls[row] = added(total);
                }
                pack_rows(queries, run_.query, head, first), pack_down(queries_down, run_.query, head, first);
                pack_rows(grads, run_.out_grad, head, first), pack_down(grads_down, run_.out_grad, head, first);
                clear(to_queries, tile);
                for (int start = 0; start <= first; start += block) {
                    const int count = least(block, first + tile - start);
                    score(scores, queries, keys, start, count);
                    hide_later(scores, first - start);
                    score(pulls, grads, values, start, count);
                    for (int even = 0; even < tile; even += 2)
                        for (int at = 0; at < count; at += lanes) {
                            Floats weight[2], slope[2];
                            for (int row = even; row < even + 2; ++row) {
                                const int place = row * pitch + at;
                                weight[row % 2] = power_of_two((load(scores + place) - tops[row]) * factor_) * shares[row];
                                slope[row % 2] = weight[row % 2] * (load(pulls + place) - mean_pulls[row]);
                                Form::put(slopes + row * pitch, at, slope[row % 2]);
                            }
                            Form::put_two(weights_down + even / per_word * pitch + at, pitch, weight[0], weight[1]);
                            Form::put_two(slopes_down + even / per_word * pitch + at, pitch, slope[0], slope[1]);
                        }
                    const size_t place = size_t(start) * width_;
                    multiply(to_values + place, width_, {weights_down, 1, pitch}, grads_down, count, width_, tile, true);
                    multiply(to_keys + place, width_, {slopes_down, 1, pitch}, queries_down, count, width_, tile, true);
                    multiply(to_queries, width_, {slopes, pitch, 1}, keys_down + start * words_, tile, width_, count, true);
                }
                for (int row = 0; row < rows; ++row)
                    unpack(run_.query_grad, head, first + row, to_queries + row * width_, run_.scale);
            }
        for (int row = 0; row < run_.length; ++row) {
            unpack(run_.key_grad, 0, row, to_keys + size_t(row) * width_, run_.scale);
            unpack(run_.value_grad, 0, row, to_values + size_t(row) * width_, 1);
        }
    }

private:
    using Form = Packed<T>;
    static constexpr int per_word = Form::per_word;

    static int padded(int count) { return (count + tile - 1) / tile * tile; }

    template <class Item = uint32_t>
    Item* take(size_t count) {
        free_ += count;
        return reinterpret_cast<Item*>(free_ - count);
    }

    void clear(float* rows, int count) const { __builtin_memset(rows, 0, sizeof(float) * count * width_); }

    // A query's top score, and the inverse of its weights' sum.
    float* normalizer(int head, int row) const { return run_.normalizers.at<float>(head, row); }

    // Zeros beyond the document and beyond the head's width.
    INLINE Floats fetch(const Heads& from, int head, int row, int column) const {
        if (row >= run_.length || column >= run_.width) return Floats{};
        return load(from.at<T>(head, row) + column, least(lanes, run_.width - column));
    }

    void unpack(const Heads& to, int head, int row, const float* sums, float factor) const {
        for (int at = 0; at < run_.width; at += lanes)
            store(to.at<T>(head, row) + at, load(sums + at) * factor, least(lanes, run_.width - at));
    }

    // A tile whose words run along its rows: for sums over the width.
    void pack_rows(uint32_t* to, const Heads& from, int head, int first) const {
        for (int row = 0; row < tile; ++row)
            for (int at = 0; at < width_; at += lanes) Form::put(to + row * words_, at, fetch(from, head, first + row, at));
    }

    // A tile whose words run down its columns: for sums over positions.
    void pack_down(uint32_t* to, const Heads& from, int head, int first) const {
        for (int row = 0; row < tile; row += 2)
            for (int at = 0; at < width_; at += lanes)
                Form::put_two(to + row * words_ + at, width_, fetch(from, head, first + row, at),
                              fetch(from, head, first + row + 1, at));
    }

    const uint32_t* interleaved(const Heads& from) {
        uint32_t* to = take(size_t(length_) * words_);
        for (int first = 0; first < length_; first += tile) pack_down(to + first * words_, from, 0, first);
        return to;
    }

    // Each tile, transposed.
    const uint32_t* columns(const Heads& from, uint32_t* spare) {
        uint32_t* to = take(size_t(length_) * words_);
        for (int first = 0; first < length_; first += tile) {
            pack_rows(spare, from, 0, first);
            for (int word = 0; word < words_; ++word)
                for (int row = 0; row < tile; ++row) to[first * words_ + word * tile + row] = spare[row * words_ + word];
        }
        return to;
    }

    void score(float* scores, const uint32_t* rows, const uint32_t* tiles, int start, int count) const {
        for (int at = 0; at < count; at += tile)
            multiply(scores + at, pitch, {rows, words_, 1}, tiles + (start + at) * words_, tile, tile, width_, false);
    }

    static void hide_later(float* scores, int diagonal) {
        for (int row = 0; diagonal < block && row < tile; ++row)
            for (int at = 0; at < tile; at += lanes) {
                float* place = scores + row * pitch + diagonal + at;
                store(place, lane_numbers() > float(row - at) ? all(-__builtin_inff()) : load(place));
            }
    }

    // out [rows, width] = or += left [rows, terms] x right [terms, width].
    static INLINE void multiply(float* out, int stride, Factor left, const uint32_t* right, int rows, int width,
                                int terms, bool adds) {
#ifdef VARIANT_AMX
        if constexpr (per_word == 2) return multiply_tiles(out, stride, left, right, rows, width, terms, adds);
#endif
        for (int column = 0; column < width; column += 2 * lanes)
            for (int first = 0; first < rows; first += panel) {
                float* corner = out + first * stride + column;
                const uint32_t *a = left.words + first * left.row_stride, *b = right + column;
                Floats sums[2 * panel];
                UNROLLED for (int at = 0; at < 2 * panel; ++at)
                    sums[at] = adds ? load(corner + at / 2 * stride + at % 2 * lanes) : Floats{};
                for (int term = 0; term < terms; term += per_word, a += left.step, b += width) {
                    const Words low = read<Words>(b), high = read<Words>(b + lanes);
                    UNROLLED for (int row = 0; row < panel; ++row) {
                        const Words each = Words{} + a[row * left.row_stride];
                        sums[2 * row] = Form::multiply_add(sums[2 * row], each, low);
                        sums[2 * row + 1] = Form::multiply_add(sums[2 * row + 1], each, high);
                    }
                }
                UNROLLED for (int at = 0; at < 2 * panel; ++at) store(corner + at / 2 * stride + at % 2 * lanes, sums[at]);
            }
    }

#ifdef VARIANT_AMX
    static INLINE void multiply_tiles(float* out, int stride, Factor left, const uint32_t* right, int rows, int width,
                                      int terms, bool adds) {
        alignas(64) uint32_t turned[tile * lanes];  // a factor whose words run down has one tile of terms
        for (int first = 0; first < rows; first += tile) {
            Factor a = {left.words + first * left.row_stride, left.row_stride, 1};
            if (left.step != 1) {
                for (int half = 0; half < tile; half += lanes) {
                    Words square[lanes];
                    UNROLLED for (int at = 0; at < lanes; ++at) square[at] = read<Words>(a.words + at * left.step + half);
                    transpose(square);
                    UNROLLED for (int at = 0; at < lanes; ++at) write(turned + (half + at) * lanes, square[at]);
                }
                a = {turned, lanes, 1};
            }
            for (int column = 0; column < width; column += tile) {
                float* corner = out + first * stride + column;
                adds ? Tiles::load(corner, stride) : Tiles::clear();
                for (int word = 0; word < terms / 2; word += lanes)
                    Tiles::add(a.words + word, a.row_stride, right + word * width + column, width);
                Tiles::store(corner, stride);
            }
        }
    }

    const Tiles tiles_;
#endif

    const AttentionRun run_;
    const int width_, words_, length_;  // padded to whole tiles
    const float factor_;                // of a score, to give an exponent of two
    float* free_;
};

// An upper bound of what `backward` takes, in floats.
size_t attention_scratch(int length, int width) {
    return size_t(5) * ((size_t(length) + 2 * tile) * (width + tile) + tile * pitch);
}

}  // namespace
}  // namespace phalanx
