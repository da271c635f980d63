// Runs any operator on CUDA tensors by calling its CPU kernel on aliases of their memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace simulated {

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace simulated
