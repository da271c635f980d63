#include "memory.h"

#include <c10/core/CPUAllocator.h>

#include <map>
#include <set>

#include "lock.h"

namespace simulated {
namespace {

constexpr int64_t kGranule = 512;  // to which the caching allocator rounds sizes

struct Access {
  const char *begin, *end;
  bool writes;
  StreamIndex stream;
  int64_t tick;
  std::string kernel;
};

struct GpuBlock {
  int64_t size;
  std::shared_ptr<char> bytes;
  c10::DeviceIndex gpu;
  StreamIndex stream;  // on which it was allocated
  std::set<StreamIndex> recorded_streams;
  std::vector<Access> accesses;  // those that a later one could still conflict with
};

struct PinnedBlock {
  int64_t size;
  std::weak_ptr<char> bytes;
};

auto& gpu_blocks = *new std::map<const char*, GpuBlock>;
auto& pinned_blocks = *new std::map<const char*, PinnedBlock>;
MemoryStats gpu_stats[kMostGpus];

template <typename Block>
Block* block_around(std::map<const char*, Block>& blocks, const void* address) {
  auto found = blocks.upper_bound(static_cast<const char*>(address));
  if (found == blocks.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &found->second : nullptr;
}

int64_t rounded(int64_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

char* poisoned_bytes(int64_t size) {
  auto* bytes = static_cast<char*>(std::aligned_alloc(kGranule, size));
  TORCH_CHECK(bytes, "the host has no ", size, " bytes for the simulated device");
  return static_cast<char*>(std::memset(bytes, kPoison, size));
}

c10::DataPtr host_pointer(void* address, std::shared_ptr<char> owner) {
  auto release = [](void* context) { delete static_cast<std::shared_ptr<char>*>(context); };
  return {address, new std::shared_ptr<char>(std::move(owner)), release, c10::kCPU};
}

std::string describe_access(const Access& access) {
  return c10::str(access.kernel, access.writes ? " writes" : " reads", " on ", describe_stream(access.stream));
}

// The caching allocator hands a freed block out again at once, on the stream that allocated it.
void free_gpu_block(void* address) {
  std::shared_ptr<char> bytes;  // which are released after the lock
  Lock lock;
  auto node = gpu_blocks.extract(static_cast<const char*>(address));
  GpuBlock& block = node.mapped();
  for (const Access& access : block.accesses) {
    if (block.recorded_streams.contains(access.stream)) continue;
    if (is_ordered_after(block.stream, access.stream, access.tick)) continue;
    report(c10::str("unordered free: memory returns to ", describe_stream(block.stream), " while ",
                    describe_access(access)));
    break;
  }
  gpu_stats[block.gpu].allocated -= block.size;
  bytes = std::move(block.bytes);
}

struct GpuAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t wanted) override {
    c10::Device device(c10::kCUDA, current_gpu());
    if (!wanted) return {nullptr, device};
    int64_t size = rounded(wanted);
    MemoryStats& stats = gpu_stats[device.index()];
    TORCH_CHECK_WITH(OutOfMemoryError, stats.allocated + size <= kGpuBytes, "CUDA out of memory. Tried to allocate ",
                     size >> 30, ".00 GiB. GPU ", int(device.index()), " has a total capacity of ", kGpuBytes >> 30,
                     ".00 GiB.");
    char* address = poisoned_bytes(size);
    StreamIndex stream = current_stream(device.index());
    Lock lock;
    // Any earlier kernel of the stream may still be using the block for a tensor that has been freed.
    Access earlier{address, address + size, true, stream, clock_of(stream)[stream], "the memory's previous owner"};
    gpu_blocks[address] = {size, {address, std::free}, device.index(), stream, {}, {std::move(earlier)}};
    stats.allocated += size;
    stats.peak = std::max(stats.peak, stats.allocated);
    return {address, address, free_gpu_block, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

// Like torch's, it holds a freed block until the copies that use it have ended.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, c10::kCPU};
    std::shared_ptr<char> bytes(poisoned_bytes(rounded(wanted)), [](char* address) {
      Lock lock;
      pinned_blocks.erase(address);
      std::free(address);
    });
    Lock lock;
    pinned_blocks[bytes.get()] = {rounded(wanted), bytes};
    return host_pointer(bytes.get(), bytes);
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

void note_access(const Launch& launch, const at::Tensor& tensor, bool writes) {
  if (!tensor.defined() || !tensor.is_cuda() || !tensor.numel()) return;
  int64_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) span += (tensor.size(dim) - 1) * tensor.stride(dim);
  const char* begin = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
  Access access{begin, begin + span * tensor.itemsize(), writes, launch.stream, launch.tick, launch.name};

  Lock lock;
  GpuBlock* block = block_around(gpu_blocks, begin);
  TORCH_CHECK(block && access.end <= block->bytes.get() + block->size,
              "CUDA error: an illegal memory access was encountered in ", launch.name);
  bool is_reported = false;
  std::erase_if(block->accesses, [&](const Access& earlier) {
    if (host_has_seen(earlier.stream, earlier.tick)) return true;
    if (earlier.end <= access.begin || access.end <= earlier.begin) return false;
    if (earlier.stream == launch.stream || launch.after[earlier.stream] >= earlier.tick) {
      // Whatever conflicts with the earlier access also conflicts with one that covers it.
      return access.begin <= earlier.begin && earlier.end <= access.end && (writes || !earlier.writes);
    }
    if ((writes || earlier.writes) && !std::exchange(is_reported, true)) {
      report(c10::str("unordered access: ", describe_access(access), " what ", describe_access(earlier)));
    }
    return false;
  });
  block->accesses.push_back(std::move(access));
}

}  // namespace

c10::Allocator* gpu_allocator() {
  static auto* allocator = new GpuAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

std::shared_ptr<char> pinned_block(const void* address) {
  Lock lock;
  PinnedBlock* block = block_around(pinned_blocks, address);
  return block ? block->bytes.lock() : nullptr;
}

at::Tensor host_alias(const at::Tensor& tensor) {
  void* address = const_cast<void*>(tensor.storage().data());
  std::shared_ptr<char> owner;
  if (Lock lock; GpuBlock* block = block_around(gpu_blocks, address)) {
    owner = block->bytes;
  } else {
    owner = pinned_block(address);
  }
  c10::Storage storage(c10::Storage::use_byte_size_t{}, tensor.storage().nbytes(), host_pointer(address, owner),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void note_read(const Launch& launch, const at::Tensor& tensor) { note_access(launch, tensor, false); }

void note_write(const Launch& launch, const at::Tensor& tensor) {
  launch.bytes_written += tensor.numel() * tensor.itemsize();
  note_access(launch, tensor, true);
}

void record_stream(const c10::DataPtr& memory, StreamIndex stream) {
  Lock lock;
  if (GpuBlock* block = block_around(gpu_blocks, memory.get())) block->recorded_streams.insert(stream);
}

MemoryStats memory_stats(c10::DeviceIndex gpu) {
  Lock lock;
  return gpu_stats[gpu];
}

void reset_peak(c10::DeviceIndex gpu) {
  Lock lock;
  gpu_stats[gpu].peak = gpu_stats[gpu].allocated;
}

int64_t pinned_bytes() {
  Lock lock;
  int64_t total = 0;
  for (const auto& [address, block] : pinned_blocks) total += block.size;
  return total;
}

}  // namespace simulated
