// The table of instruction sets. It is compiled for the baseline CPU.
#pragma once

#include "runtime/integer_tiles.hpp"
#include "runtime/kernels.hpp"
#include "runtime/machine.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace xplinear {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null on another architecture
  const IntegerTiles* integer_tiles;
  bool (*cpu_has_it)();

  bool is_usable() const { return kernels && cpu_has_it(); }
};

#if defined(__x86_64__)
#define XPLINEAR_X86(base, name) &base##_kernels, &name##_integer_tiles, has_##name
#define XPLINEAR_ARM(base, name) nullptr, nullptr, nullptr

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

static inline bool has_avx512vnni() { return has_avx512() && XPLINEAR_HAS("avx512vnni"); }

static inline bool has_avxvnni() {
#if defined(XPLINEAR_EMULATED)
  return has_avx2();
#else
  unsigned a, b, c, d;  // Clang before 18 cannot be asked for it by name
  return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
#endif
}

#else
#define XPLINEAR_X86(base, name) nullptr, nullptr, nullptr
#define XPLINEAR_ARM(base, name) &base##_kernels, &name##_integer_tiles, has_##name

static inline bool has_neon() { return true; }

static inline bool has_neondot() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & 1 << 20;  // HWCAP_ASIMDDP
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

#endif

// ops/kernels.cpp defines each.
extern const Kernels avx512_kernels, avx2_kernels, neon_kernels;
// ops/integer_kernels.cpp defines each.
extern const IntegerTiles avx512vnni_integer_tiles, avx512_integer_tiles, avxvnni_integer_tiles,
    avx2_integer_tiles, neondot_integer_tiles, neon_integer_tiles;

// The best first, within an architecture.
constexpr InstructionSet kInstructionSets[] = {
    {"avx512vnni", XPLINEAR_X86(avx512, avx512vnni)}, {"avx512", XPLINEAR_X86(avx512, avx512)},
    {"avxvnni", XPLINEAR_X86(avx2, avxvnni)},         {"avx2", XPLINEAR_X86(avx2, avx2)},
    {"neondot", XPLINEAR_ARM(neon, neondot)},         {"neon", XPLINEAR_ARM(neon, neon)},
};

}  // namespace xplinear
