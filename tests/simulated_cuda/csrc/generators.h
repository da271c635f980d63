// A GPU's random number generator. As in CUDA, its state is a seed and an offset, which advances at each launch.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace simulated {

const at::Generator& default_generator(c10::DeviceIndex gpu);
at::Generator new_generator(c10::DeviceIndex gpu);

// Advances the generator, or the GPU's default one, and returns the seed of one kernel's random numbers.
uint32_t draw_kernel_seed(const std::optional<at::Generator>& generator, c10::DeviceIndex gpu);

}  // namespace simulated
