// The instruction sets that this build has and this CPU runs.
#pragma once

#include "types.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace xplinear {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Calls `use` with each, the best first.
template <class Use>
void for_each_instruction_set(Use use) {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    use(InstructionSet{"avx512", &avx512_kernels});
  use(InstructionSet{"avx2", &avx2_kernels});
#else
  use(InstructionSet{"neon", &neon_kernels});
#endif
}

// Whether this CPU multiplies bfloat16 without widening it.
static inline bool cpu_multiplies_bfloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace xplinear
