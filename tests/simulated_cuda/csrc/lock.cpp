#include "lock.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <iostream>
#include <mutex>
#include <optional>
#include <vector>

namespace simulated {
namespace {

constexpr int kFramesInReport = 5;

// Like all of the device's state, these are never destroyed, since tensors may be freed while the process exits.
std::mutex& state_mutex = *new std::mutex;
std::condition_variable* state_changed = new std::condition_variable;
thread_local int lock_depth = 0;
thread_local std::vector<std::string>* unwritten_reports = nullptr;

// A forked child, such as a data loader's worker, must not inherit the lock from another thread.
[[maybe_unused]] const int fork_handlers = pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); },
                                                          [] {
                                                            state_changed = new std::condition_variable;
                                                            state_mutex.unlock();
                                                          });

std::string python_frames() {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return "";
  pybind11::gil_scoped_acquire gil;
  pybind11::error_scope pending_exception;
  std::string text;
  auto frame = pybind11::reinterpret_borrow<pybind11::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (int count = 0; frame && !frame.is_none() && count < kFramesInReport; frame = frame.attr("f_back")) {
    std::string file = pybind11::str(frame.attr("f_code").attr("co_filename"));
    if (file.find("/torch/") != std::string::npos || file.find("/simulated_cuda/") != std::string::npos) continue;
    text += (count++ ? " < " : " at ") + file + ":" + std::string(pybind11::str(frame.attr("f_lineno")));
  }
  return text;
}

void write_reports(const std::vector<std::string>& faults) {
  std::string lines, where = " (process " + std::to_string(getpid()) + python_frames() + ")\n";
  for (const auto& fault : faults) lines += fault + where;
  if (const char* path = getenv("SIMULATED_CUDA_REPORTS")) {
    std::ofstream(path, std::ios::app) << lines;
  } else {
    std::cerr << lines;
  }
}

}  // namespace

Lock::Lock() {
  if (lock_depth++ == 0) state_mutex.lock();
}

Lock::~Lock() {
  if (--lock_depth > 0) return;
  state_mutex.unlock();
  if (std::unique_ptr<std::vector<std::string>> faults{std::exchange(unwritten_reports, nullptr)})
    write_reports(*faults);
}

void wait_until(const std::function<bool()>& condition, bool polls) {
  if (Lock lock; condition()) return;
  std::optional<pybind11::gil_scoped_release> without_gil;
  if (Py_IsInitialized() && PyGILState_Check()) without_gil.emplace();
  Lock lock;
  std::unique_lock held(state_mutex, std::adopt_lock);
  while (!condition()) state_changed->wait_for(held, std::chrono::milliseconds(polls ? 10 : 10'000));
  held.release();
}

void notify_waiters() { state_changed->notify_all(); }

void report(std::string fault) {
  Lock lock;
  if (!unwritten_reports) unwritten_reports = new std::vector<std::string>;
  unwritten_reports->push_back(std::move(fault));
}

}  // namespace simulated
