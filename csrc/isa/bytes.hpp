// What every instruction set's header builds on.
#pragma once

#include <cstring>

#include "runtime/types.hpp"

namespace xplinear {
namespace {

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::type;

template <class Value>
XPLINEAR_INLINE Value read(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
XPLINEAR_INLINE void write(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Fewer bytes than a vector, in pieces of fixed sizes, which beats a call to memcpy.
template <int VectorBytes>
XPLINEAR_INLINE void copy_short(void* to, const void* from, Index bytes) {
  Index done = 0;
  XPLINEAR_UNROLL
  for (int piece = VectorBytes / 2; piece > 0; piece /= 2) {
    if (!(bytes & piece)) continue;
    std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece);
    done += piece;
  }
}

}  // namespace
}  // namespace xplinear
