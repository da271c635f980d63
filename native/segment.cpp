// Mapping the segment, and waiting in it. Invariant: every wait ends, with the ranks at fault named.
#include "segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace phalanx {
namespace {

constexpr size_t page = 4096;
constexpr double spin_seconds = 200e-6;  // longer than a wake-up, so that ranks in step never sleep
constexpr long patrol_ns = 50'000'000;  // how often a sleeper looks for dead peers and Ctrl-C

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

struct flock lock_of(int rank) {
    struct flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = rank;
    lock.l_len = 1;
    return lock;
}

}  // namespace

Label::Label(Kind kind, const std::string& type_name, uint64_t count, uint32_t source, uint64_t pieces)
    : kind(kind), source(source), count(count), pieces(pieces), type{} {
    type_name.copy(type, sizeof type - 1);
}

bool Label::operator==(const Label& other) const { return std::memcmp(this, &other, sizeof *this) == 0; }

std::string Label::describe() const {
    static const char* const kinds[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "transfer"};
    if (kind == Kind::all_to_all) return std::string("all_to_all of ") + type;  // each pair of ranks has its own count
    std::string text = std::string(kinds[int(kind)]) + " of " + std::to_string(count) + " " + type;
    return kind == Kind::broadcast ? text + " from member " + std::to_string(source) : text;
}

size_t Segment::ring_bytes(int size, size_t mail_bytes) { return std::max(page, mail_bytes / size / page * page); }

size_t Segment::bytes_needed(int size, size_t slot_bytes, size_t mail_bytes) {
    size_t share = page + 2 * slot_bytes + size * (sizeof(Mailbox) + ring_bytes(size, mail_bytes));
    return size * ((share + page - 1) / page * page);
}

