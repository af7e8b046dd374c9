// What this CPU is. Nothing else asks, and Python reads the same record. An x86 CPU tells of itself
// in x86.cpp, and for Arm each system's file tells.
#pragma once

#include <cstdint>

namespace xplinear {

struct Machine {
  const char* vendor;  // "intel", "amd", "apple" or "other"
  // The data caches that one core reaches, though it may share them; 0 if the system does not tell.
  std::int64_t l1_bytes, l2_bytes, l3_bytes;
  bool is_virtual;           // other guests may then fill the L3 cache
  bool multiplies_bfloat16;  // with AVX512-BF16
  bool has_matrix_unit;      // Intel's AMX or Apple's, which other libraries may use
  // Whether both the CPU and the system can run all that each instruction set is compiled with.
  bool has_avx2, has_avxvnni, has_avx512, has_avx512vnni, has_neon, has_neondot;
};

// Filled when the kernel is loaded.
extern const Machine kMachine;

static inline void note_cache(Machine& machine, int level, std::int64_t bytes) {
  if (level == 1) machine.l1_bytes = bytes;
  if (level == 2) machine.l2_bytes = bytes;
  if (level == 3) machine.l3_bytes = bytes;
}

}  // namespace xplinear
