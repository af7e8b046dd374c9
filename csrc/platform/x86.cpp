// What an x86 CPU tells of itself, on any system. Not __builtin_cpu_supports, which needs a runtime
// library that Clang does not link on Windows, and whose names depend on the compiler's version.
#include <cpuid.h>

#include "platform/machine.hpp"

namespace xplinear {
namespace {

struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;  // they stay 0 if the CPU lacks it
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the system keeps when it switches threads.
unsigned saved_registers() {
  if (!(Leaf(1).c & bit_OSXSAVE)) return 0;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

void find_instruction_sets(Machine& machine) {
  constexpr unsigned kYmm = 0x6, kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
#if defined(__APPLE__)
  constexpr unsigned kZmm = kYmm;  // macOS starts to keep them at a thread's first use
#else
  constexpr unsigned kZmm = 0xe6;
#endif
  const unsigned saved = saved_registers();
  const Leaf first(1), seventh(7);
  const unsigned later = seventh.a >= 1 ? Leaf(7, 1).a : 0;
  machine.has_avx2 = has_all(saved, kYmm) && has_all(first.c, bit_AVX | bit_FMA | bit_F16C) &&
                     (seventh.b & bit_AVX2);
  machine.has_avxvnni = machine.has_avx2 && (later & kAvxVnni);
  machine.has_avx512 = machine.has_avx2 && has_all(saved, kZmm) &&
                       has_all(seventh.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  machine.has_avx512vnni = machine.has_avx512 && (seventh.c & bit_AVX512VNNI);
  machine.multiplies_bfloat16 = machine.has_avx512 && (later & kAvx512Bf16);
  machine.has_matrix_unit = seventh.d >> 24 & 1;
#if defined(XPLINEAR_EMULATED)
  machine.has_avxvnni = machine.has_avx512 = machine.has_avx512vnni = machine.has_avx2;
  machine.multiplies_bfloat16 = true;
#endif
}

// Not sysconf, which may give the sum of a socket's L3 caches, of which an AMD core reaches one.
void find_caches(Machine& machine, bool is_amd) {
  for (unsigned part = 0; part < 8; ++part) {
    constexpr unsigned kNoMore = 0, kInstructions = 2;
    const Leaf cache(is_amd ? 0x8000001d : 4, part);
    const unsigned type = cache.a & 31;
    if (type == kNoMore) break;
    const std::int64_t ways = (cache.b >> 22) + 1, partitions = (cache.b >> 12 & 1023) + 1;
    const std::int64_t line = (cache.b & 4095) + 1, sets = std::int64_t{cache.c} + 1;
    if (type != kInstructions)
      note_cache(machine, cache.a >> 5 & 7, ways * partitions * line * sets);
  }
}

Machine detect() {
  Machine machine{};
  const unsigned name = Leaf(0).b;
  const bool is_amd = name == signature_AMD_ebx;
  machine.vendor = is_amd ? "amd" : name == signature_INTEL_ebx ? "intel" : "other";
  machine.is_virtual = Leaf(1).c >> 31;
  find_caches(machine, is_amd);
  find_instruction_sets(machine);
  return machine;
}

}  // namespace

const Machine kMachine = detect();

}  // namespace xplinear
