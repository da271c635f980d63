#include "streams.h"

#include <c10/util/Exception.h>

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <thread>

#include "copies.h"
#include "lock.h"

namespace simulated {
namespace {

using Time = std::chrono::steady_clock;

// CUDA's queue of launches is finite too, and a launch blocks while it is full.
constexpr size_t kMostQueued = 1024;

struct QueuedKernel {
  Clock after;
  std::function<void()> body;
  bool waits_for_peers;
};

struct StreamState {
  c10::DeviceIndex gpu;
  std::string label;
  Clock clock;
  std::map<int64_t, QueuedKernel> queue;  // by tick
  bool has_thread = false;
  std::optional<Time::time_point> waiting_for_peers_since;
};

struct Timeline {
  Timeline() {
    for (c10::DeviceIndex gpu = 0; gpu < kMostGpus; gpu++) streams.push_back({gpu, "the default stream"});
  }

  int gpus = 0, sync_debug_mode = 0;
  std::deque<StreamState> streams;
  Clock finished;  // what has really run
  Clock host;      // what the host has waited for
  int64_t host_waits = 0, queued_kernels = 0;
  KernelCounts kernel_counts;
  std::chrono::duration<double> patience{0.25};
  std::string error;
  bool is_stopped = false;
};

Timeline& timeline = *new Timeline;
thread_local c10::DeviceIndex thread_gpu = 0;
thread_local std::array<c10::StreamId, kMostGpus> thread_streams{};
thread_local bool thread_has_launched = false;

void mark_finished(StreamIndex stream, int64_t tick) {
  Lock lock;
  timeline.finished.advance(stream, tick);
  notify_waiters();
}

// The thread of a stream, which lives while the stream has queued kernels.
void serve_queue(StreamIndex index, StreamState& stream) {
  PlainDispatch plain;
  auto can_run = [&] { return timeline.finished.covers(stream.queue.begin()->second.after); };
  while (true) {
    wait_until([&] { return stream.queue.empty() || can_run(); });
    decltype(stream.queue)::node_type next;
    {
      Lock lock;
      if (stream.queue.empty() || timeline.is_stopped) {
        stream.has_thread = false;
        return;
      }
      next = stream.queue.extract(stream.queue.begin());
      if (next.mapped().waits_for_peers) stream.waiting_for_peers_since = Time::now();
    }
    try {
      std::exchange(next.mapped().body, nullptr)();
    } catch (const std::exception& error) {
      std::string message = error.what();
      Lock lock;
      if (timeline.error.empty()) timeline.error = message.substr(0, message.find("\nException raised from"));
    }
    Lock lock;
    stream.waiting_for_peers_since.reset();
    mark_finished(index, next.key());
  }
}

bool is_held_up_by_peers(const Clock& after) {
  for (StreamIndex index = 0; index < std::ssize(timeline.streams); index++) {
    const auto& since = timeline.streams[index].waiting_for_peers_since;
    if (since && timeline.finished[index] < after[index] && Time::now() - *since >= timeline.patience) return true;
  }
  return false;
}

void tell_host(const Clock& clock) {
  Lock lock;
  timeline.host.join(clock);
  complete_copies(timeline.host);
}

}  // namespace

void Clock::advance(StreamIndex stream, int64_t tick) {
  if (stream >= std::ssize(ticks_)) ticks_.resize(stream + 1);
  ticks_[stream] = std::max(ticks_[stream], tick);
}

void Clock::join(const Clock& other) {
  for (StreamIndex stream = std::ssize(other.ticks_) - 1; stream >= 0; stream--) advance(stream, other.ticks_[stream]);
}

bool Clock::covers(const Clock& other) const {
  for (StreamIndex stream = 0; stream < std::ssize(other.ticks_); stream++) {
    if ((*this)[stream] < other.ticks_[stream]) return false;
  }
  return true;
}

void set_gpu_count(int count) {
  TORCH_CHECK(0 < count && count <= kMostGpus, "the simulated device has 1 to ", kMostGpus, " GPUs, not ", count);
  timeline.gpus = count;
}

int gpu_count() { return timeline.gpus; }

c10::DeviceIndex current_gpu() { return thread_gpu; }

void set_current_gpu(c10::DeviceIndex gpu) { thread_gpu = gpu_of({c10::kCUDA, gpu}); }

c10::DeviceIndex gpu_of(c10::Device device) {
  TORCH_CHECK(device.index() < timeline.gpus, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : thread_gpu;
}

StreamIndex new_stream(c10::DeviceIndex gpu, std::string label) {
  Lock lock;
  timeline.streams.push_back({gpu, c10::str(label, " ", timeline.streams.size())});
  return std::ssize(timeline.streams) - 1;
}

StreamIndex current_stream(c10::DeviceIndex gpu) { return thread_streams[gpu] ? thread_streams[gpu] : gpu; }

void set_current_stream(c10::Stream stream) { thread_streams[gpu_of(stream.device())] = stream.id(); }

StreamIndex index_of(c10::Stream stream) { return stream.id() ? stream.id() : gpu_of(stream.device()); }

c10::Stream as_torch_stream(StreamIndex stream) {
  Lock lock;
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, timeline.streams[stream].gpu}, stream < kMostGpus ? 0 : stream);
}

