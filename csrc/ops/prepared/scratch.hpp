// The memory between a program's steps. It is kept for the next call, of any program on any thread,
// since fresh pages cost more than the norms do.
#pragma once

#include <atomic>

#include "platform/system.hpp"
#include "runtime/packing.hpp"

namespace xplinear {
namespace {

class ProgramScratch {
 public:
  explicit ProgramScratch(Index bytes) {
    for (std::atomic<char*>& spare : spares_)
      if ((block_ = spare.exchange(nullptr))) break;
    if (block_ && capacity() >= bytes) return;
    platform::free_aligned(block_);
    // A growing prompt or cache should not need a new block at every step.
    const Index whole = round_up(kCacheLine + bytes + bytes / 8, kPage);
    if (!(block_ = platform::allocate_aligned(kPage, whole))) return;
    platform::prepare_pages(block_, whole, false);
    capacity() = whole - kCacheLine;
  }

  ProgramScratch(const ProgramScratch&) = delete;

  ~ProgramScratch() {
    for (std::atomic<char*>& spare : spares_)
      if (block_ && capacity() <= kMostKept) block_ = spare.exchange(block_);
    platform::free_aligned(block_);
  }

  // Null if there was no room.
  char* data() const { return block_ ? block_ + kCacheLine : nullptr; }

 private:
  static constexpr Index kPage = 4096, kMostKept = 128 << 20;
  static inline std::atomic<char*> spares_[8] = {};

  Index& capacity() { return *reinterpret_cast<Index*>(block_); }

  char* block_ = nullptr;
};

}  // namespace
}  // namespace xplinear
