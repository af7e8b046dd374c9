// The pool by itself, with more threads and callers than the machine has CPUs.
#pragma once

#include <random>
#include <thread>
#include <vector>

#include "runtime/pool.hpp"
#include "runtime/pool/roster.hpp"

namespace {

template <class Perform>
xplinear::Status run_job(xplinear::Index tasks, int threads, bool backwards, Perform perform) {
  const auto call = [](const void* plan, xplinear::Index task, xplinear::Worker& worker) {
    (*static_cast<const Perform*>(plan))(task, worker);
  };
  return xplinear::execute({tasks, threads, 64, false, backwards, call, &perform},
                           {threads, nullptr, nullptr});
}

// The counts are not atomic, so ThreadSanitizer also checks that the job's end publishes them.
bool every_task_runs_once(int callers, int capacity, int jobs) {
  xplinear::set_capacity(capacity);
  std::atomic<bool> right{true};
  std::vector<std::thread> threads;
  for (int caller = 0; caller < callers; ++caller)
    threads.emplace_back([&, caller] {
      std::mt19937 random(caller);
      for (int job = 0; job < jobs; ++job) {
        std::vector<int> counts(random() % 600);
        const int wanted = 1 + random() % capacity;
        const auto count = [&](xplinear::Index task, xplinear::Worker&) {
          if (task % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
          ++counts[task];
        };
        if (run_job(counts.size(), wanted, job % 2, count) != xplinear::Status::done ||
            counts != std::vector<int>(counts.size(), 1))
          right = false;
      }
    });
  for (std::thread& thread : threads) thread.join();
  return right;
}

// A job whose tasks never run out, and that counts the threads which are in one.
class EndlessJob {
 public:
  explicit EndlessJob(int threads)
      : caller_([this, threads] {
          run_job(1 << 20, threads, false, [this](xplinear::Index, xplinear::Worker&) {
            if (is_over_) return;
            ++busy_;
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
            --busy_;
          });
        }) {}
  ~EndlessJob() { is_over_ = true, caller_.join(); }

  // Whether that many, and no more, are at work within a minute.
  bool comes_to(int threads) const {
    for (int turn = 0; turn < 3000; ++turn) {
      int most = 0;
      for (int look = 0; look < 20; ++look) {
        most = std::max(most, busy_.load());
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      if (most == threads) return true;
    }
    return false;
  }

 private:
  std::atomic<bool> is_over_{false};
  std::atomic<int> busy_{0};
  std::thread caller_;
};

bool callers_share_the_workers() {
  xplinear::set_capacity(8);
  const EndlessJob first(8);
  const auto leaves = [&](int wanted, int of_first, int of_second) {
    const EndlessJob second(wanted);
    return first.comes_to(of_first) && second.comes_to(of_second);
  };
  return first.comes_to(8) && leaves(8, 4, 4) && first.comes_to(8) && leaves(2, 6, 2);
}

// Three clusters of two cores with two CPUs each, and a caller in the second.
bool threads_fill_near_cores_first() {
  using xplinear::platform::kAnyCluster;
  const xplinear::platform::Cpus cpus{1, 0, 1, 3, 6, {2, 2, 2}, {4, 4, 4}};
  int busy[kAnyCluster + 1] = {0, 1};
  for (const int wanted : {1, 2, 2, 0, 0, 1, 1, 2, 2, 0, 0, kAnyCluster}) {
    if (xplinear::choose_cluster(cpus, 1, busy) != wanted) return false;
    ++busy[wanted];
  }
  return true;
}

}  // namespace
