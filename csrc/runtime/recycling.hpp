// Memory for results that is used again once they are freed. Allocators give large blocks back to
// the system, and faulting their pages in again can take as long as the product.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>

#include "platform/system.hpp"

namespace xplinear {

class Recycler {
 public:
  static constexpr std::size_t kMostKeptBytes = 32 << 20;

  // Null if there is no room.
  void* allocate(std::size_t bytes) {
    if (bytes > PTRDIFF_MAX) return nullptr;
    const std::size_t capacity = rounded_up(bytes);
    if (char* kept = take(capacity)) return kept;
    char* block = platform::allocate_aligned(kHeader, kHeader + capacity);
    if (!block) return nullptr;
    platform::prepare_pages(block, kHeader + capacity, false);
    std::memcpy(block, &capacity, sizeof capacity);
    return block + kHeader;
  }

  void* reallocate(void* data, std::size_t bytes) {
    if (data && capacity_of(data) == rounded_up(bytes)) return data;
    void* moved = allocate(bytes);
    if (moved && data) {
      std::memcpy(moved, data, std::min(bytes, capacity_of(data)));
      release(data);
    }
    return moved;
  }

  void release(void* data) {
    if (!data) return;
    const std::size_t capacity = capacity_of(data);
    if (capacity > kMostKeptBytes) return give_back(data);
    std::lock_guard<std::mutex> lock(mutex_);
    while (count_ == kMostKept || kept_bytes_ + capacity > kMostKeptBytes) give_back(remove(0));
    kept_[count_++] = static_cast<char*>(data);
    kept_bytes_ += capacity;
  }

 private:
  static constexpr std::size_t kHeader = 64;  // holds the capacity, and keeps the data aligned
  static constexpr int kMostKept = 16;

  // By up to an eighth, so that batches of nearly one size share their blocks.
  static std::size_t rounded_up(std::size_t bytes) {
    std::size_t step = kHeader;
    while (step <= std::min(bytes, kMostKeptBytes) / 16) step *= 2;
    return (bytes + step - 1) / step * step;
  }

  static std::size_t capacity_of(const void* data) {
    std::size_t capacity;
    std::memcpy(&capacity, static_cast<const char*>(data) - kHeader, sizeof capacity);
    return capacity;
  }

  static void give_back(void* data) { platform::free_aligned(static_cast<char*>(data) - kHeader); }

  // The last that was freed, which is the likeliest to be in a cache.
  char* take(std::size_t capacity) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (int i = count_ - 1; i >= 0; --i)
      if (capacity_of(kept_[i]) == capacity) return remove(i);
    return nullptr;
  }

  char* remove(int position) {
    char* data = kept_[position];
    std::copy(kept_ + position + 1, kept_ + count_, kept_ + position);
    --count_, kept_bytes_ -= capacity_of(data);
    return data;
  }

  std::mutex mutex_;
  char* kept_[kMostKept] = {};  // the oldest first
  int count_ = 0;
  std::size_t kept_bytes_ = 0;
};

}  // namespace xplinear
