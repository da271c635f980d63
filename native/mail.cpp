// Sends and receives, through a ring of bytes for each ordered pair of ranks.
//
// A message is its label and then its data. Invariant: a batch moves whichever of its messages can move, so they
// never block each other; between two ranks, messages keep their order.
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "segment.h"

namespace phalanx {

// One end of a message, and how far it has got.
class Segment::Parcel {
public:
    Parcel(Segment& segment, const Message& message, bool sending)
        : segment_(segment), message_(message), sending_(sending),
          box_(sending ? segment.mailbox(segment.rank_, message.peer) : segment.mailbox(message.peer, segment.rank_)),
          expected_(Kind::transfer, message.elements.type, message.elements.count), label_(expected_) {}

    bool done() const { return moved_ == sizeof(Label) + message_.elements.count * message_.elements.width; }

    size_t movable() const {
        size_t held = box_.written - box_.read;
        return sending_ ? segment_.ring_bytes_ - held : held;
    }

    void move() {
        const size_t capacity = segment_.ring_bytes_;
        auto& position = sending_ ? box_.written : box_.read;
        const bool in_label = moved_ < sizeof(Label);
        char* ours = in_label ? reinterpret_cast<char*>(&label_) + moved_ : message_.data + (moved_ - sizeof(Label));
        char* ring = reinterpret_cast<char*>(&box_ + 1) + position % capacity;
        size_t left = sizeof(Label) + (in_label ? 0 : message_.elements.count * message_.elements.width) - moved_;
        // A part of the ring at a time, so that both ends copy at once.
        size_t bytes = std::min<size_t>({left, movable(), capacity - position % capacity, capacity / 4});
        std::memcpy(sending_ ? ring : ours, sending_ ? ours : ring, bytes);
        position += bytes;
        moved_ += bytes;
        segment_.wake(message_.peer);
        if (moved_ == sizeof(Label) && !(label_ == expected_))
            segment_.mismatch(message_.peer, expected_.describe(), label_.describe());
    }

private:
    Segment& segment_;
    const Message& message_;
    const bool sending_;
    Mailbox& box_;
    const Label expected_;
    Label label_;
    size_t moved_ = 0;
};

void Segment::transfer(const std::vector<Message>& sends, const std::vector<Message>& receives) {
    check_usable();
    std::map<std::pair<int, bool>, std::deque<Parcel>> lanes;  // by peer and direction
    for (const auto& message : sends) lanes[{message.peer, true}].emplace_back(*this, message, true);
    for (const auto& message : receives) lanes[{message.peer, false}].emplace_back(*this, message, false);

    auto can_move = [&] {
        return std::any_of(lanes.begin(), lanes.end(), [](auto& lane) { return lane.second.front().movable(); });
    };
    auto awaited = [&] {
        std::vector<int> peers;
        for (auto& [lane, parcels] : lanes) {
            const int peer = lane.first;
            // A peer in a collective that this rank has not reached will never serve this batch.
            if (state_of(peer).rounds > round_ && !parcels.front().movable())
                mismatch(peer, "a transfer", state_of(peer).labels[round_ % 2].describe());
            if (peers.empty() || peers.back() != peer) peers.push_back(peer);
        }
        return peers;
    };
    while (!lanes.empty()) {
        if (!can_move()) wait_until(can_move, awaited);
        for (auto lane = lanes.begin(); lane != lanes.end();) {
            auto& parcels = lane->second;
            if (parcels.front().movable()) parcels.front().move();
            if (parcels.front().done()) parcels.pop_front();
            lane = parcels.empty() ? lanes.erase(lane) : std::next(lane);
        }
    }
}

}  // namespace phalanx
