// The GPUs' memory and pinned memory, and the check that accesses to a GPU's memory are ordered.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "streams.h"

namespace simulated {

constexpr int64_t kGpuBytes = int64_t{80} << 30;
constexpr char kPoison = char(0xFF);  // NaN in every floating-point type, and -1 in integers

// Allocates on the current stream of the current GPU. New memory holds poison.
c10::Allocator* gpu_allocator();
c10::Allocator* pinned_allocator();

// Returns what keeps the pinned block around `address` alive, or null if the address is not pinned.
std::shared_ptr<char> pinned_block(const void* address);

// A CPU tensor on the same memory. It keeps the bytes alive, but not the allocation as the program sees it.
at::Tensor host_alias(const at::Tensor& tensor);

// Each reports an earlier access to the same bytes that the launch is not ordered after, unless both only read.
void note_read(const Launch& launch, const at::Tensor& tensor);
void note_write(const Launch& launch, const at::Tensor& tensor);
void record_stream(const c10::DataPtr& memory, StreamIndex stream);

struct MemoryStats {
  int64_t allocated = 0, peak = 0;
};

MemoryStats memory_stats(c10::DeviceIndex gpu);
void reset_peak(c10::DeviceIndex gpu);
int64_t pinned_bytes();

}  // namespace simulated
