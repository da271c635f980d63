// The memory that one group's ranks share, and how they wait for each other in it.
//
// For each rank the file holds its counters (`RankState`), two staging buffers (`slot`) that collectives use in turn, and a
// mailbox from each peer.
//
// A rank is alive while it holds a POSIX lock on its own byte of the file: the kernel drops that lock
// at death, before the process is reaped, and a forked child does not inherit it. No pid is ever trusted.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "kernels.h"

namespace phalanx {

enum class Kind : uint32_t { all_reduce, all_gather, reduce_scatter, broadcast, transfer, all_to_all };

// What ranks must agree on about an operation.
struct Label {
    Kind kind;
    uint32_t source;
    uint64_t count;
    uint64_t pieces;  // a digest of their lengths
    char type[24];

    Label(Kind kind, const std::string& type, uint64_t count, uint32_t source = 0, uint64_t pieces = 0);
    bool operator==(const Label& other) const;
    std::string describe() const;
};

struct Elements {
    std::string type;
    size_t width;  // in bytes
    size_t count;
};

struct Message {
    char* data;
    Elements elements;
    int peer;
};

class Segment {
public:
    static size_t bytes_needed(int size, size_t slot_bytes, size_t mail_bytes);

    // Takes over `fd`, a zeroed file of `bytes_needed`. `ranks` are the members' numbers in the world, for messages.
    // `mail_bytes` is what a rank's mailboxes hold together: a send that fits returns before it is received.
    // `check_signals` is called now and then during a long wait, and may throw to end it.
    Segment(int fd, int rank, std::vector<int> ranks, size_t slot_bytes, size_t mail_bytes, double timeout,
            std::function<void()> check_signals);
    Segment(const Segment&) = delete;
    ~Segment();

    void all_reduce(char* data, const Elements& elements, Type type);
    void all_gather(char* full, const char* shard, const Elements& elements, const std::vector<size_t>& pieces);
    void reduce_scatter(char* shard, const char* full, const Elements& elements, Type type,
                        const std::vector<size_t>& pieces, bool accumulate);
    void broadcast(char* data, const Elements& elements, int source);
    // Both lists have a message for each member, in rank order.
    void all_to_all(const std::vector<Message>& sends, const std::vector<Message>& receives);
    void transfer(const std::vector<Message>& sends, const std::vector<Message>& receives);
    void close();

private:
    enum State : uint32_t { present, closed, failed };

    // Lines are 128 bytes apart because CPUs fetch them in pairs.
    struct RankState {
        alignas(128) std::atomic<uint64_t> rounds;  // how many this rank has arrived at
        Label labels[2];
        alignas(128) std::atomic<uint32_t> asleep;  // the futex
        std::atomic<uint32_t> state;
        std::atomic<int> core;  // where this rank last ran, from 1
    };

    // A ring of bytes, which follow this header, from one rank to another.
    struct Mailbox {
        alignas(128) std::atomic<uint64_t> written;
        alignas(128) std::atomic<uint64_t> read;
    };

    class Parcel;

    static size_t ring_bytes(int size, size_t mail_bytes);
    RankState& state_of(int rank) const;
    Mailbox& mailbox(int from, int to) const;
    char* slot(int rank, uint64_t round) const;
    char* outgoing() const { return slot(rank_, round_); }           // what to fill before `meet`
    char* incoming(int rank) const { return slot(rank, round_ - 1); }  // what to read after it

    void check_usable() const;
    void meet(const Label& label);
    void wait_until(const std::function<bool()>& ready, const std::function<std::vector<int>()>& awaited);
    void wake(int rank) const;
    int note_core() const;
    bool has_core_to_itself() const;
    bool alive(int rank) const;
    std::string name(const std::vector<int>& members) const;
    [[noreturn]] void fail(const std::string& cause);
    [[noreturn]] void mismatch(int peer, const std::string& ours, const std::string& theirs);
    void give_up(const std::string& cause);

    int fd_;
    const int rank_, size_, owner_;
    const std::vector<int> ranks_;
    const size_t slot_bytes_, ring_bytes_, share_bytes_;
    const double timeout_;
    const std::function<void()> check_signals_;
    char* base_ = nullptr;
    uint64_t round_ = 0;
    std::string failure_;
};

}  // namespace phalanx
