// What the three micro-kernels share.
#pragma once

#include "isa/simd.hpp"
#include "runtime/dispatch.hpp"

namespace xplinear {
namespace {

// Products added one after another before the sum is set aside. A longer chain would be less
// accurate than a BLAS matrix-vector product by more than the promised factor.
constexpr Index kChain = 128;

// Addresses to fetch are not pointers, since they may pass an operand's end.
XPLINEAR_INLINE std::uintptr_t address_of(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data);
}

// Into the L1 cache: on Zen 5, fetching only into L2 halves the bandwidth from L3.
XPLINEAR_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Hides how an address or a counter was made, and may pretend that it needs a sum. Clang would keep
// a counter for each address that follows from it, and load from it early, until registers run out.
#if defined(__clang__) && defined(__x86_64__) && !defined(XPLINEAR_EMULATED)
template <class Address>
XPLINEAR_INLINE void hold_back(Address& address) {
  asm("" : "+r"(address));
}
template <class Address, class Sum>
XPLINEAR_INLINE void hold_back(Address& address, Sum sum) {
  asm("" : "+r"(address) : "v"(sum));
}
#else
template <class... Any>
XPLINEAR_INLINE void hold_back(const Any&...) {}
#endif

// How far ahead of its loads a tile fetches weights that it reads only once.
constexpr Index kNear = 2048;
// The pages that `advance_by_pages` reads side by side, and how far ahead that must be.
constexpr Index kPageBytes = 4096, kPagesAtOnce = 4, kNearByPages = 3 * kPageBytes;

// Memory to fetch while a tile runs: `step` bytes at each advance.
struct Lookahead {
  std::uintptr_t address;
  Index step;

  XPLINEAR_INLINE void advance() {
    _Pragma("GCC unroll 1") for (Index offset = 0; offset < step; offset += 64)
        prefetch(address + offset);
    address += step;
  }

  // The same memory in the end, but as several streams: the CPU's own prefetcher follows each page.
  XPLINEAR_INLINE void advance_by_pages() {
    const std::uintptr_t within = address % (kPagesAtOnce * kPageBytes);
    const std::uintptr_t first = address - within + within / kPagesAtOnce;
    _Pragma("GCC unroll 1") for (Index offset = 0; offset * kPagesAtOnce < step; offset += 64) {
      XPLINEAR_UNROLL
      for (Index page = 0; page < kPagesAtOnce; ++page)
        prefetch(first + offset + page * kPageBytes);
    }
    address += step;
  }
};

// Fetches `bytes` from `address` on, evenly over `advances`.
inline Lookahead spread(std::uintptr_t address, Index bytes, Index advances) {
  return {address, ceil_div(bytes, larger(advances, 1))};
}

// sums(r, c) += Σₖ x(r, k) · w(k, c) for panel and row tiles, or w(c, k) for a dot tile.
template <class T>
struct Tile {
  const T* x;
  Index x_stride, x_step;  // from row to row, and from k to k; a dot tile's step is 1
  const char* w;
  Index w_stride;  // bytes from row to row
  Type w_type;     // for dot and row tiles
  Index depth;
  T* sums;
  Index sums_stride;
  bool fresh;  // whether to overwrite the sums instead
  Lookahead ahead;
};

// Whether dot and row tiles of T widen such weights in registers. Others must be gathered first.
template <class T>
constexpr bool tiles_read(Type type) {
  return sizeof(T) == 4 ? type != Type::f64 : type == Type::f64;
}

template <class T, class Use>
XPLINEAR_INLINE void with_weight_type(Type type, Use use) {
  if constexpr (sizeof(T) == 8)
    with_constant<Type::f64>(type, use);
  else
    with_constant<Type::f32, Type::f16, Type::bf16>(type, use);
}

// The next tile's rows: the last two tiles share theirs evenly, as a very short one is slow.
constexpr Index next_height(Index left, Index most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

}  // namespace
}  // namespace xplinear
