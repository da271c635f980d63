// The one lock around the simulated device's state, and the reports that are written when it is released.
#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace simulated {

// It may be nested. A thread that holds it never takes Python's GIL.
struct Lock {
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
};

// Blocks until `condition`, which is evaluated under the lock, and releases the GIL meanwhile. The caller must not hold
// the lock. A condition that depends on the time sets `polls`.
void wait_until(const std::function<bool()>& condition, bool polls = false);
void notify_waiters();

// Appends a line, with the calling thread's Python frames, to the file that SIMULATED_CUDA_REPORTS names.
void report(std::string fault);

}  // namespace simulated
