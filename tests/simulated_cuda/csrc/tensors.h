// The operators that make, resize and view CUDA tensors, and so cannot run on aliases.
#pragma once

#include <ATen/core/Tensor.h>

namespace simulated {

const at::Tensor& resize_tensor(const at::Tensor& tensor, c10::IntArrayRef sizes,
                                std::optional<c10::MemoryFormat> format);
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace simulated
