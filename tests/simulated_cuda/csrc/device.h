// A CPU build of torch has empty slots for CUDA's device guard, hooks and allocator. This fills them.
#pragma once

namespace simulated {

void register_device(int gpus);

}  // namespace simulated