Segment::Segment(int fd, int rank, std::vector<int> ranks, size_t slot_bytes, size_t mail_bytes, double timeout,
                 std::function<void()> check_signals)
    : fd_(fd), rank_(rank), size_(int(ranks.size())), owner_(getpid()), ranks_(std::move(ranks)),
      slot_bytes_(slot_bytes), ring_bytes_(ring_bytes(size_, mail_bytes)),
      share_bytes_(bytes_needed(size_, slot_bytes, mail_bytes) / size_), timeout_(timeout),
      check_signals_(std::move(check_signals)) {
    struct flock lock = lock_of(rank_);
    void* base = MAP_FAILED;
    if (fcntl(fd_, F_SETLK, &lock) == 0)
        base = mmap(nullptr, share_bytes_ * size_, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
    if (base == MAP_FAILED) {
        int error = errno;
        ::close(fd_);
        throw std::system_error(error, std::generic_category(), "cannot lock and map shared memory");
    }
    base_ = static_cast<char*>(base);
}

Segment::~Segment() { close(); }

void Segment::close() {
    if (!base_) return;
    if (getpid() == owner_ && failure_.empty()) state_of(rank_).state = closed;  // a forked child is no member
    munmap(base_, share_bytes_ * size_);
    ::close(fd_);
    base_ = nullptr;
}

Segment::RankState& Segment::state_of(int rank) const { return *reinterpret_cast<RankState*>(base_ + rank * share_bytes_); }

char* Segment::slot(int rank, uint64_t round) const {
    return base_ + rank * share_bytes_ + page + round % 2 * slot_bytes_;
}

Segment::Mailbox& Segment::mailbox(int from, int to) const {
    return *reinterpret_cast<Mailbox*>(slot(to, 0) + 2 * slot_bytes_ + from * (sizeof(Mailbox) + ring_bytes_));
}

void Segment::check_usable() const {
    if (!base_) throw std::runtime_error("the group is closed");
    if (!failure_.empty()) throw std::runtime_error("the group failed earlier: " + failure_);
}

// Publishes this rank's buffer, and waits for everyone's. A rank that arrives has finished reading the round before,
// so once all have arrived the other buffer is free to fill.
void Segment::meet(const Label& label) {
    const int turn = round_ % 2;
    note_core();
    state_of(rank_).labels[turn] = label;
    state_of(rank_).rounds = ++round_;
    int next = 0;
    auto all_came = [&] {
        while (next < size_ && state_of(next).rounds >= round_) ++next;
        return next == size_;
    };
    if (all_came())
        for (int peer = 0; peer < size_; ++peer) wake(peer);
    else
        wait_until(all_came, [&] {
            std::vector<int> late;
            for (int peer = 0; peer < size_; ++peer)
                if (state_of(peer).rounds < round_) late.push_back(peer);
            return late;
        });
    for (int peer = 0; peer < size_; ++peer)
        if (const Label& theirs = state_of(peer).labels[turn]; !(theirs == label)) {
            bool alike = theirs.describe() == label.describe();
            mismatch(peer, label.describe(), theirs.describe() + (alike ? " in other pieces" : ""));
        }
}

void Segment::wait_until(const std::function<bool()>& ready, const std::function<std::vector<int>()>& awaited) {
    const double start = now();
    while (has_core_to_itself() && now() - start < spin_seconds)
        for (int turn = 0; turn < 32; ++turn, relax())
            if (ready()) return;

    auto& asleep = state_of(rank_).asleep;
    for (;;) {
        asleep = 1;  // before the last look, so that a peer either is seen or sees this
        if (ready()) break;
        const timespec patrol = {0, patrol_ns};
        syscall(SYS_futex, &asleep, FUTEX_WAIT, 1, &patrol, nullptr, 0);
        if (ready()) break;

        std::vector<int> gone[3];  // by State; a rank that is gone while `present` has died
        const std::vector<int> late = awaited();
        for (int peer : late)
            if (!alive(peer) || state_of(peer).state != present) gone[state_of(peer).state].push_back(peer);
        // A peer may have done its part just before it left.
        if (ready()) break;
        if (awaited() != late) continue;
        if (!gone[present].empty()) fail(name(gone[present]) + " died");
        if (!gone[closed].empty()) fail(name(gone[closed]) + " closed the group");
        if (!gone[failed].empty()) fail(name(gone[failed]) + " gave up after an error");
        if (now() - start > timeout_) {
            std::ostringstream text;
            text << name(late) << " did not come within " << timeout_ << " s";
            fail(text.str());
        }
        try {
            check_signals_();
        } catch (...) {
            give_up("it was interrupted");
            throw;
        }
        check_usable();  // a signal handler may have closed the group
    }
    asleep = 0;
}

void Segment::wake(int rank) const {
    auto& asleep = state_of(rank).asleep;
    if (asleep && asleep.exchange(0)) syscall(SYS_futex, &asleep, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

int Segment::note_core() const {
    const int core = sched_getcpu() + 1;
    if (state_of(rank_).core != core) state_of(rank_).core = core;
    return core;
}

// Spinning on a core that a peer needs holds that peer up, be it from too many ranks or from other work on the node.
bool Segment::has_core_to_itself() const {
    const int core = note_core();
    for (int peer = 0; peer < size_; ++peer)
        if (peer != rank_ && state_of(peer).core == core) return false;
    return true;
}

bool Segment::alive(int rank) const {
    struct flock lock = lock_of(rank);
    return fcntl(fd_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

std::string Segment::name(const std::vector<int>& members) const {
    std::string text = members.size() == 1 ? "rank " : "ranks ";
    for (size_t index = 0; index < members.size(); ++index)
        text += (index ? ", " : "") + std::to_string(ranks_[members[index]]);
    return text;
}

void Segment::give_up(const std::string& cause) {
    failure_ = cause;
    if (base_) state_of(rank_).state = failed;
}

void Segment::fail(const std::string& cause) {
    give_up(cause);
    throw std::runtime_error(cause);
}

void Segment::mismatch(int peer, const std::string& ours, const std::string& theirs) {
    fail("mismatch: " + name({rank_}) + " issued " + ours + ", and " + name({peer}) + " " + theirs);
}

}  // namespace phalanx
