// Adam's update, with its moments stored in fp32, bf16 or int8. `runtime/moments.py` defines the two narrow forms.
//
// The weight always moves by the new moments before they are rounded.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace phalanx {
namespace {

// Elements by which reads are asked for early: the hardware's own prefetch starts anew at every page.
constexpr size_t ahead = 512;

typedef int32_t Ints __attribute__((vector_size(4 * lanes)));
typedef uint8_t Bytes __attribute__((vector_size(lanes)));

// Moves the moments of `count` elements, and updates their weights and their copies.
template <class Grad, class Copy>
INLINE void update(const AdamRun& run, const AdamStep& step, size_t at, int count, Floats& mean, Floats& square) {
    const Grad* grads = static_cast<const Grad*>(run.grad);
    Copy* copy = static_cast<Copy*>(run.copy);
    __builtin_prefetch(run.master + at + ahead);
    __builtin_prefetch(grads + at + ahead);
    if (copy) __builtin_prefetch(copy + at + ahead);
    Floats weight = load(run.master + at, count), grad = load(grads + at, count) * step.grad_scale;
    if (step.l2 != 0) grad += weight * step.l2;
    mean += (grad - mean) * step.rest1;
    square = square * step.beta2 + step.rest2 * grad * grad;
    weight = weight * step.decay - step.step_size * mean / (root(square) * step.inverse_root + step.eps);
    store(run.master + at, weight, count);
    if (copy) store(copy + at, weight, count);
}

// 32 random bits for each element. The low half rounds the mean, and the high half the square.
INLINE Words random_bits(const AdamRun& run, size_t at) {
    Words x = Words(__builtin_convertvector(lane_numbers(), Ints)) + uint32_t(run.counter + at);
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

INLINE Floats round_to_bf16(Floats x, Words noise) { return x != x ? x : Floats((Words(x) + noise) & 0xffff0000u); }

template <class Grad, class Copy, class Moment>
void adam_as(const AdamRun run, const AdamStep step) {
    Moment *means = static_cast<Moment*>(run.exp_avg), *squares = static_cast<Moment*>(run.exp_avg_sq);
    for_each_vector(run.count, [&](size_t at, int count) __attribute__((always_inline)) {
        __builtin_prefetch(means + at + ahead);
        __builtin_prefetch(squares + at + ahead);
        Floats mean = load(means + at, count), square = load(squares + at, count);
        update<Grad, Copy>(run, step, at, count, mean, square);
        if (sizeof(Moment) == 2) {
            const Words noise = random_bits(run, at);
            mean = round_to_bf16(mean, noise & 0xffff);
            square = round_to_bf16(square, noise >> 16);
        }
        store(means + at, mean, count);
        store(squares + at, square, count);
    });
}

INLINE Ints load_codes(const uint8_t* from, int count) {
    Bytes bytes = {};
    __builtin_memcpy(&bytes, from, count);
    return Ints(widen(__builtin_convertvector(bytes, Halves)));
}

INLINE void store_codes(uint8_t* to, Ints codes, int count) {
    const Bytes bytes = __builtin_convertvector(narrow(Words(codes & 0xff)), Bytes);
    __builtin_memcpy(to, &bytes, count);
}

INLINE int max_of(int one, int other) { return one > other ? one : other; }
INLINE Ints max_of(Ints one, Ints other) { return one > other ? one : other; }
INLINE Ints min_of(Ints one, Ints other) { return one < other ? one : other; }

INLINE int max_of(Ints x) {
    int found = x[0];
    for (int lane = 1; lane < lanes; ++lane) found = max_of(found, x[lane]);
    return found;
}

INLINE Floats with_exponent(Ints biased) { return Floats(biased << 23); }
INLINE int levels_up_to(int bits, int shift) { return (bits + (1 << shift) - 1) >> shift; }

constexpr int32_t magnitude = 0x7fffffff, largest_square = 0x7f000000;
constexpr int32_t largest_ratio = 163 << 23 | 0x7e0000;  // 127 * 2^30

template <class Grad, class Copy>
INLINE void update_block(const AdamRun& run, const AdamStep& step, size_t start, int length) {
    uint8_t* mean_codes = static_cast<uint8_t*>(run.exp_avg) + start;
    uint8_t* square_codes = static_cast<uint8_t*>(run.exp_avg_sq) + start;
    int32_t& scale = run.scales[start / moment_block];
    int base = scale >> 16, shift = 16 + (scale >> 8 & 0xff), exponent = scale & 0xff;
    __builtin_prefetch(mean_codes + ahead);
    __builtin_prefetch(square_codes + ahead);

    Floats means[moment_block / lanes];
    Ints squares[moment_block / lanes], mean_noise[moment_block / lanes];  // a square as the bits of its float
    Ints highs = {}, lows = Ints{} - largest_square;  // `lows` is negated
    for_each_vector(length, [&](size_t at, int count) __attribute__((always_inline)) {
        const Ints code = load_codes(square_codes + at, count), signed_code = (load_codes(mean_codes + at, count) ^ 128) - 128;
        const Ints stored = code == 0 ? Ints{} : (code + (base - 1)) << shift;
        Floats square = Floats(stored), mean = __builtin_convertvector(signed_code, Floats);
        mean = mean * with_exponent(Ints{} + exponent) * with_exponent((stored >> 24) + 63);
        update<Grad, Copy>(run, step, start + at, count, mean, square);
        const Ints bits = min_of(Ints(square) & magnitude, Ints{} + largest_square);
        highs = max_of(highs, bits);
        lows = bits == 0 ? lows : max_of(lows, -bits);
        means[at / lanes] = mean;
        squares[at / lanes] = bits;
    });

    const int high = max_of(highs), low = least(-max_of(lows), high);
    shift = 16;
    for (int finer = 16; finer < 20; ++finer) shift += levels_up_to(high, finer) - (low >> finer) > 254;
    base = max_of(max_of(low >> shift, levels_up_to(high, shift) - 254), 1);
    highs = Ints{};
    for_each_vector(length, [&](size_t at, int count) __attribute__((always_inline)) {
        const Words noise = random_bits(run, start + at);
        const Ints bits = squares[at / lanes];
        const Ints level = max_of((bits + (Ints(noise >> 16) << (shift - 16))) >> shift, Ints{} + base);
        store_codes(square_codes + at, bits == 0 ? Ints{} : level - (base - 1), count);
        const Ints ratio = Ints(means[at / lanes] * with_exponent(191 - (level >> (24 - shift))));
        const Ints size = bits == 0 ? Ints{} : min_of(ratio & magnitude, Ints{} + largest_ratio);
        highs = max_of(highs, size);
        means[at / lanes] = Floats(size | (ratio & ~magnitude));
        mean_noise[at / lanes] = Ints(noise & 0xffff);
    });

    exponent = max_of(((max_of(highs) + 0x1ffff) >> 23) - 6, 97);
    const Floats to_fixed_point = with_exponent(Ints{} + (270 - exponent));  // with 16 bits below a code's unit
    for_each_vector(length, [&](size_t at, int count) __attribute__((always_inline)) {
        const Ints fixed = __builtin_convertvector(means[at / lanes] * to_fixed_point, Ints);
        store_codes(mean_codes + at, (fixed + mean_noise[at / lanes]) >> 16, count);
    });
    scale = base << 16 | (shift - 16) << 8 | exponent;
}

template <class Grad, class Copy>
void adam_in_blocks(const AdamRun run, const AdamStep step) {
    size_t start = 0;
    for (; start + moment_block <= run.count; start += moment_block) update_block<Grad, Copy>(run, step, start, moment_block);
    if (start < run.count) update_block<Grad, Copy>(run, step, start, int(run.count - start));
}

}  // namespace
}  // namespace phalanx
