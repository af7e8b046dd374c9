// Which groups a thread multiplies alone, and which all threads share. A product's bits do not
// depend on its threads, so neither do they on this choice.
#pragma once

#include <atomic>

#include "ops/indexed/groups.hpp"
#include "platform/system.hpp"

namespace xplinear {
namespace {

// The buffer that a thread keeps between calls is at most this large.
constexpr Index kMostKeptBytes = 4 << 20;

// `work(group)` is in vector FMAs. `bytes(group)` of buffer are handed to
// `perform(group, buffer, control)`, which returns a Status.
template <class Plan>
class Schedule {
 public:
  // A thread that has a group to itself waits for no other, and keeps the rows in its own cache.
  // So the groups are dealt out, the largest first, and only those that would unbalance the
  // threads, or keep an interrupt waiting, are shared.
  Schedule(const Plan& plan, std::vector<Group>& groups, const Control& control)
      : plan_(plan), control_(control) {
    std::sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) {
      return a.count != b.count ? a.count > b.count : a.rows < b.rows;
    });
    const auto is_large = [&](const Group& group) {
      return plan.work(group) > kLongWork || plan.bytes(group) > kMostKeptBytes;
    };
    for (const Group& group : groups) work_ += is_large(group) ? 0 : plan.work(group);
    threads_ = threads_for(work_, control);
    std::vector<double> loads(threads_);
    alone_.reserve(groups.size());
    for (const Group& group : groups) {
      double& least = *std::min_element(loads.begin(), loads.end());
      const double work = plan.work(group);
      const bool fits = least + work <= 1.04 * work_ / threads_ || work < 2 * kWorkForAThread;
      if (is_large(group) || !fits) {
        shared_.push_back(group);
      } else {
        least += work;
        alone_.push_back(group);
      }
    }
  }

  Status run() {
    Status status = alone_.empty() ? Status::done : run_alone();
    double unwatched = 0;  // each product may be too short to look out for interrupts itself
    for (const Group& group : shared_) {
      if (status != Status::done) break;
      status = run_shared(group);
      if ((unwatched += plan_.work(group)) < kLongWork || status != Status::done) continue;
      unwatched = 0;
      if (control_.should_stop && control_.should_stop(control_.context))
        status = Status::interrupted;
    }
    return status;
  }

 private:
  Status run_alone() {
    Index bytes = 0;
    for (const Group& group : alone_) bytes = larger(bytes, plan_.bytes(group));
    // The pool would hand out stretches of tasks, but the largest groups must start first.
    std::atomic<Index> next{0};
    return nest(alone_.size(), threads_, bytes, work_ > kLongWork, [&](char* buffer) {
      return plan_.perform(alone_[next++], buffer, {1, nullptr, nullptr});
    });
  }

  Status run_shared(const Group& group) {
    const auto perform = [&](char* buffer) { return plan_.perform(group, buffer, control_); };
    const Index bytes = plan_.bytes(group);
    if (bytes <= kMostKeptBytes) return nest(1, 1, bytes, false, perform);
    char* buffer = platform::allocate_aligned(kCacheLine, round_up(bytes, kCacheLine));
    const Status status = buffer ? perform(buffer) : Status::out_of_memory;
    platform::free_aligned(buffer);
    return status;
  }

  // A job whose tasks start jobs of their own.
  template <class Task>
  Status nest(Index tasks, Index threads, Index bytes, bool is_long, const Task& task) {
    std::atomic<Status> failure{Status::done};
    const auto perform = [&](Index, Worker& worker) {
      if (const Status status = task(worker.scratch); status != Status::done) failure = status;
    };
    const Status status = execute_outer(
        {tasks, threads, bytes, is_long, false, call_with<decltype(perform)>, &perform}, control_);
    return status == Status::done ? failure.load() : status;
  }

  const Plan& plan_;
  const Control& control_;
  std::vector<Group> alone_, shared_;
  double work_ = 0;  // of all but the large groups
  Index threads_;
};

}  // namespace
}  // namespace xplinear
