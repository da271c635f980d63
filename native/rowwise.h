// A transformer's RMSNorm, SwiGLU, rotary embeddings and cross-entropy, in fp32 and without temporaries.
// Part of kernels.cpp.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace phalanx {
namespace {

template <class T>
void rms_norm_as(const NormRun run) {
    const T* weight = reinterpret_cast<const T*>(run.weight);
    for (size_t start = 0; start < run.rows * run.width; start += run.width) {
        const T* input = reinterpret_cast<const T*>(run.input) + start;
        T* out = reinterpret_cast<T*>(run.out) + start;
        const T* addend = run.addend ? reinterpret_cast<const T*>(run.addend) + start : nullptr;
        if (addend && !run.grad) {  // the norm is of the rounded sum, as in the model's own code
            T* total = reinterpret_cast<T*>(run.total) + start;
            for_each_vector(run.width, [&](size_t at, int some) __attribute__((always_inline)) {
                store(total + at, load(input + at, some) + load(addend + at, some), some);
            });
            input = total;
        }
        Floats squares = {}, pulls = {};
        for_each_vector(run.width, [&](size_t at, int some) __attribute__((always_inline)) {
            squares += load(input + at, some) * load(input + at, some);
        });
        const float inverse = 1 / __builtin_sqrtf(added(squares) / run.width + run.eps);
        if (!run.grad) {
            for_each_vector(run.width, [&](size_t at, int some) __attribute__((always_inline)) {
                store(out + at, load(input + at, some) * inverse * load(weight + at, some), some);
            });
            continue;
        }
        const T* grad = reinterpret_cast<const T*>(run.grad) + start;
        for_each_vector(run.width, [&](size_t at, int some) __attribute__((always_inline)) {
            const Floats term = load(grad + at, some) * (load(input + at, some) * inverse);
            if (run.weight_sums) store(run.weight_sums + at, load(run.weight_sums + at, some) + term, some);
            pulls += term * load(weight + at, some);
        });
        const float along = added(pulls) / run.width * inverse;
        for_each_vector(run.width, [&](size_t at, int some) __attribute__((always_inline)) {
            const Floats pull = load(grad + at, some) * load(weight + at, some);
            const Floats own = (pull - load(input + at, some) * along) * inverse;
            store(out + at, addend ? own + load(addend + at, some) : own, some);
        });
    }
}

template <class T>
void add_rows_as(const float* rows, size_t count, size_t width, T* out) {
    for_each_vector(width, [&](size_t at, int some) __attribute__((always_inline)) {
        Doubles low = {}, high = {};
        for (size_t row = 0; row < count; ++row) {
            const Floats term = load(rows + row * width + at, some);
            low += lower(term), high += upper(term);
        }
        Floats total = {};
        for (int lane = 0; lane < lanes / 2; ++lane) total[lane] = low[lane], total[lanes / 2 + lane] = high[lane];
        store(out + at, total, some);
    });
}

INLINE Floats sigmoid(Floats x) {
    const Floats small = power_of_two((x < 0 ? x : -x) * log2_e);
    return (x < 0 ? small : all(1)) / (1 + small);
}

template <class T>
void swiglu_as(const GateRun run, size_t start, size_t count) {
    const size_t offset = start / run.width * run.stride + start % run.width;
    auto from = [offset](void* data) { return static_cast<T*>(data) + offset; };
    const T *gate = from(run.gate), *up = from(run.up);
    T* out = static_cast<T*>(run.out) + start;
    if (!run.gate_grad)
        return for_each_vector(count, [&](size_t at, int some) __attribute__((always_inline)) {
            const Floats x = load(gate + at, some);
            store(out + at, x * sigmoid(x) * load(up + at, some), some);
        });
    T *gate_grad = from(run.gate_grad), *up_grad = from(run.up_grad);
    for_each_vector(count, [&](size_t at, int some) __attribute__((always_inline)) {
        const Floats x = load(gate + at, some), open = sigmoid(x), pull = load(out + at, some) * open;
        store(gate_grad + at, pull * load(up + at, some) * (1 + x * (1 - open)), some);
        store(up_grad + at, pull * x, some);
    });
}

template <class T>
void rotate_as(const RotaryRun run) {
    const size_t half = run.width / 2;
    const T *cos = reinterpret_cast<const T*>(run.cos), *sin = reinterpret_cast<const T*>(run.sin);
    for_each_vector(half, [&](size_t at, int some) __attribute__((always_inline)) {
        const Floats keep_first = load(cos + at, some), keep_second = load(cos + half + at, some);
        const Floats up = -load(sin + at, some), down = load(sin + half + at, some);
        const Floats to_first = run.transposed ? down : up, to_second = run.transposed ? up : down;
        for (size_t place = at; place < run.heads * run.width; place += run.width) {
            const T* input = reinterpret_cast<const T*>(run.input) + place;
            T* out = reinterpret_cast<T*>(run.out) + place;
            const Floats first = load(input, some), second = load(input + half, some);
            store(out, first * keep_first + second * to_first, some);
            store(out + half, second * keep_second + first * to_second, some);
        }
    });
}

template <class T>
float cross_entropy_as(T* logits, size_t width, size_t label, bool trains) {
    auto read = [&](size_t at, int some) __attribute__((always_inline)) {
        const Floats x = load(logits + at, some);
        return some == lanes ? x : lane_numbers() < float(some) ? x : all(-__builtin_inff());
    };
    Floats high = all(-__builtin_inff());
    for_each_vector(width, [&](size_t at, int some) __attribute__((always_inline)) { high = larger(high, read(at, some)); });
    const float top = highest(high), chosen = load(logits + label, 1)[0] - top;
    Doubles sums = {};
    for_each_vector(width, [&](size_t at, int some) __attribute__((always_inline)) {
        const Floats weight = power_of_two((read(at, some) - top) * log2_e);
        sums += lower(weight) + upper(weight);
    });
    double total = 0;
    for (int lane = 0; lane < lanes / 2; ++lane) total += sums[lane];
    const float share = 1 / total;
    const double loss = __builtin_log(total) - chosen;
    if (!trains) return loss;
    for_each_vector(width, [&](size_t at, int some) __attribute__((always_inline)) {
        store(logits + at, power_of_two((read(at, some) - top) * log2_e) * share, some);
    });
    store(logits + label, all(__builtin_expm1(-loss)), 1);
    return loss;
}

}  // namespace
}  // namespace phalanx
