// Enough of sparse COO tensors for an embedding's gradient. Torch's generic kernels work on the dense parts.
#include <ATen/ATen.h>
#include <ATen/NativeFunctions.h>
#include <torch/library.h>

namespace simulated {
namespace {

at::Tensor& add_sparse_out(const at::Tensor& first, const at::Tensor& second, const c10::Scalar& alpha,
                           at::Tensor& out) {
  at::Tensor indices = second._indices(), values = second._values().mul(alpha);
  if (first.is_sparse()) {
    indices = at::cat({first._indices(), indices}, 1);
    return out.copy_(
        at::_sparse_coo_tensor_unsafe(indices, at::cat({first._values(), values}), first.sizes(), first.options()));
  }
  if (!out.is_same(first)) out.resize_as_(first).copy_(first);
  c10::List<std::optional<at::Tensor>> by_dimension;
  for (const at::Tensor& row : indices.unbind()) by_dimension.push_back(row);
  return out.index_put_(by_dimension, values.to(out.scalar_type()), /*accumulate=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  using Sizes = at::OptionalIntArrayRef;
  using FromDense = at::Tensor (*)(const at::Tensor&, std::optional<c10::Layout>, Sizes, std::optional<int64_t>);
  library.impl("_to_sparse", static_cast<FromDense>(at::native::dense_to_sparse));
  library.impl("_to_sparse.sparse_dim",
               static_cast<at::Tensor (*)(const at::Tensor&, int64_t)>(at::native::dense_to_sparse));
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  namespace native = at::native;
  library.impl("_sparse_coo_tensor_with_dims", native::new_with_dims_sparse);
  library.impl("_sparse_coo_tensor_with_dims_and_tensors", native::new_with_dims_and_tensor_sparse_symint);
  library.impl("empty.memory_format", native::empty_sparse);
  library.impl("empty_like", native::empty_like_sparse_coo);
  library.impl("_indices", native::_indices_sparse);
  library.impl("_values", native::_values_sparse);
  library.impl("indices", native::indices_sparse);
  library.impl("values", native::values_sparse);
  library.impl("_nnz", native::_nnz_sparse);
  library.impl("sparse_dim", native::sparse_dim_sparse);
  library.impl("dense_dim", native::dense_dim_sparse);
  library.impl("is_coalesced", native::is_coalesced_sparse);
  library.impl("_coalesced_", native::_coalesced_sparse_);
  library.impl("clone", native::clone_sparse);
  library.impl("copy_", native::copy_sparse_wrapper_);
  library.impl("copy_sparse_to_sparse_", native::copy_sparse_);
  library.impl("_to_dense", native::sparse_to_dense);
  library.impl("add.Tensor", native::add_sparse);
  library.impl("add_.Tensor", native::add_sparse_);
  library.impl("add.out", add_sparse_out);
}

}  // namespace simulated
