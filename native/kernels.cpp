// The inner loops, written once and compiled for each instruction set.
//
// No standard-library template may be used here: its one shared copy could hold this variant's instructions.
#include "kernels.h"

#include "adam.h"
#include "attention.h"
#include "rowwise.h"
#include "vectors.h"
#if defined(VARIANT_AMX)
#include "tile_product.h"
#elif defined(VARIANT_AVX512_BF16)
#include "pair_product.h"
#endif

namespace phalanx {
namespace {

template <class Body>
INLINE void with_format(Type type, Body body) {
    if (type == Type::f32) body(float{});
    if (type == Type::bf16) body(BFloat16{});
    if (type == Type::f16) body(Float16{});
}

void adam(const AdamRun& run, const AdamStep& step) {
    with_format(run.grad_type, [&](auto grad) {
        with_format(run.copy_type, [&](auto copy) {
            using Grad = decltype(grad);
            using Copy = decltype(copy);
            if (run.moments == Moments::f32) adam_as<Grad, Copy, float>(run, step);
            if (run.moments == Moments::bf16) adam_as<Grad, Copy, BFloat16>(run, step);
            if (run.moments == Moments::int8) adam_in_blocks<Grad, Copy>(run, step);
        });
    });
}

// In doubles, where no float's square overflows or rounds.
template <class T>
double squares_as(const T* values, size_t count) {
    Doubles sums[4] = {};
    auto add = [&](Floats x, int pair) __attribute__((always_inline)) {
        sums[2 * pair] += lower(x) * lower(x);
        sums[2 * pair + 1] += upper(x) * upper(x);
    };
    size_t done = 0;
    for (; done + 2 * lanes <= count; done += 2 * lanes) {
        __builtin_prefetch(values + done + 4 * ahead);
        add(load(values + done), 0);
        add(load(values + done + lanes), 1);
    }
    for_each_vector(count - done, [&](size_t at, int some) { add(load(values + done + at, some), 0); });
    Doubles lane_sums = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double total = 0;
    for (int lane = 0; lane < lanes / 2; ++lane) total += lane_sums[lane];
    return total;
}

double sum_of_squares(const void* values, Type type, size_t count) {
    double total = 0;
    with_format(type, [&](auto format) { total = squares_as(static_cast<const decltype(format)*>(values), count); });
    return total;
}

template <class T>
void sum_narrow(T* out, const void* const* terms, int term_count, size_t count, float divisor) {
    const T *first = static_cast<const T*>(terms[0]), *second = static_cast<const T*>(terms[1]);
    for_each_vector(count, [&](size_t at, int some) __attribute__((always_inline)) {
        Floats total = load(first + at, some) + load(second + at, some);
        for (int term = 2; term < term_count; ++term) total += load(static_cast<const T*>(terms[term]) + at, some);
        if (divisor != 1) total /= divisor;
        store(out + at, total, some);
    });
}

template <class T>
void sum_wide(T* out, const void* const* terms, int term_count, size_t count, T divisor) {
    for (size_t at = 0; at < count; ++at) {
        T total = static_cast<const T*>(terms[0])[at];
        for (int term = 1; term < term_count; ++term) total += static_cast<const T*>(terms[term])[at];
        out[at] = divisor == 1 ? total : total / divisor;
    }
}

void sum(void* out, const void* const* terms, int term_count, Type type, size_t count, double divisor) {
    if (type == Type::f64) sum_wide(static_cast<double*>(out), terms, term_count, count, divisor);
    if (type == Type::i64) sum_wide<uint64_t>(static_cast<uint64_t*>(out), terms, term_count, count, 1);  // may wrap
    with_format(type, [&](auto format) {
        sum_narrow(static_cast<decltype(format)*>(out), terms, term_count, count, float(divisor));
    });
}

void accumulate(float* total, const void* term, Type type, size_t count) {
    with_format(type, [&](auto format) {
        auto values = static_cast<const decltype(format)*>(term);
        for_each_vector(count, [&](size_t at, int some) __attribute__((always_inline)) {
            __builtin_prefetch(total + at + ahead);
            store(total + at, load(total + at, some) + load(values + at, some), some);
        });
    });
}

void attend(const AttentionRun& run, float* scratch) {
    with_format(run.type, [&](auto format) {
        Attention<decltype(format)> attention(run, scratch);
        run.out_grad.data ? attention.backward() : attention.forward();
    });
}

void rms_norm(const NormRun& run) {
    with_format(run.type, [&](auto format) { rms_norm_as<decltype(format)>(run); });
}

void add_rows(const float* rows, size_t count, size_t width, void* out, Type type) {
    with_format(type, [&](auto format) { add_rows_as(rows, count, width, static_cast<decltype(format)*>(out)); });
}

void swiglu(const GateRun& run, size_t start, size_t count) {
    with_format(run.type, [&](auto format) { swiglu_as<decltype(format)>(run, start, count); });
}

float cross_entropy(void* logits, Type type, size_t width, size_t label, bool trains) {
    float loss = 0;
    with_format(type, [&](auto format) { loss = cross_entropy_as(static_cast<decltype(format)*>(logits), width, label, trains); });
    return loss;
}

void rotate(const RotaryRun& run) {
    with_format(run.type, [&](auto format) { rotate_as<decltype(format)>(run); });
}

#ifdef VARIANT_AVX512_BF16
constexpr auto product_scratch = Product::scratch_floats;
void multiply(const ProductRun& run, float* scratch) { Product(run, scratch).multiply(); }
#else
constexpr std::nullptr_t product_scratch{}, multiply{};
#endif

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)
extern const Kernels VARIANT = {NAME_OF(VARIANT), adam, sum_of_squares, sum, accumulate,
                                attention_scratch, attend, rms_norm, add_rows, swiglu, cross_entropy, rotate,
                                product_scratch, multiply};

}  // namespace phalanx
