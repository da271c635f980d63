#include "generators.h"

#include <ATen/ops/empty.h>

#include <random>

#include "streams.h"

namespace simulated {
namespace {

class GpuGenerator : public c10::GeneratorImpl {
 public:
  explicit GpuGenerator(c10::DeviceIndex gpu)
      : GeneratorImpl({c10::kCUDA, gpu}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof(state_));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    PlainDispatch plain;
    at::Tensor state = at::empty({sizeof(state_)}, at::kByte);
    std::memcpy(state.data_ptr(), &state_, sizeof(state_));
    return state.getIntrusivePtr();
  }

 private:
  GpuGenerator* clone_impl() const override {
    auto* copy = new GpuGenerator(device_.index());
    copy->state_ = state_;
    return copy;
  }

  struct {
    uint64_t seed, offset;
  } state_{c10::default_rng_seed_val, 0};
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex gpu) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex each = 0; each < kMostGpus; each++) all->push_back(new_generator(each));
    return all;
  }();
  return generators->at(gpu);
}

at::Generator new_generator(c10::DeviceIndex gpu) { return at::make_generator<GpuGenerator>(gpu); }

uint32_t draw_kernel_seed(const std::optional<at::Generator>& given, c10::DeviceIndex gpu) {
  at::Generator generator = given && given->defined() ? *given : default_generator(gpu);
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  std::lock_guard lock(generator.mutex());
  uint64_t seed = generator.current_seed(), offset = generator.get_offset();
  generator.set_offset(offset + 4);
  uint32_t mixed;
  std::seed_seq{seed, seed >> 32, offset, offset >> 32}.generate(&mixed, &mixed + 1);
  return mixed;
}

}  // namespace simulated
