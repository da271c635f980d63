// Collectives as rounds: fill this rank's staging buffer (`slot`), pass a barrier (`meet`), read the peers' buffers.
//
// A buffer is small enough to stay in the cache, so only the tensors themselves travel to and from main memory.
// Terms are always added in rank order, which makes a sum the same on every rank and in every run.
#include <algorithm>
#include <cstring>

#include "segment.h"

namespace phalanx {
namespace {

constexpr size_t line = 64;
constexpr size_t small_bytes = 16384;  // below this, a second barrier costs more than every rank adding everything

uint64_t digest(const std::vector<size_t>& pieces) {
    uint64_t hash = 0;
    for (size_t length : pieces) hash = (hash ^ length) * 0x9e3779b97f4a7c15 + 1;
    return hash;
}

void copy(char* to, const char* from, size_t bytes) {
    if (bytes) std::memcpy(to, from, bytes);  // an empty tensor's address is null
}

// Calls body(start, bytes) on windows of at most `limit`; once even for nothing, so that labels are compared.
template <class Body>
void for_each_window(size_t total, size_t limit, Body body) {
    size_t start = 0;
    do body(start, std::min(limit, total - start));
    while ((start += limit) < total);
}

// The parts of a window of the shard that lie in one piece each, and where they are in the full tensor.
class Runs {
public:
    struct Run {
        size_t in_window, bytes, in_full, stride;
        size_t of(int rank) const { return in_full + rank * stride; }
    };

    Runs(const std::vector<size_t>& pieces, size_t width, int size) : pieces_(pieces), width_(width), size_(size) {}