std::string describe_stream(StreamIndex stream) {
  Lock lock;
  return timeline.streams[stream].label;
}

Clock clock_of(StreamIndex stream) {
  Lock lock;
  return timeline.streams[stream].clock;
}

Clock clock_of_gpu(c10::DeviceIndex gpu) {
  Lock lock;
  Clock all;
  for (const auto& stream : timeline.streams) {
    if (stream.gpu == gpu) all.join(stream.clock);
  }
  return all;
}

void order_after(StreamIndex stream, const Clock& event) {
  Lock lock;
  timeline.streams[stream].clock.join(event);
}

bool is_ordered_after(StreamIndex stream, StreamIndex other, int64_t tick) {
  Lock lock;
  return timeline.streams[stream].clock[other] >= tick || host_has_seen(other, tick);
}

bool host_has_seen(StreamIndex stream, int64_t tick) { return timeline.host[stream] >= tick; }

void wait_on_host(const Clock& clock, bool is_event) {
  wait_until([&] { return timeline.finished.covers(clock); });
  tell_host(clock);
  {
    Lock lock;
    timeline.host_waits++;
    TORCH_CHECK(timeline.error.empty(), "CUDA error: ", timeline.error);
  }
  if (is_event) return;
  TORCH_CHECK(timeline.sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (timeline.sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

bool query(const Clock& clock) {
  Lock lock;
  if (!timeline.finished.covers(clock)) return false;
  // A thread that only watches, such as a watchdog, would otherwise hide other threads' faults at random.
  if (thread_has_launched) tell_host(clock);
  return true;
}

int64_t host_wait_count() { return timeline.host_waits; }

void set_sync_debug_mode(int mode) { timeline.sync_debug_mode = mode; }

int sync_debug_mode() { return timeline.sync_debug_mode; }

void set_patience(std::chrono::duration<double> patience) { timeline.patience = patience; }

int64_t queued_kernel_count() { return timeline.queued_kernels; }

void abandon(StreamIndex stream) {
  std::map<int64_t, QueuedKernel> dropped;
  Lock lock;
  dropped.swap(timeline.streams[stream].queue);
  mark_finished(stream, timeline.streams[stream].clock[stream]);
}

void stop_streams() {
  Lock lock;
  timeline.is_stopped = true;
}

PlainDispatch::PlainDispatch()
    : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

Launch::Launch(std::string name, StreamIndex stream) : name(std::move(name)), stream(stream) {
  thread_has_launched = true;
  Lock lock;
  Clock& clock = timeline.streams[stream].clock;
  clock.join(timeline.host);
  after = clock;
  tick = clock[stream] + 1;
  clock.advance(stream, tick);
}

KernelCounts take_kernel_counts() {
  Lock lock;
  return std::exchange(timeline.kernel_counts, {});
}

Launch::~Launch() {
  {
    Lock lock;
    auto& [launches, bytes] = timeline.kernel_counts[name];
    launches++;
    bytes += bytes_written;
  }
  if (is_queued_) return;
  if (Lock lock; timeline.finished.covers(after)) {
    mark_finished(stream, tick);
    return;
  }
  enqueue([] {});  // The launch failed, and its tick must still finish in order.
}

bool Launch::await_turn() {
  bool is_turn = false;
  wait_until([&] { return (is_turn = timeline.finished.covers(after)) || is_held_up_by_peers(after); }, /*polls=*/true);
  return is_turn;
}

void Launch::block_until_turn() {
  wait_until([&] { return timeline.finished.covers(after); });
}

void Launch::enqueue(std::function<void()> body, bool waits_for_peers) {
  wait_until([&] { return timeline.streams[stream].queue.size() < kMostQueued || timeline.finished.covers(after); });
  Lock lock;
  is_queued_ = true;
  timeline.queued_kernels += !waits_for_peers;
  StreamState& state = timeline.streams[stream];
  state.queue[tick] = {after, std::move(body), waits_for_peers};
  if (!std::exchange(state.has_thread, true)) std::thread(serve_queue, stream, std::ref(state)).detach();
  notify_waiters();
}

void Launch::run(std::function<void()> body) {
  if (!await_turn()) return enqueue(std::move(body));
  PlainDispatch plain;
  body();
}

}  // namespace simulated
