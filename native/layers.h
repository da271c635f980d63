// Runs the kernels of a transformer's layers on whole tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"

namespace phalanx {

// A tensor [batch, heads, positions, width] whose last stride is 1. Strides are in bytes.
struct Strided {
    char* data;
    ptrdiff_t row, head, position;
};

struct Document {
    int row, start, length;
};

struct AttentionShape {
    int heads, key_heads, width;
    float scale;
    Type type;
};

// `tensors` are in the order of AttentionRun's: five for forward, nine for backward.
void attend(const std::vector<Strided>& tensors, const std::vector<Document>& documents, AttentionShape shape, int threads);

// `weight_grad` is null in forward, and for a frozen weight.
void rms_norm(const NormRun& run, void* weight_grad, int threads);

void swiglu(const GateRun& run, size_t count, int threads);

// The angles repeat after `period` positions.
void rotate(const RotaryRun& run, size_t positions, size_t period, int threads);

void multiply(const ProductRun& run, int threads);

void cross_entropy(char* logits, const int64_t* labels, float* losses, size_t rows, size_t width, bool trains, Type type,
                   int threads);

}  // namespace phalanx