    // Windows are asked for in order.
    const std::vector<Run>& within(size_t start, size_t bytes) {
        runs_.clear();
        for (size_t at = start; at < start + bytes;) {
            size_t length = pieces_.at(piece_) * width_, end = std::min(piece_start_ + length, start + bytes);
            runs_.push_back({at - start, end - at, piece_start_ * size_ + (at - piece_start_), length});
            if ((at = end) == piece_start_ + length) piece_start_ += length, ++piece_;
        }
        return runs_;
    }

private:
    const std::vector<size_t>& pieces_;
    const size_t width_, size_;
    size_t piece_ = 0, piece_start_ = 0;
    std::vector<Run> runs_;
};

}  // namespace

void Segment::all_reduce(char* data, const Elements& elements, Type type) {
    check_usable();
    const Label label(Kind::all_reduce, elements.type, elements.count);
    std::vector<const void*> terms(size_);
    for_each_window(elements.count * elements.width, slot_bytes_, [&](size_t start, size_t bytes) {
        char* window = data + start;
        auto add_up = [&](size_t from, size_t to) {
            for (int peer = 0; peer < size_; ++peer) terms[peer] = (peer == rank_ ? window : incoming(peer)) + from;
            kernels().sum(window + from, terms.data(), size_, type, (to - from) / elements.width, 1);
        };
        if (size_ == 2 || bytes <= small_bytes) {
            copy(outgoing(), window, bytes);
            meet(label);
            return add_up(0, bytes);
        }
        // Each rank adds up one part, and then all fetch the parts.
        const size_t part = (bytes / size_ / line + 1) * line;
        auto edge = [&](int rank) { return std::min(bytes, rank * part); };
        const size_t from = edge(rank_), to = edge(rank_ + 1);
        copy(outgoing(), window, from);
        copy(outgoing() + to, window + to, bytes - to);
        meet(label);
        add_up(from, to);
        copy(outgoing(), window + from, to - from);
        meet(label);
        for (int peer = 0; peer < size_; ++peer)
            if (peer != rank_) copy(window + edge(peer), incoming(peer), edge(peer + 1) - edge(peer));
    });
}

void Segment::all_gather(char* full, const char* shard, const Elements& elements, const std::vector<size_t>& pieces) {
    check_usable();
    const Label label(Kind::all_gather, elements.type, elements.count, 0, digest(pieces));
    Runs runs(pieces, elements.width, size_);
    for_each_window(elements.count * elements.width, slot_bytes_, [&](size_t start, size_t bytes) {
        copy(outgoing(), shard + start, bytes);
        meet(label);
        for (const auto& run : runs.within(start, bytes))
            for (int peer = 0; peer < size_; ++peer)
                copy(full + run.of(peer), incoming(peer) + run.in_window, run.bytes);
    });
}

void Segment::reduce_scatter(char* shard, const char* full, const Elements& elements, Type type,
                             const std::vector<size_t>& pieces, bool accumulate) {
    check_usable();
    const Label label(Kind::reduce_scatter, elements.type, elements.count, 0, digest(pieces));
    const size_t part = slot_bytes_ / (size_ - 1) / line * line;  // a buffer holds one for each peer
    auto place = [&](int from, int to) { return (to - (to > from)) * part; };
    Runs runs(pieces, elements.width, size_);
    std::vector<const void*> terms(size_ + 1);
    for_each_window(elements.count * elements.width, part, [&](size_t start, size_t bytes) {
        const auto& window = runs.within(start, bytes);
        for (int peer = 0; peer < size_; ++peer)
            if (peer != rank_)
                for (const auto& run : window)
                    copy(outgoing() + place(rank_, peer) + run.in_window, full + run.of(peer), run.bytes);
        meet(label);
        for (const auto& run : window) {
            char* out = shard + start + run.in_window;
            for (int peer = 0; peer < size_; ++peer)
                terms[peer] = peer == rank_ ? full + run.of(peer) : incoming(peer) + place(peer, rank_) + run.in_window;
            terms[size_] = out;
            kernels().sum(out, terms.data(), size_ + accumulate, type, run.bytes / elements.width, 1);
        }
    });
}

void Segment::broadcast(char* data, const Elements& elements, int source) {
    check_usable();
    const Label label(Kind::broadcast, elements.type, elements.count, source);
    for_each_window(elements.count * elements.width, slot_bytes_, [&](size_t start, size_t bytes) {
        if (rank_ == source) copy(outgoing(), data + start, bytes);
        meet(label);
        if (rank_ != source) copy(data + start, incoming(source), bytes);
    });
}

// A buffer begins with a table: how many bytes this rank sends to each, and the most that it sends to a peer. The first
// round's tables tell all ranks how many rounds there are, and each receiver whether it expects what will come.
void Segment::all_to_all(const std::vector<Message>& sends, const std::vector<Message>& receives) {
    check_usable();
    const Elements& own = sends.at(rank_).elements;
    const Label label(Kind::all_to_all, own.type, 0);
    const size_t table = ((size_ + 1) * sizeof(uint64_t) / line + 1) * line;
    const size_t part = (slot_bytes_ - table) / (size_ - 1) / line * line;
    auto place = [&](int from, int to) { return table + (to - (to > from)) * part; };
    auto bytes_of = [&](const Message& message) { return message.elements.count * own.width; };
    auto window = [&](const Message& message, size_t start) {
        return std::min(part, std::max(bytes_of(message), start) - start);
    };
    auto check_sender = [&](int peer, uint64_t bytes) {
        if (bytes == bytes_of(receives.at(peer))) return;
        mismatch(peer, label.describe() + " to receive " + std::to_string(receives[peer].elements.count),
                 "to send it " + std::to_string(bytes / own.width));
    };

    check_sender(rank_, bytes_of(sends[rank_]));
    copy(receives[rank_].data, sends[rank_].data, bytes_of(sends[rank_]));
    uint64_t longest = 0;
    auto* sizes = reinterpret_cast<uint64_t*>(outgoing());
    for (int peer = 0; peer < size_; ++peer)
        if (peer != rank_) longest = std::max(longest, sizes[peer] = bytes_of(sends.at(peer)));
    sizes[size_] = longest;

    size_t start = 0;
    do {
        for (int peer = 0; peer < size_; ++peer)
            if (size_t bytes = window(sends[peer], start); bytes && peer != rank_)
                copy(outgoing() + place(rank_, peer), sends[peer].data + start, bytes);
        meet(label);
        for (int peer = 0; peer < size_; ++peer) {
            if (peer == rank_) continue;
            if (start == 0) {
                const auto* theirs = reinterpret_cast<const uint64_t*>(incoming(peer));
                check_sender(peer, theirs[rank_]);
                longest = std::max(longest, theirs[size_]);
            }
            if (size_t bytes = window(receives[peer], start))
                copy(receives[peer].data + start, incoming(peer) + place(peer, rank_), bytes);
        }
    } while ((start += part) < longest);
}

}  // namespace phalanx
