#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "copies.h"
#include "memory.h"

namespace simulated {
namespace {

const c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<c10::Device> device, std::optional<bool> pinned,
                 std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(sizes, gpu_allocator(), kCudaKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(sizes, strides, gpu_allocator(), kCudaKeys, c10::dtype_or_default(dtype));
}

void grow_storage_to_fit(const at::Tensor& tensor) {
  size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  TORCH_CHECK(tensor.device() == storage.device(), "Attempted to set the storage of a tensor on device \"",
              tensor.device(), "\" to a storage on different device \"", storage.device(), "\".");
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.data()) {
    impl->set_sizes_and_strides(sizes, strides);
  } else {
    impl->set_sizes_contiguous(sizes);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

at::Tensor& set_empty(at::Tensor& tensor) { return set_storage(tensor, tensor.new_empty({0}).storage(), 0, {0}, {}); }

void record_tensor_on(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), index_of(stream));
}

at::Tensor bytes_of(c10::Storage storage, int64_t count) {
  auto dtype = caffe2::TypeMeta::Make<uint8_t>();
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kCudaKeys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return tensor;
}

}  // namespace

const at::Tensor& resize_tensor(const at::Tensor& tensor, c10::IntArrayRef sizes,
                                std::optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage_to_fit(tensor);
  return tensor;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  c10::Storage fresh(c10::Storage::use_byte_size_t{}, bytes, gpu_allocator());
  if (size_t kept = std::min(bytes, storage.nbytes())) {
    at::Tensor target = bytes_of(fresh, kept);
    copy_tensor(target, bytes_of(storage, kept), /*non_blocking=*/true);
  }
  storage.set_data_ptr_noswap(std::move(fresh.mutable_data_ptr()));
  storage.set_nbytes(bytes);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_tensor);
  library.impl("copy_", copy_tensor);
  library.impl("record_stream", record_tensor_on);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

}  // namespace simulated
