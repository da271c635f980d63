// Work is cut into chunks that do not depend on the number of threads, so neither does any result.
//
// Threads live for one call. That costs microseconds, and leaves nothing to break in a fork or to fight torch's pool.
#include "update.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <system_error>
#include <thread>

namespace phalanx {
namespace {

constexpr size_t chunk_length = 1 << 18;
static_assert(chunk_length % moment_block == 0);

struct Chunk {
    size_t tensor, start, count;
};

class Chunks {
public:
    void add(size_t count) {
        for (size_t start = 0; start < count; start += chunk_length)
            chunks_.push_back({tensors_, start, std::min(chunk_length, count - start)});
        tensors_ += 1;
        elements_ += count;
    }

    size_t size() const { return chunks_.size(); }

    template <class Body>
    void run(int threads, Body body) const {
        std::atomic<size_t> next{0};
        auto drain = [&] {
            for (size_t index; (index = next++) < chunks_.size();) body(index, chunks_[index]);
        };
        std::vector<std::thread> others;
        try {
            while (others.size() + 1 < std::min<size_t>(threads, elements_ / chunk_length)) others.emplace_back(drain);
        } catch (const std::system_error&) {  // at a limit on threads, those that did start do all the work
        }
        drain();
        for (auto& other : others) other.join();
    }

private:
    std::vector<Chunk> chunks_;
    size_t tensors_ = 0, elements_ = 0;
};

AdamStep fold(const AdamSettings& settings, int64_t step) {
    AdamStep folded;
    folded.grad_scale = settings.grad_scale;
    folded.l2 = settings.decoupled ? 0 : settings.weight_decay;
    folded.decay = settings.decoupled ? 1 - settings.lr * settings.weight_decay : 1;
    folded.beta2 = settings.beta2;
    folded.rest1 = 1 - settings.beta1;
    folded.rest2 = 1 - settings.beta2;
    folded.step_size = settings.lr / (1 - std::pow(settings.beta1, step));
    folded.inverse_root = 1 / std::sqrt(1 - std::pow(settings.beta2, step));
    folded.eps = settings.eps;
    return folded;
}

}  // namespace

void adam(const std::vector<AdamSlice>& slices, const AdamSettings& settings, int threads) {
    Chunks chunks;
    for (const auto& slice : slices) chunks.add(slice.run.count);
    chunks.run(threads, [&](size_t, Chunk chunk) {
        AdamRun run = slices[chunk.tensor].run;
        run.master += chunk.start;
        run.exp_avg = static_cast<char*>(run.exp_avg) + chunk.start * size_t(run.moments);
        run.exp_avg_sq = static_cast<char*>(run.exp_avg_sq) + chunk.start * size_t(run.moments);
        if (run.scales) run.scales += chunk.start / moment_block;
        run.counter += uint32_t(chunk.start);
        run.grad = static_cast<const char*>(run.grad) + chunk.start * size_of(run.grad_type);
        if (run.copy) run.copy = static_cast<char*>(run.copy) + chunk.start * size_of(run.copy_type);
        run.count = chunk.count;
        kernels().adam(run, fold(settings, slices[chunk.tensor].step));
    });
}

double sum_of_squares(const std::vector<Values>& tensors, int threads) {
    Chunks chunks;
    for (const auto& tensor : tensors) chunks.add(tensor.count);
    std::vector<double> sums(chunks.size());
    chunks.run(threads, [&](size_t index, Chunk chunk) {
        const Values& tensor = tensors[chunk.tensor];
        const char* start = static_cast<const char*>(tensor.data) + chunk.start * size_of(tensor.type);
        sums[index] = kernels().sum_of_squares(start, tensor.type, chunk.count);
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void accumulate(float* total, const Values& term, int threads) {
    Chunks chunks;
    chunks.add(term.count);
    chunks.run(threads, [&](size_t, Chunk chunk) {
        const char* start = static_cast<const char*>(term.data) + chunk.start * size_of(term.type);
        kernels().accumulate(total + chunk.start, start, term.type, chunk.count);
    });
}

}  // namespace phalanx
