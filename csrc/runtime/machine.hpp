// What this CPU is. Nothing else asks the system, and Python reads the same record.
#pragma once

#include "runtime/types.hpp"

namespace xplinear {

struct Machine {
  const char* vendor;  // "intel", "amd", "apple" or "other"
  // The data caches that one core reaches, though it may share them; 0 if the system does not tell.
  Index l1_bytes, l2_bytes, l3_bytes;
  bool is_virtual;           // other guests may then fill the L3 cache
  bool multiplies_bfloat16;  // with AVX512-BF16
  bool has_matrix_unit;      // Intel's AMX or Apple's, which other libraries may use
};

// Filled when the kernel is loaded.
extern const Machine kMachine;

}  // namespace xplinear
