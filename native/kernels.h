// The inner loops, as one table of functions for each instruction set. They take any alignment and any length.
#pragma once

#include <cstddef>
#include <cstdint>

namespace phalanx {

enum class Type : int { f32, bf16, f16, f64, i64 };

// An Adam step with its bias corrections folded in.
struct AdamStep {
    float grad_scale, l2, decay, beta2, rest1, rest2, step_size, inverse_root, eps;
};

enum class Moments : int { f32 = 4, bf16 = 2, int8 = 1 };  // each is its number of bytes
constexpr int moment_block = 64;                           // int8 moments that share their scales

struct AdamRun {
    float* master;
    void *exp_avg, *exp_avg_sq;
    const void* grad;
    Type grad_type;
    void* copy;  // may be null
    Type copy_type;
    size_t count;
    Moments moments;
    int32_t* scales;   // of int8 moments
    uint32_t counter;  // the first element's, for the random bits that round narrow moments
};

// Some heads of one document. Strides are in bytes.
struct Heads {
    char* data;
    ptrdiff_t head_stride, row_stride;

    template <class T>
    __attribute__((always_inline)) T* at(int head, int row) const {
        return reinterpret_cast<T*>(data + head * head_stride + row * row_stride);
    }
};

// One head of keys and values, with its `group` of query heads. Without gradients it is the forward pass.
struct AttentionRun {
    Heads query, key, value, out;
    Heads normalizers;  // two floats a query, from forward for backward
    Heads out_grad, query_grad, key_grad, value_grad;
    int length, width, group;
    float scale;
    Type type;
};

// In forward, any `addend` is added to the input first, and that sum is written to `total`. With a `grad`, `out` becomes
// the input's gradient plus any `addend`, and the weight's is added to `weight_sums` unless that is null.
struct NormRun {
    const char *input, *addend, *weight, *grad;
    char *out, *total;
    float* weight_sums;
    size_t rows, width;
    float eps;
    Type type;
};

// out = silu(gate) * up. With buffers for their gradients, `out` holds its own gradient.
// `out` is dense. The rows of the others are `stride` elements apart, as when they are halves of one matrix.
struct GateRun {
    void *gate, *up, *out, *gate_grad, *up_grad;
    size_t width, stride;
    Type type;
};

// Rotates the halves of each head at one position. `transposed` makes it the backward pass.
struct RotaryRun {
    const char *input, *cos, *sin;
    char* out;
    size_t heads, width;
    bool transposed;
    Type type;
};

// An operand of a matmul, as the lines that become the result's rows or columns. One of its strides, in elements, is 1.
struct Lines {
    const char* data;
    ptrdiff_t line_stride, term_stride;
    int count;
};

// out = left x right + bias, all in bf16.
struct ProductRun {
    Lines left, right;
    const char* bias;  // may be null
    char* out;
    ptrdiff_t out_stride;
    int terms;
};

struct Kernels {
    const char* name;
    void (*adam)(const AdamRun& run, const AdamStep& step);
    double (*sum_of_squares)(const void* values, Type type, size_t count);
    // Adds two or more terms in their order and divides, in at least fp32, and rounds once. `out` may be one of them.
    // Integers are not divided.
    void (*sum)(void* out, const void* const* terms, int term_count, Type type, size_t count, double divisor);
    void (*accumulate)(float* total, const void* term, Type type, size_t count);
    size_t (*attention_scratch)(int length, int width);
    void (*attend)(const AttentionRun& run, float* scratch);
    void (*rms_norm)(const NormRun& run);
    void (*add_rows)(const float* rows, size_t count, size_t width, void* out, Type type);
    void (*swiglu)(const GateRun& run, size_t start, size_t count);  // of elements in one row
    // Of one row. If it `trains`, the logits become their gradient.
    float (*cross_entropy)(void* logits, Type type, size_t width, size_t label, bool trains);
    void (*rotate)(const RotaryRun& run);
    // Both are null unless the CPU multiplies bf16 in pairs.
    size_t (*product_scratch)(int rows, int columns, int terms);
    void (*multiply)(const ProductRun& run, float* scratch);
};

size_t size_of(Type type);

// The variants that this CPU runs, best first, ending in null.
const Kernels* const* variants();
const Kernels& kernels();
void use_variant(const char* name);

}  // namespace phalanx
