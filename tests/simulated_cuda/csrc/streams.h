// Streams, their order, and when a kernel runs.
//
// Every launch takes the next tick of its stream. A vector clock holds, for each stream, the last tick that is known to
// have finished. Events carry clocks between streams and to the host. Faults are found from the clocks alone, so they
// do not depend on timing.
//
// A kernel normally runs at once, on the thread that launches it. If it is ordered after an NCCL operation whose peers
// are late, it is queued for a thread of its stream instead, and the host goes on as it would on a GPU.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace simulated {

constexpr int kMostGpus = 16;

// A number below kMostGpus is that GPU's default stream.
using StreamIndex = int64_t;

class Clock {
 public:
  int64_t operator[](StreamIndex stream) const { return stream < std::ssize(ticks_) ? ticks_[stream] : 0; }
  void advance(StreamIndex stream, int64_t tick);
  void join(const Clock& other);
  bool covers(const Clock& other) const;

 private:
  std::vector<int64_t> ticks_;
};

void set_gpu_count(int count);
int gpu_count();
c10::DeviceIndex current_gpu();
void set_current_gpu(c10::DeviceIndex gpu);
// Returns the current GPU for a device without an index, and raises for a GPU that does not exist.
c10::DeviceIndex gpu_of(c10::Device device);

StreamIndex new_stream(c10::DeviceIndex gpu, std::string label = "stream");
StreamIndex current_stream(c10::DeviceIndex gpu);
void set_current_stream(c10::Stream stream);
StreamIndex index_of(c10::Stream stream);
c10::Stream as_torch_stream(StreamIndex stream);
std::string describe_stream(StreamIndex stream);

// What an event that is recorded on the stream now stands for.
Clock clock_of(StreamIndex stream);
Clock clock_of_gpu(c10::DeviceIndex gpu);
void order_after(StreamIndex stream, const Clock& event);
// Whether the next launch on `stream` is ordered after that tick of `other`.
bool is_ordered_after(StreamIndex stream, StreamIndex other, int64_t tick);
bool host_has_seen(StreamIndex stream, int64_t tick);

// Blocks the host, and counts that. `torch.cuda.set_sync_debug_mode` sees all waits but those for an event.
void wait_on_host(const Clock& clock, bool is_event = false);
bool query(const Clock& clock);
int64_t host_wait_count();
void set_sync_debug_mode(int mode);
int sync_debug_mode();

// How long a launch waits for a late NCCL operation before it is queued. Waiting keeps memory small.
void set_patience(std::chrono::duration<double> patience);
int64_t queued_kernel_count();
// For each kernel's name, its launches and the bytes that they wrote, since the last call.
using KernelCounts = std::map<std::string, std::pair<int64_t, int64_t>>;
KernelCounts take_kernel_counts();
// Counts all that was launched on the stream as finished, as ncclCommAbort does.
void abandon(StreamIndex stream);
// Starts no more queued kernels, which must not call into a Python that is exiting.
void stop_streams();

// Inside it, calls on CPU tensors go straight to their kernels, unseen by autograd, autocast and dispatch modes.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch();
};

// One kernel's place in its stream. Unless it was queued, the kernel has finished when this is destroyed.
class Launch {
 public:
  Launch(std::string name, StreamIndex stream);
  ~Launch();
  Launch(const Launch&) = delete;

  // Returns true when all that precedes the kernel has finished, or false if that is held up by another rank.
  bool await_turn();
  void block_until_turn();
  // An exception in `body` is raised by the host's next wait, like a device-side assertion.
  void enqueue(std::function<void()> body, bool waits_for_peers = false);
  void run(std::function<void()> body);

  const std::string name;
  const StreamIndex stream;
  int64_t tick;
  Clock after;  // all that precedes it
  mutable int64_t bytes_written = 0;

 private:
  bool is_queued_ = false;
};

}  // namespace simulated
