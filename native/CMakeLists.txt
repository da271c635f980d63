cmake_minimum_required(VERSION 3.18)
project(phalanx_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE module.cpp dispatch.cpp update.cpp layers.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-unknown-pragmas -ffp-contract=off)

# Compiles kernels.cpp for one instruction set. No other file gets these flags, so the module loads on any CPU.
function(add_variant name)
  string(TOUPPER ${name} upper)
  add_library(kernels_${name} OBJECT kernels.cpp)
  set_target_properties(kernels_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(kernels_${name} PRIVATE VARIANT=${name} VARIANT_${upper})
  # Without contraction into fused multiply-adds, every variant updates to the same bits.
  target_compile_options(kernels_${name} PRIVATE -O3 -Wall -Wextra -Wno-psabi -fno-math-errno -fno-strict-aliasing -ffp-contract=off ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  target_compile_definitions(_native PRIVATE HAS_${upper})
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(_native PRIVATE segment.cpp collectives.cpp mail.cpp)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_variant(avx2 -mavx2 -mf16c -mfma)
    add_variant(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_variant(avx512_bf16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
    include(CheckCXXSourceCompiles)
    check_cxx_source_compiles("#include <cpuid.h>\nint main() { asm(\"tilerelease\"); return bit_AMX_BF16; }" KNOWS_AMX)
    if(KNOWS_AMX)
      add_variant(amx -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
    endif()
    # GCC's OpenMP is the one that torch loads, so both use the same threads. Another's would start a second pool.
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      find_package(OpenMP REQUIRED)
      target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
    endif()
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_variant(neon)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION phalanx)
