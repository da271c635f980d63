#include "fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_strided.h>

#include "generators.h"
#include "memory.h"
#include "streams.h"
#include "tensors.h"

namespace simulated {
namespace {

using torch::jit::Stack;
using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

// Returns `value` with `function` applied to each defined tensor in it.
c10::IValue map_tensors(const c10::IValue& value, const TensorFunction& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) mapped.push_back(map_tensors(element, function));
  return mapped;
}

Stack map_tensors(Stack values, const TensorFunction& function) {
  for (auto& value : values) value = map_tensors(value, function);
  return values;
}

std::vector<at::Tensor> tensors_in(const Stack& values) {
  std::vector<at::Tensor> found;
  map_tensors(values, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

bool is_indexing(const std::string& name) { return name == "aten::index" || name == "aten::_index_put_impl_"; }

c10::DeviceIndex gpu_of_call(const std::string& name, const Stack& arguments) {
  std::optional<c10::Device> device;
  auto tensors = tensors_in(arguments);
  for (const auto& tensor : tensors) {
    if (!device && tensor.is_cuda()) device = tensor.device();
  }
  for (const auto& argument : arguments) {
    if (!device && argument.isDevice()) device = argument.toDevice();
  }
  for (const auto& tensor : tensors) {
    bool may_be_on_host =
        !tensor.dim() || (is_indexing(name) && !tensor.is_same(tensors[0]) && !tensor.is_floating_point());
    TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device.value_or(c10::kCUDA), " and ", tensor.device(), "! (in ", name, ")");
  }
  return gpu_of(device.value_or(c10::kCUDA));
}

// Whether CUDA's kernel makes the host wait, for a result or for the size of one.
bool stops_the_host(const c10::OperatorHandle& op, const Stack& arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // Its shape function has waited already, if the indices needed that.
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  if (name == "aten::_index_put_impl_") {
    auto indices = tensors_in({arguments[1]});
    auto is_mask = [](const at::Tensor& index) { return index.scalar_type() == at::kBool; };
    auto is_on_host = [](const at::Tensor& index) { return index.is_cpu(); };
    bool has_host_value = arguments[2].toTensor().is_cpu();
    bool is_masked_fill = indices.size() == 1 && is_mask(indices[0]) && has_host_value && !arguments[3].toBool();
    if (std::ranges::any_of(indices, is_on_host)) return true;
    return !is_masked_fill && (has_host_value || std::ranges::any_of(indices, is_mask));
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_narrow_matmul(const c10::OperatorHandle& op, const Stack& arguments) {
  const std::string& name = op.schema().name();
  if (name != "aten::mm" && name != "aten::addmm" && name != "aten::addmm_" && name != "aten::bmm") return false;
  auto tensors = tensors_in(arguments);
  auto is_alike = [&](const at::Tensor& tensor) { return tensor.scalar_type() == tensors[0].scalar_type(); };
  return at::isReducedFloatingType(tensors[0].scalar_type()) && std::ranges::all_of(tensors, is_alike);
}

// One call of an operator: its arguments as the CPU kernel takes them, and the way back for its results.
class CpuCall {
 public:
  CpuCall(const c10::OperatorHandle& op, Stack arguments, Launch& launch, c10::DeviceIndex gpu)
      : op_(op), arguments_(std::move(arguments)), launch_(launch), device_(c10::kCUDA, gpu) {
    for (size_t index = 0; index < arguments_.size(); index++) {
      const c10::Argument& formal = op.schema().arguments()[index];
      c10::IValue& value = arguments_[index];
      if (formal.name() == "generator") {
        value = at::detail::createCPUGenerator(draw_kernel_seed(value.toOptional<at::Generator>(), gpu));
      } else if (value.isDevice()) {
        value = c10::Device(c10::kCPU);
      } else {
        bool writes = formal.alias_info() && formal.alias_info()->isWrite();
        value = map_tensors(value, [&](const at::Tensor& tensor) { return take(tensor, writes); });
      }
    }
  }

  Stack run_now() {
    Stack results = call(op_, arguments_);
    for (auto& [tensor, alias] : written_) {
      if (tensor.sizes() == alias.sizes() && tensor.const_data_ptr() == alias.const_data_ptr()) continue;
      at::Tensor values = alias.clone();  // The kernel has resized an `out` argument.
      resize_output(tensor, values.sizes());
      host_alias(tensor).copy_(values);
    }
    return map_tensors(results, [&](const at::Tensor& result) {
      if (auto written = written_tensor(result)) return *written;
      at::Tensor output = allocate_like(result);
      host_alias(output).copy_(result);
      return output;
    });
  }

  // Allocates the results now and computes them later. It returns nothing if their shapes cannot be found yet.
  std::optional<Stack> enqueue() {
    std::optional<Stack> shapes = returned_arguments();
    if (!shapes) shapes = results_on_zeros();
    if (!shapes) return std::nullopt;
    std::vector<at::Tensor> targets;  // which are undefined for the results that are arguments
    Stack results = map_tensors(*shapes, [&](const at::Tensor& result) {
      auto written = written_tensor(result);
      at::Tensor output = written ? *written : allocate_like(result);
      targets.push_back(written ? at::Tensor() : host_alias(output));
      return output;
    });
    launch_.enqueue([op = op_, arguments = arguments_, targets] {
      auto computed = tensors_in(call(op, arguments));
      for (size_t index = 0; index < targets.size(); index++) {
        if (targets[index].defined()) targets[index].copy_(computed.at(index));
      }
    });
    return results;
  }

 private:
  static Stack call(const c10::OperatorHandle& op, Stack stack) {
    if (is_narrow_matmul(op, stack)) return multiply_in_fp32(op, stack);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack;
  }

  // It sums in fp32 and rounds once, as a GPU does. Many CPUs' own 16-bit kernels are also ten times slower.
  static Stack multiply_in_fp32(const c10::OperatorHandle& op, const Stack& stack) {
    auto widen = [](const at::Tensor& tensor) { return tensor.to(at::kFloat); };
    at::Tensor product = call(op, map_tensors(stack, widen))[0].toTensor();
    if (!op.schema().is_mutable()) return {product.to(stack[0].toTensor().scalar_type())};
    const at::Tensor& target = (op.schema().overload_name() == "out" ? stack.back() : stack[0]).toTensor();
    return {target.resize_(product.sizes()).copy_(product)};
  }

  at::Tensor take(const at::Tensor& tensor, bool writes) {
    if (!tensor.is_cuda()) return host_alias(tensor).clone();  // A kernel gets a CPU scalar by value.
    (writes ? note_write : note_read)(launch_, tensor);
    at::Tensor& alias = aliases_[tensor.unsafeGetTensorImpl()];
    if (!alias.defined()) alias = host_alias(tensor);
    if (writes) written_.emplace_back(tensor, alias);
    return alias;
  }

  std::optional<at::Tensor> written_tensor(const at::Tensor& result) const {
    for (const auto& [tensor, alias] : written_) {
      if (alias.is_same(result)) return tensor;
    }
    return std::nullopt;
  }

  void resize_output(const at::Tensor& tensor, c10::IntArrayRef sizes) {
    // Growing the storage would launch a copy of its old contents, which would wait for this kernel.
    size_t needed = (tensor.storage_offset() + c10::multiply_integers(sizes)) * tensor.itemsize();
    if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), 0);
    resize_tensor(tensor, sizes, std::nullopt);
    note_write(launch_, tensor);
  }

  at::Tensor allocate_like(const at::Tensor& result) {
    at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    at::Tensor output = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device_));
    note_write(launch_, output);
    return output;
  }

