// macOS neither lets a program choose CPUs nor takes advice about fresh pages.
#include "platform/machine.hpp"
#include "platform/system.hpp"

namespace xplinear {

#if defined(__aarch64__)
// Its cores' caches differ, and every L2 cache is larger than the blocks need.
const Machine kMachine = [] {
  Machine machine{};
  machine.vendor = "apple";
  machine.has_matrix_unit = machine.has_neon = machine.has_neondot = true;
  return machine;
}();
#endif

namespace platform {

int count_usable_cpus() { return 0; }
const Cpus& look_at_cpus() {
  static constexpr Cpus unknown{};
  return unknown;
}
void confine(Thread, int, int) {}
long count_sleeps() { return 0; }
void prepare_pages(char*, std::int64_t, bool) {}

}  // namespace platform
}  // namespace xplinear
