// A worker thread, and how it waits.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "platform/bell.hpp"
#include "platform/system.hpp"
#include "runtime/types.hpp"

namespace xplinear {

using Clock = std::chrono::steady_clock;

// Bridges the Python between two calls. While another pool wants the CPU, only the least of it.
constexpr auto kSpin = std::chrono::microseconds(50);
constexpr auto kContestedSpin = std::chrono::microseconds(10);
// Bridges a few NumPy operations too, which saves a slow wake-up, but only on an uncontested CPU.
constexpr auto kLinger = std::chrono::microseconds(250);
constexpr auto kShortestTruce = std::chrono::milliseconds(2);
constexpr auto kLongestTruce = std::chrono::milliseconds(256);

template <class Ready>
bool spin_until(Ready ready, Clock::duration patience = kSpin) {
  if (ready()) return true;
  const auto deadline = Clock::now() + patience;
  do {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return true;
      platform::relax();
    }
  } while (Clock::now() < deadline);
  return false;
}

// An offer that the worker has not taken up yet can be withdrawn, so a call never waits for a
// worker that is slow to wake.
class alignas(64) Seat {
 public:
  struct Offer {
    void (*work)(void* job, Index member);
    void* job;
    Index member;
  };

  // How often a worker has found a lasting rival for its CPU.
  static inline std::atomic<unsigned> contests{0};

  bool start(platform::Thread& thread) { return platform::start_thread(serve, this, thread); }

  // It wakes nobody, and does not wait for the store, so that many offers travel at once.
  void offer(const Offer& offer) {
    offer_ = offer;
    state_.store(offered, std::memory_order_release);
  }

  bool is_asleep() const { return changed_.has_sleepers(); }
  void wake() { changed_.ring(); }

  // False while the worker is at the job. After true it never touches the job.
  bool withdraw() {
    State state = state_;
    return state == idle || (state == offered && state_.compare_exchange_strong(state, idle));
  }

  // The same, but it waits up to `longest` for the worker to end.
  bool dismiss(std::chrono::milliseconds longest) {
    const auto is_idle = [this] { return state_ == idle; };
    // Sleeping frees this core for the worker, should another pool have pushed it off its own.
    return withdraw() || spin_until(is_idle) || changed_.sleep_until(is_idle, longest);
  }

 private:
  enum State { idle, offered, working };

  static void* serve(void* argument) {
    Seat& seat = *static_cast<Seat*>(argument);
    const auto is_offered = [&] { return seat.state_ == offered; };
    for (;;) {
      // One wait for each wake-up: after an offer that was withdrawn, the next call is likely
      // near, and the worker should meet it spinning.
      const auto patience = Clock::now() < seat.contested_until_ ? kContestedSpin : kSpin;
      if (!spin_until(is_offered, patience) && !seat.linger())
        seat.changed_.sleep_unless(is_offered);
      State expected = offered;
      if (!seat.state_.compare_exchange_strong(expected, working)) continue;
      seat.offer_.work(seat.offer_.job, seat.offer_.member);
      seat.state_ = idle;
      seat.changed_.ring();
    }
  }

  // Waits for an offer while giving way to any other thread. Once one has taken the CPU, it does
  // not try again for a while: a thread that has given way is slower to come back than a sleeper.
  bool linger() {
    auto now = Clock::now();
    for (const auto end = now + kLinger; contested_until_ < now && now < end;) {
      if (state_ == offered) return true;
      platform::give_way();
      const auto before = std::exchange(now, Clock::now());
      if (now - before <= kSpin) continue;
      // A passing task costs one short truce; a rival that is still there, longer and longer ones.
      const bool persists = before - contested_until_ < 4 * kShortestTruce;
      truce_ = persists ? std::min(2 * truce_, kLongestTruce) : kShortestTruce;
      contested_until_ = now + truce_;
      contests += persists;
    }
    return false;
  }

  std::atomic<State> state_{idle};
  Offer offer_{};
  Clock::time_point contested_until_{};
  std::chrono::milliseconds truce_ = kShortestTruce;
  // On a line that changes only when a thread sleeps, so that asking is free.
  alignas(64) platform::Bell changed_;
};

}  // namespace xplinear
