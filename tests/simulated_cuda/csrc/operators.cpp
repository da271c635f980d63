// Registers the fallback for all operators, and the few for which torch takes another path on CUDA than on the CPU.
#include <ATen/ATen.h>
#include <ATen/NativeFunctions.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/linalg_vector_norm_compositeexplicitautogradnonfunctional_dispatch.h>
#include <torch/library.h>

#include "fallback.h"

namespace simulated {
namespace {

// CUDA's fused dropout takes no generator, so the CPU's kernel would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double probability,
                                                  std::optional<bool> trains) {
  double kept = trains.value_or(true) ? 1 - probability : 1;
  at::Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

// The CPU's flash kernel stands in for CUDA's fused ones. Without it torch would build an S x S matrix of scores.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& given_mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool enable_gqa) {
  std::optional<at::Tensor> mask = given_mask && given_mask->defined() ? given_mask : std::nullopt;
  auto choice = at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale, enable_gqa);
  if (choice != int64_t(at::SDPBackend::flash_attention)) {
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale, enable_gqa);
  }
  if (mask && mask->scalar_type() == at::kBool) {
    mask = at::zeros_like(*mask, query.options()).masked_fill(mask->logical_not(), -INFINITY);
  }
  return std::get<0>(
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, is_causal, mask, scale));
}

// CUDA adds in a tree. The CPU's kernel adds in sequence, and is as accurate only in fp64.
at::Tensor vector_norm(const at::Tensor& input, const c10::Scalar& order, at::OptionalIntArrayRef dims, bool keeps_dims,
                       std::optional<c10::ScalarType> dtype) {
  auto norm = at::compositeexplicitautogradnonfunctional::linalg_vector_norm;
  if (!input.is_floating_point()) return norm(input, order, dims, keeps_dims, dtype);
  return norm(input, order, dims, keeps_dims, at::kDouble).to(dtype.value_or(input.scalar_type()));
}

torch::CppFunction cpu_kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); }

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(cpu_kernel()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("native_dropout", native_dropout);
  library.impl("scaled_dot_product_attention", attention);
  library.impl("linalg_vector_norm", vector_norm);
  // A generic decomposition would outrank the fallback. It rounds the norms differently, and warns in the losses.
  for (const char* name : {"native_layer_norm", "native_group_norm", "mse_loss", "smooth_l1_loss"}) {
    library.impl(name, cpu_kernel());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { library.impl("scaled_dot_product_attention", attention); }

}  // namespace simulated
