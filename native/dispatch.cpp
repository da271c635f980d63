// Chooses the kernels by the CPU that runs them, never by the one that built them.
#include <atomic>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef HAS_AVX2
#include <cpuid.h>
#endif

#ifdef HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "kernels.h"

namespace phalanx {

extern const Kernels amx, avx512_bf16, avx512, avx2, neon, portable;

namespace {

#ifdef HAS_AMX
// Linux lets a process use the tiles only once it has asked for room to save them.
bool has_tiles() {
    constexpr int request_permission = 0x1023, tile_data = 18;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & bit_AMX_BF16) &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}
#endif

std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#ifdef HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
#ifdef HAS_AMX
        if (__builtin_cpu_supports("avx512bf16") && has_tiles()) found.push_back(&amx);
#endif
        if (__builtin_cpu_supports("avx512bf16")) found.push_back(&avx512_bf16);
        found.push_back(&avx512);
    }
#endif
#ifdef HAS_AVX2
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C))
        found.push_back(&avx2);
#endif
#ifdef HAS_NEON
    found.push_back(&neon);  // part of every 64-bit Arm
#endif
    found.insert(found.end(), {&portable, nullptr});
    return found;
}

std::atomic<const Kernels*> chosen{nullptr};

}  // namespace

size_t size_of(Type type) { return type == Type::f32 ? 4 : type == Type::bf16 || type == Type::f16 ? 2 : 8; }

const Kernels* const* variants() {
    static const std::vector<const Kernels*> found = detect();
    return found.data();
}

const Kernels& kernels() {
    const Kernels* choice = chosen.load(std::memory_order_relaxed);
    return choice ? *choice : *variants()[0];
}

void use_variant(const char* name) {
    for (auto variant = variants(); *variant; ++variant)
        if (std::string(name) == (*variant)->name) return chosen.store(*variant);
    throw std::invalid_argument(std::string("this CPU has no kernel variant ") + name);
}

}  // namespace phalanx