  // Returns the results, if they are all arguments that the kernel need not resize.
  std::optional<Stack> returned_arguments() const {
    if (std::ranges::any_of(written_, [](const auto& pair) { return !pair.first.numel(); })) return std::nullopt;
    Stack results;
    for (const c10::Argument& returned : op_.schema().returns()) {
      auto is_returned = [&](const c10::Argument& formal) {
        return formal.alias_info() && formal.alias_info()->beforeSets() == returned.alias_info()->beforeSets();
      };
      if (!returned.alias_info()) return std::nullopt;
      const auto& formals = op_.schema().arguments();
      results.push_back(arguments_.at(std::ranges::find_if(formals, is_returned) - formals.begin()));
    }
    return results;
  }

  // Finds the shapes of the results by running the kernel on zeros, and resizes `out` arguments as that run did.
  std::optional<Stack> results_on_zeros() {
    std::unordered_map<c10::TensorImpl*, at::Tensor> zeros;
    Stack trial = map_tensors(arguments_, [&](const at::Tensor& tensor) {
      at::Tensor& blank = zeros[tensor.unsafeGetTensorImpl()];
      if (!blank.defined()) blank = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).zero_();
      return blank;
    });
    for (auto& value : trial) {
      if (value.isGenerator()) value = at::detail::createCPUGenerator();
    }
    try {
      trial = call(op_, std::move(trial));
    } catch (const c10::Error&) {
      return std::nullopt;
    }
    for (auto& [tensor, alias] : written_) {
      const at::Tensor& blank = zeros[alias.unsafeGetTensorImpl()];
      if (blank.sizes() != tensor.sizes()) {
        resize_output(tensor, blank.sizes());
        alias.set_(host_alias(tensor));
      }
      trial = map_tensors(trial,
                          [&, &alias = alias](const at::Tensor& each) { return each.is_same(blank) ? alias : each; });
    }
    return trial;
  }

  const c10::OperatorHandle& op_;
  Stack arguments_;
  Launch& launch_;
  c10::Device device_;
  std::unordered_map<c10::TensorImpl*, at::Tensor> aliases_;  // Kernels ask whether two arguments are one tensor.
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;    // each with its alias
};

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  PlainDispatch plain;
  const std::string& name = op.schema().name();
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::DeviceIndex gpu = gpu_of_call(name, arguments);
  bool blocks = stops_the_host(op, arguments);
  std::optional<Stack> results;
  {
    Launch launch(name, current_stream(gpu));
    CpuCall call(op, arguments, launch, gpu);
    if (!blocks && !launch.await_turn()) results = call.enqueue();
    if (!results) {
      launch.block_until_turn();
      results = call.run_now();
    }
  }
  if (blocks) wait_on_host(clock_of(current_stream(gpu)));
  stack->insert(stack->end(), results->begin(), results->end());
}

}  // namespace simulated
