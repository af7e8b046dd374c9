// The table of instruction sets. It is compiled for the baseline CPU.
#pragma once

#include "runtime/kernels.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace xplinear {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null on another architecture
  bool (*cpu_has_it)();

  bool is_usable() const { return kernels && cpu_has_it(); }
};

#if defined(__x86_64__)
#define XPLINEAR_X86(kernels, cpu_has_it) &kernels, cpu_has_it
#define XPLINEAR_ARM(kernels, cpu_has_it) nullptr, nullptr

static inline bool has_avx2() {
  unsigned a, b, c, d;  // Clang before 19 cannot be asked for F16C by name
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma");
}

// An emulated build needs AVX2 alone.
#if defined(XPLINEAR_EMULATED)
#define XPLINEAR_HAS(feature) has_avx2()
#else
#define XPLINEAR_HAS(feature) __builtin_cpu_supports(feature)
#endif

static inline bool has_avx512() {
  return has_avx2() && XPLINEAR_HAS("avx512f") && XPLINEAR_HAS("avx512bw") &&
         XPLINEAR_HAS("avx512dq") && XPLINEAR_HAS("avx512vl");
}

static inline bool cpu_multiplies_bfloat16() { return XPLINEAR_HAS("avx512bf16"); }

#else
#define XPLINEAR_X86(kernels, cpu_has_it) nullptr, nullptr
#define XPLINEAR_ARM(kernels, cpu_has_it) &kernels, cpu_has_it

static inline bool has_neon() { return true; }
static inline bool cpu_multiplies_bfloat16() { return false; }

#endif

// ops/kernels.cpp defines each.
extern const Kernels avx512_kernels, avx2_kernels, neon_kernels;

// The best first, within an architecture.
constexpr InstructionSet kInstructionSets[] = {
    {"avx512", XPLINEAR_X86(avx512_kernels, has_avx512)},
    {"avx2", XPLINEAR_X86(avx2_kernels, has_avx2)},
    {"neon", XPLINEAR_ARM(neon_kernels, has_neon)},
};

}  // namespace xplinear
