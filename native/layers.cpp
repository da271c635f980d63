// Work is cut into tasks that do not depend on the number of threads, so neither does any result.
//
// These calls are short and come between torch's own, so they use OpenMP, whose threads torch keeps awake.
#include "layers.h"

#include <algorithm>
#include <memory>

namespace phalanx {
namespace {

constexpr size_t gate_length = 1 << 15, norm_rows = 64, rotary_length = 64, line_bytes = 64;
constexpr int block_rows = 512, block_columns = 1024, block_grain = 32;  // of a matmul

// Calls body(task, thread).
template <class Body>
void for_each_task(size_t count, [[maybe_unused]] int threads, Body body) {
    int joined = 0;
#pragma omp parallel num_threads(threads) if (threads > 1 && count > 1)
    {
        const int thread = __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED);
#pragma omp for schedule(dynamic)
        for (size_t task = 0; task < count; ++task) body(task, thread);
    }
}

float* aligned(float* memory) { return memory + -reinterpret_cast<uintptr_t>(memory) % line_bytes / sizeof(float); }

int parts_of(int count, int most) { return (count + most - 1) / most; }

}  // namespace

void attend(const std::vector<Strided>& tensors, const std::vector<Document>& documents, AttentionShape shape, int threads) {
    const Kernels& chosen = kernels();
    int longest = 0;
    for (const Document& document : documents) longest = std::max(longest, document.length);
    const size_t floats = (chosen.attention_scratch(longest, shape.width) / line_bytes + 1) * line_bytes;
    const std::unique_ptr<float[]> memory(new float[floats * threads + line_bytes]);
    float* scratch = aligned(memory.get());
    const int group = shape.heads / shape.key_heads;
    for_each_task(documents.size() * shape.key_heads, threads, [&](size_t task, int thread) {
        const Document& document = documents[task / shape.key_heads];
        auto heads = [&](size_t index, int each) {
            if (index >= tensors.size()) return Heads{};
            const Strided& of = tensors[index];
            const ptrdiff_t head = task % shape.key_heads * each;
            return Heads{of.data + document.row * of.row + head * of.head + document.start * of.position, of.head, of.position};
        };
        chosen.attend({heads(0, group), heads(1, 1), heads(2, 1), heads(3, group), heads(4, group), heads(5, group),
                       heads(6, group), heads(7, 1), heads(8, 1), document.length, shape.width, group, shape.scale, shape.type},
                      scratch + floats * thread);
    });
}

void rms_norm(const NormRun& whole, void* weight_grad, int threads) {
    const size_t tasks = (whole.rows + norm_rows - 1) / norm_rows;
    std::vector<float> sums(weight_grad ? tasks * whole.width : 0);  // a row for each task
    for_each_task(tasks, threads, [&](size_t task, int) {
        const size_t first = task * norm_rows, offset = first * whole.width * size_of(whole.type);
        NormRun run = whole;
        run.input += offset, run.out += offset, run.rows = std::min(norm_rows, whole.rows - first);
        if (run.addend) run.addend += offset;
        if (run.total) run.total += offset;
        if (run.grad) run.grad += offset;
        if (weight_grad) run.weight_sums = sums.data() + task * whole.width;
        kernels().rms_norm(run);
    });
    if (weight_grad) kernels().add_rows(sums.data(), tasks, whole.width, weight_grad, whole.type);
}

void swiglu(const GateRun& run, size_t count, int threads) {
    for_each_task((count + gate_length - 1) / gate_length, threads, [&](size_t task, int) {
        const size_t end = std::min(count, (task + 1) * gate_length);
        for (size_t start = task * gate_length, length; start < end; start += length)
            kernels().swiglu(run, start, length = std::min(end - start, run.width - start % run.width));
    });
}

void rotate(const RotaryRun& whole, size_t positions, size_t period, int threads) {
    const size_t head_bytes = whole.width * size_of(whole.type);
    for_each_task((positions + rotary_length - 1) / rotary_length, threads, [&](size_t task, int) {
        for (size_t at = task * rotary_length; at < std::min(positions, (task + 1) * rotary_length); ++at) {
            RotaryRun run = whole;
            run.input += at * whole.heads * head_bytes, run.out += at * whole.heads * head_bytes;
            run.cos += at % period * head_bytes, run.sin += at % period * head_bytes;
            kernels().rotate(run);
        }
    });
}

// A matmul's blocks do depend on the threads, but each sum lies in one block, and runs in the same order in any.
void multiply(const ProductRun& whole, int threads) {
    const Kernels& chosen = kernels();
    const int rows = whole.left.count, columns = whole.right.count, bytes = size_of(Type::bf16);
    int down = parts_of(rows, block_rows), across = parts_of(columns, block_columns);
    while (down * across % threads && down * across < 4 * threads) ++(rows / down > columns / across ? down : across);
    const int height = parts_of(rows, down * block_grain) * block_grain;
    const int width = parts_of(columns, across * block_grain) * block_grain;
    across = parts_of(columns, width);
    const size_t floats = chosen.product_scratch(height, width, whole.terms);
    thread_local std::vector<float> memory;  // kept, and so still in a cache: at most 3 MB for each thread
    if (memory.size() < floats * threads + line_bytes) memory = std::vector<float>(floats * threads + line_bytes);
    float* const scratch = aligned(memory.data());
    for_each_task(size_t(parts_of(rows, height)) * across, threads, [&](size_t task, int thread) {
        const ptrdiff_t row = task / across * height, column = task % across * width;
        ProductRun run = whole;
        run.left.data += row * run.left.line_stride * bytes, run.left.count = std::min<int>(height, rows - row);
        run.right.data += column * run.right.line_stride * bytes, run.right.count = std::min<int>(width, columns - column);
        run.out += (row * run.out_stride + column) * bytes;
        if (run.bias) run.bias += column * bytes;
        chosen.multiply(run, scratch + floats * thread);
    });
}

void cross_entropy(char* logits, const int64_t* labels, float* losses, size_t rows, size_t width, bool trains, Type type,
                   int threads) {
    for_each_task(rows, threads, [&](size_t row, int) {
        losses[row] = kernels().cross_entropy(logits + row * width * size_of(type), type, width, labels[row], trains);
    });
}

}  // namespace phalanx
