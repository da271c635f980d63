#include "copies.h"

#include <algorithm>
#include <list>

#include "lock.h"
#include "memory.h"

namespace simulated {
namespace {

struct HostCopy {
  char *begin, *end;
  bool is_download;
  StreamIndex stream;
  int64_t tick;
  std::shared_ptr<char> pinned;
  std::string contents;  // what was downloaded or uploaded

  bool overlaps(const HostCopy& other) const { return begin < other.end && other.begin < end; }
};

auto& copies_in_flight = *new std::list<HostCopy>;

void complete(const HostCopy& copy) {
  if (!copy.is_download) {
    if (std::memcmp(copy.begin, copy.contents.data(), copy.contents.size())) {
      report("unordered access: the host changed the source of an upload in flight");
    }
    return;
  }
  if (std::any_of(copy.begin, copy.end, [](char byte) { return byte != kPoison; })) {
    report("unordered access: the host wrote to the target of a download in flight");
  }
  std::memcpy(copy.begin, copy.contents.data(), copy.contents.size());
}

// Ends the earlier copies of the same host memory that this one is ordered after, and reports the others.
void follow_earlier_copies(const HostCopy& copy, const Clock& after) {
  Lock lock;
  copies_in_flight.remove_if([&](const HostCopy& earlier) {
    if (!earlier.overlaps(copy)) return false;
    if (after[earlier.stream] >= earlier.tick) {
      complete(earlier);
      return true;
    }
    if (earlier.is_download || copy.is_download) {
      report(c10::str("unordered access: copies on ", describe_stream(earlier.stream), " and ",
                      describe_stream(copy.stream), " share host memory"));
    }
    return false;
  });
}

void keep_in_flight(HostCopy copy) {
  copy.contents.assign(copy.begin, copy.end);
  if (copy.is_download) std::fill(copy.begin, copy.end, kPoison);
  Lock lock;
  copies_in_flight.push_back(std::move(copy));
}

// Between two GPUs, torch copies on the source's stream and orders the target's stream on both sides of it.
void copy_on_gpus(const at::Tensor& target, const at::Tensor& source) {
  StreamIndex stream = current_stream(source.get_device()), target_stream = current_stream(target.get_device());
  order_after(stream, clock_of(target_stream));
  Launch launch("copy_", stream);
  note_read(launch, source);
  note_write(launch, target);
  launch.run([to = host_alias(target), from = host_alias(source)] { to.copy_(from); });
  order_after(target_stream, clock_of(stream));
}

void copy_with_host(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  bool is_download = target.is_cpu();
  const at::Tensor& on_host = is_download ? target : source;
  StreamIndex stream = current_stream((is_download ? source : target).get_device());
  char* begin = static_cast<char*>(const_cast<void*>(on_host.const_data_ptr()));
  std::shared_ptr<char> pinned = on_host.is_non_overlapping_and_dense() ? pinned_block(begin) : nullptr;
  // CUDA stages pageable memory: a non-blocking upload takes the bytes at once, and a download always blocks.
  bool blocks = !non_blocking || (is_download && !pinned);
  {
    Launch launch(is_download ? "a download" : "an upload", stream);
    note_read(launch, source);
    note_write(launch, target);
    at::Tensor to = host_alias(target), from = host_alias(source);
    if (!pinned && !blocks) {
      PlainDispatch plain;
      from = from.clone();
    }
    HostCopy copy{begin, begin + on_host.nbytes(), is_download, stream, launch.tick, pinned};
    launch.run([to, from, copy, blocks, after = launch.after] {
      if (copy.pinned) follow_earlier_copies(copy, after);
      to.copy_(from);
      if (copy.pinned && !blocks) keep_in_flight(copy);
    });
  }
  if (blocks) wait_on_host(clock_of(stream));
}

}  // namespace

at::Tensor& copy_tensor(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (!target.numel()) return target;
  if (source._is_zerotensor()) return target.zero_();
  if (target.is_cuda() && source.is_cuda()) {
    copy_on_gpus(target, source);
  } else {
    copy_with_host(target, source, non_blocking);
  }
  return target;
}

void complete_copies(const Clock& known) {
  Lock lock;
  copies_in_flight.remove_if([&](const HostCopy& copy) {
    if (known[copy.stream] < copy.tick) return false;
    complete(copy);
    return true;
  });
}

}  // namespace simulated
