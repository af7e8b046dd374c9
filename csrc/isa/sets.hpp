// The table of instruction sets. It is compiled for the baseline CPU.
#pragma once

#include "platform/machine.hpp"
#include "runtime/integer_tiles.hpp"
#include "runtime/kernels.hpp"

namespace xplinear {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null on another architecture
  const IntegerTiles* integer_tiles;
  bool Machine::* cpu_has_it;

  bool is_usable() const { return kernels && kMachine.*cpu_has_it; }
};

#define XPLINEAR_BUILT(base, name) &base##_kernels, &name##_integer_tiles, &Machine::has_##name
#define XPLINEAR_LEFT_OUT(base, name) nullptr, nullptr, nullptr
#if defined(__x86_64__)
#define XPLINEAR_X86 XPLINEAR_BUILT
#define XPLINEAR_ARM XPLINEAR_LEFT_OUT
#else
#define XPLINEAR_X86 XPLINEAR_LEFT_OUT
#define XPLINEAR_ARM XPLINEAR_BUILT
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
