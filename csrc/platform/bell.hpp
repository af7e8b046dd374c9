// Sleeping and waking, which the C++ library maps to each system's own. What sleepers wait for is
// an atomic of the caller's, so a ring that nobody waits for takes no lock.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace xplinear::platform {

class Bell {
 public:
  // Returns after one ring, whether or not `is_ready` holds by then.
  template <class Ready>
  void sleep_unless(Ready is_ready) {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    if (!is_ready()) rung_.wait(lock);
    --sleepers_;
  }

  // False if the time ran out first.
  template <class Ready>
  bool sleep_until(Ready is_ready, std::chrono::milliseconds longest) {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    const bool result = rung_.wait_for(lock, longest, is_ready);
    --sleepers_;
    return result;
  }

  bool has_sleepers() const { return sleepers_ > 0; }

  void ring() {
    if (!has_sleepers()) return;
    {
      std::lock_guard<std::mutex> until_it_really_waits(mutex_);
    }
    rung_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable rung_;
};

}  // namespace xplinear::platform
