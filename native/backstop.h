// Acts as the watchdog of a rank whose Python threads cannot run, because native code holds the GIL.
//
// Once another rank has made the alarm file, it raises the signal on which Python writes its stacks, unless they are
// written already. Later it ends the process. It works for as long as the object lives.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <memory>
#include <thread>

namespace phalanx {

class Backstop {
public:
    Backstop(std::filesystem::path alarm, int stack_fd, int signal, double silent_seconds, double last_seconds) {
        // Detached, so that dropping the object neither waits for the thread nor needs it: a forked child has none.
        std::thread([=, dropped = dropped_] {
            auto outlives = [&](double seconds) {
                std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
                return !*dropped;
            };
            do
                if (!outlives(0.25)) return;
            while (access(alarm.c_str(), F_OK) != 0);
            if (!outlives(silent_seconds)) return;
            struct stat stack;
            if (fstat(stack_fd, &stack) == 0 && stack.st_size == 0) {
                std::raise(signal);
                fsync(stack_fd);
            }
            if (outlives(last_seconds - silent_seconds)) _exit(1);
        }).detach();
    }
    Backstop(const Backstop&) = delete;
    ~Backstop() { *dropped_ = true; }

private:
    std::shared_ptr<std::atomic<bool>> dropped_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace phalanx
