#include "device.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generators.h"
#include "lock.h"
#include "memory.h"
#include "streams.h"

namespace simulated {
namespace {

// An event is a clock. One that was never recorded waits for nothing.
Clock read_event(void* event) {
  Lock lock;
  return event ? *static_cast<Clock*>(event) : Clock{};
}

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count(); }
  Device getDevice() const override { return {c10::kCUDA, current_gpu()}; }
  void setDevice(Device device) const override { set_current_gpu(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { set_current_gpu(device.index()); }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return as_torch_stream(current_stream(gpu_of(device))); }
  Stream getDefaultStream(Device device) const override { return as_torch_stream(gpu_of(device)); }
  Stream getNewStream(Device device, int) const override { return as_torch_stream(new_stream(gpu_of(device))); }
  bool queryStream(const Stream& stream) const override { return query(clock_of(index_of(stream))); }
  void synchronizeStream(const Stream& stream) const override { wait_on_host(clock_of(index_of(stream))); }

  // Gloo takes a stream from the pool for each operation, so the pool is finite, as torch's is.
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static StreamIndex pools[kMostGpus][32];
    static size_t taken = 0;
    Lock lock;
    StreamIndex& stream = pools[gpu_of(device)][taken++ % std::size(pools[0])];
    if (!stream) stream = new_stream(gpu_of(device));
    return as_torch_stream(stream);
  }

  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    set_current_stream(stream);
    return before;
  }

  void synchronizeDevice(c10::DeviceIndex gpu) const override { wait_on_host(clock_of_gpu(gpu_of({c10::kCUDA, gpu}))); }

  void record(void** event, const Stream& stream, c10::DeviceIndex gpu, c10::EventFlag) const override {
    TORCH_CHECK(gpu == -1 || gpu == stream.device_index(), "Event device index ", int(gpu),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    Lock lock;
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = clock_of(index_of(stream));
  }

  void block(void* event, const Stream& stream) const override { order_after(index_of(stream), read_event(event)); }
  bool queryEvent(void* event) const override { return query(read_event(event)); }
  void synchronizeEvent(void* event) const override { wait_on_host(read_event(event), /*is_event=*/true); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    record_stream(memory, index_of(stream));
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return gpu_count(); }
  c10::DeviceIndex deviceCount() const override { return gpu_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_gpu(); }
  bool isPinnedPtr(const void* address) const override { return pinned_block(address) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return gpu_allocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex gpu) const override {
    return new_generator(gpu_of({c10::kCUDA, gpu}));
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex gpu) const override {
    return default_generator(gpu_of({c10::kCUDA, gpu}));
  }
};

}  // namespace

void register_device(int gpus) {
  set_gpu_count(gpus);
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new DeviceGuard);
  c10::SetAllocator(c10::kCUDA, gpu_allocator());
  // Importing torch has already created the default hooks and cached their address, so ours are built in their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace simulated
