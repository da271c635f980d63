// Copies to, from and between GPUs.
//
// A non-blocking copy of pinned memory is in flight until the host has waited for it. Until then a download's target
// holds poison, and a change to either kind's host memory is reported.
#pragma once

#include <ATen/core/Tensor.h>

#include "streams.h"

namespace simulated {

at::Tensor& copy_tensor(at::Tensor& target, const at::Tensor& source, bool non_blocking);

// Ends the copies in flight that `known` covers.
void complete_copies(const Clock& known);

}  // namespace simulated
