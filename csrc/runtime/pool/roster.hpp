// Which job has which workers. The jobs of several callers share the pool's capacity.
#pragma once

#include <mutex>
#include <new>

#include "runtime/pool/seat.hpp"
#include "runtime/pool/stretches.hpp"

namespace xplinear {

// A caller that is between two jobs still needs its CPU, so a crowd is remembered for this long.
constexpr auto kCrowdMemory = std::chrono::milliseconds(2);

// The cluster for one more thread, given those that are `busy` in each: the caller's own and then
// the following ones, and a core's second CPU only once every core has a thread.
inline int choose_cluster(const platform::Cpus& cpus, int home, const int* busy) {
  for (const int* room : {cpus.cores_in, cpus.cpus_in})
    for (int step = 0; step < cpus.clusters; ++step)
      if (const int at = (home + step) % cpus.clusters; busy[at] < room[at]) return at;
  return platform::kAnyCluster;
}

// Never destroyed: its thread may outlive the interpreter.
struct Hand {
  Seat seat;
  platform::Thread thread;
  Hand* next_idle = nullptr;
  // What its thread is confined to.
  int cluster = platform::kAnyCluster, avoided_cpu = -1;
  unsigned version = 0;
};

// The threads of one job. Member 0 is the caller, and has no hand.
struct Crew {
  Crew(Index wanted, Index most) : wanted(wanted), most(most) {}
  const Index wanted;
  const Index most;  // the call's own number of threads
  Index size = 1;
  int home = platform::kAnyCluster;
  Hand* hands[kMostThreads];
};

class Roster {
 public:
  std::atomic<Index> capacity{1};
  // The cores that share the last caller's L3 cache, or 0 if workers are not kept in clusters.
  std::atomic<Index> cluster_cores{0};

  // Counts a job in, and gives it its share of workers, unless it is alone and `has_others`.
  // Returns whether it is alone.
  bool enter(Crew& crew, bool has_others) {
    const std::lock_guard<std::mutex> lock(mutex_);
    count(1, crew.wanted);
    const bool is_alone = load().callers == 1;
    if (!is_alone || !has_others) recruit(crew, share(crew));
    return is_alone;
  }

  // Its workers must all have been dismissed.
  void leave(Crew& crew) {
    const std::lock_guard<std::mutex> lock(mutex_);
    release(crew, 1);
    if (crew.home != platform::kAnyCluster) --busy_[crew.home];
    count(-1, -crew.wanted);
  }

  // Those that it loses must have been dismissed. It may gain fewer than it asks for.
  void resize(Crew& crew, Index size) {
    const std::lock_guard<std::mutex> lock(mutex_);
    release(crew, size);
    recruit(crew, size);
  }

  // The threads that a job is due now: an equal part, or all that the others do not want.
  Index share(const Crew& crew) const {
    const auto [callers, demand] = load();
    if (callers <= 1) return crew.wanted;
    const Index all = capacity_for(crew);
    return clamped(larger(all / callers, all - (demand - crew.wanted)), 1, crew.wanted);
  }

  bool is_crowded() const { return load().callers > 1; }

  // In a forked child, which has none of the threads, and may have been born with the lock held.
  void forget_threads() {
    const Index kept = capacity;
    (new (this) Roster)->capacity = kept;
  }

 private:
  struct alignas(8) Load {
    std::int32_t callers, demand;
  };

  Index capacity_for(const Crew& crew) const {
    return smaller(larger(capacity.load(std::memory_order_relaxed), crew.most), kMostThreads);
  }

  Load load() const {
    const Load now = now_.load(std::memory_order_relaxed);
    const Load crowd = crowd_.load(std::memory_order_relaxed);
    const bool is_recent =
        crowd.callers > now.callers && Clock::now() < crowd_ends_.load(std::memory_order_relaxed);
    return is_recent ? crowd : now;
  }

  void count(int callers, Index demand) {
    const Load before = now_.load(std::memory_order_relaxed);
    const Load after{before.callers + callers, static_cast<std::int32_t>(before.demand + demand)};
    now_.store(after, std::memory_order_relaxed);
    const Load peak = callers > 0 ? after : before;
    if (load().callers > peak.callers) return;
    crowd_.store(peak, std::memory_order_relaxed);
    if (peak.callers > 1) crowd_ends_.store(Clock::now() + kCrowdMemory, std::memory_order_relaxed);
  }

  void recruit(Crew& crew, Index size) {
    if (crew.size >= size) return;
    const platform::Cpus& cpus = platform::look_at_cpus();
    // A call that leaves cores to others may have neighbours that only the system knows of.
    const bool is_clustered = cpus.clusters > 1 && crew.most >= cpus.cores;
    cluster_cores.store(is_clustered ? cpus.cores_in[cpus.current_cluster] : 0,
                        std::memory_order_relaxed);
    if (is_clustered && crew.home == platform::kAnyCluster)
      ++busy_[crew.home = cpus.current_cluster];
    const auto confine = [&](Hand& hand, int cluster) {
      // Linux often wakes a worker on its waker's CPU, and the two then take turns.
      const bool is_near = cluster == platform::kAnyCluster || cluster == cpus.current_cluster;
      const int avoided = is_near ? cpus.current : -1;
      if (hand.version == cpus.version && hand.cluster == cluster && hand.avoided_cpu == avoided)
        return;
      hand.version = cpus.version, hand.cluster = cluster, hand.avoided_cpu = avoided;
      platform::confine(hand.thread, cluster, avoided);
    };
    while (crew.size < size) {
      const int cluster =
          is_clustered ? choose_cluster(cpus, crew.home, busy_) : platform::kAnyCluster;
      Hand* hand = find_hand(cluster, capacity_for(crew) - 1);
      if (!hand) break;
      confine(*hand, cluster);
      ++busy_[cluster];
      crew.hands[crew.size++] = hand;
    }
    // Idle workers also leave the CPUs that the process has given up.
    if (std::exchange(version_, cpus.version) == cpus.version) return;
    for (Hand* first : idle_)
      for (Hand* hand = first; hand; hand = hand->next_idle) confine(*hand, hand->cluster);
  }

  // An idle worker of this cluster, or a new one, or one of another. Null if there is none.
  Hand* find_hand(int cluster, Index most_hired) {
    const auto pop = [](Hand*& first) { return std::exchange(first, first->next_idle); };
    if (idle_[cluster]) return pop(idle_[cluster]);
    if (hired_ < most_hired) {
      Hand* hand = new (std::nothrow) Hand;
      if (hand && hand->seat.start(hand->thread)) return ++hired_, hand;
      delete hand;
    }
    for (Hand*& first : idle_)
      if (first) return pop(first);
    return nullptr;
  }

  // The last first, so that the next job finds them in the same order, beside the same data.
  void release(Crew& crew, Index size) {
    while (crew.size > size) {
      Hand* hand = crew.hands[--crew.size];
      --busy_[hand->cluster];
      hand->next_idle = std::exchange(idle_[hand->cluster], hand);
    }
  }

  std::mutex mutex_;
  // Written under the lock, and also read between tasks without it.
  std::atomic<Load> now_{}, crowd_{};
  std::atomic<Clock::time_point> crowd_ends_{};
  Index hired_ = 0;
  unsigned version_ = 0;
  int busy_[platform::kAnyCluster + 1] = {};
  Hand* idle_[platform::kAnyCluster + 1] = {};
};

}  // namespace xplinear
