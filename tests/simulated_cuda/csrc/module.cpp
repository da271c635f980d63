// What the Python half of the simulated device calls.
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "device.h"
#include "generators.h"
#include "memory.h"
#include "nccl.h"
#include "streams.h"
#include "tensors.h"

namespace simulated {
namespace {

namespace py = pybind11;
using TensorList = std::vector<at::Tensor>;

// Launches a Python function as a kernel. It is called with host aliases of `reads` and then of `writes`.
void launch_function(std::string name, c10::DeviceIndex gpu, py::function function, TensorList reads,
                     TensorList writes) {
  std::shared_ptr<py::function> held(new py::function(std::move(function)), [](py::function* released) {
    py::gil_scoped_acquire gil;
    delete released;
  });
  Launch launch(std::move(name), current_stream(gpu));
  TensorList aliases;
  for (const auto& tensor : reads) {
    note_read(launch, tensor);
    aliases.push_back(host_alias(tensor));
  }
  for (const auto& tensor : writes) {
    note_write(launch, tensor);
    aliases.push_back(host_alias(tensor));
  }
  launch.run([held, aliases] {
    py::gil_scoped_acquire gil;
    (*held)(*py::cast(aliases));
  });
}

// Runs a function that cannot be queued, since only its result says which of the tensors it wrote.
void launch_function_now(std::string name, c10::DeviceIndex gpu, py::function function, TensorList tensors) {
  Launch launch(std::move(name), current_stream(gpu));
  TensorList aliases;
  for (const auto& tensor : tensors) {
    note_read(launch, tensor);
    aliases.push_back(host_alias(tensor));
  }
  launch.block_until_turn();
  PlainDispatch plain;
  for (size_t index : function(*py::cast(aliases)).cast<std::vector<size_t>>()) note_write(launch, tensors.at(index));
}

std::tuple<int64_t, int, int> pack_stream(StreamIndex index) {
  c10::Stream stream = as_torch_stream(index);
  return {stream.id(), stream.device_index(), int(c10::kCUDA)};
}

c10::DeviceIndex checked(int gpu) { return gpu_of({c10::kCUDA, c10::DeviceIndex(gpu)}); }

}  // namespace

PYBIND11_MODULE(_simulated_cuda, module) {
  module.attr("GPU_BYTES") = kGpuBytes;
  module.def("register_device", register_device);
  module.def("stop_streams", stop_streams);

  module.def("current_gpu", [] { return int(current_gpu()); });
  module.def("set_current_gpu", [](int gpu) { set_current_gpu(gpu); });
  module.def("current_stream", [](int gpu) { return pack_stream(current_stream(checked(gpu))); });
  module.def("default_stream", [](int gpu) { return pack_stream(checked(gpu)); });
  module.def("set_current_stream", [](int64_t id, int gpu) {
    set_current_stream(c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, checked(gpu)}, id));
  });

  // The wrapper turns the warning of the sync debug mode into a Python warning.
  module.def("synchronize", torch::wrap_pybind_function([] { wait_on_host(clock_of_gpu(current_gpu())); }));
  module.def("host_wait_count", host_wait_count);
  module.def("queued_kernel_count", queued_kernel_count);
  module.def("take_kernel_counts", take_kernel_counts);
  module.def("set_patience", set_patience);
  module.def("set_sync_debug_mode", set_sync_debug_mode);
  module.def("sync_debug_mode", sync_debug_mode);

  module.def("memory_stats", [](int gpu) {
    MemoryStats stats = memory_stats(checked(gpu));
    return std::pair(stats.allocated, stats.peak);
  });
  module.def("reset_peak", [](int gpu) { reset_peak(checked(gpu)); });
  module.def("pinned_bytes", pinned_bytes);
  module.def("resize_storage", resize_storage);

  module.def("default_generator", [](int gpu) { return default_generator(checked(gpu)); });
  module.def("draw_kernel_seed", [](int gpu) { return draw_kernel_seed(std::nullopt, checked(gpu)); });
  module.def("launch", launch_function);
  module.def("launch_now", launch_function_now);

  py::module_::import("torch.distributed");
  py::class_<NcclBackend, c10d::Backend, c10::intrusive_ptr<NcclBackend>>(module, "NcclBackend")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, std::chrono::milliseconds, std::string,
                    std::vector<std::string>>());
}

}  // namespace simulated
