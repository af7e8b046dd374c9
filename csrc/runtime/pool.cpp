#include "runtime/pool.hpp"

#include <cfenv>

#include "runtime/pool/rehearsal.hpp"
#include "runtime/pool/roster.hpp"
#include "runtime/team.hpp"

namespace xplinear {

// What a worker reads of it is one cache line.
struct alignas(64) Run {
  const Job job;
  const Control& control;
  const bool is_outer;
  std::atomic<Status> status{Status::done};
  Clock::time_point next_check{};
};

namespace {

constexpr auto kInterruptPeriod = std::chrono::milliseconds(100);
// How often a job that lacks its share of the workers, or has more, sees to that.
constexpr auto kSharePeriod = std::chrono::microseconds(100);
// How long a finding about a borrowed team holds. Making one takes about 200 µs.
constexpr auto kTeamPeriod = std::chrono::milliseconds(200);
// Waking a thread takes microseconds, so the caller wakes few, and they wake the others.
constexpr Index kWokenByCaller = 2;

// Never destroyed, since daemon threads may still call at exit.
Roster& roster = *new Roster;
[[maybe_unused]] const bool watches_forks = [] {
  platform::on_fork(nullptr, [] { roster.forget_threads(); });
  return true;
}();

// Memory that a thread keeps between jobs.
struct Scratch {
  char* data = nullptr;
  Index bytes = 0;
  ~Scratch() { platform::free_aligned(data); }
  void swap(Scratch& other) {
    std::swap(data, other.data);
    std::swap(bytes, other.bytes);
  }
};
thread_local Scratch kept_scratch[2];  // by Run::is_outer

// Calls `work(worker)`, unless there is no memory for its scratch.
template <class Work>
void as_worker(Run& run, bool is_caller, Work work) {
  // Taken out for the job's duration, since a signal handler may start another on this thread.
  Scratch scratch, &kept = kept_scratch[run.is_outer];
  scratch.swap(kept);
  if (scratch.bytes < run.job.scratch_bytes) {
    platform::free_aligned(scratch.data);
    scratch.bytes = round_up(run.job.scratch_bytes, 4096);
    scratch.data = platform::allocate_aligned(4096, scratch.bytes);
    if (!scratch.data) {
      run.status = Status::out_of_memory;
      return;
    }
  }
  Worker worker{scratch.data, -1, &run, is_caller};
  work(worker);
  scratch.swap(kept);
}

void work_alone(Run& run) {
  const Job& job = run.job;
  as_worker(run, true, [&](Worker& worker) {
    for (Index done = 0; done < job.tasks && !is_cancelled(worker); ++done)
      job.perform(job.plan, job.backwards ? job.tasks - 1 - done : done, worker);
  });
}

// A job on several threads. It lies on the caller's stack.
class SharedRun {
 public:
  SharedRun(const Run& run, Index wanted)
      : run_{run.job, run.control, run.is_outer, Status::done, run.next_check},
        crew_(wanted, run.control.threads),
        stretches_(run.job.tasks, wanted) {
    std::fegetenv(&environment_);
  }

  Status complete() {
    const bool is_alone = roster.enter(crew_, run_.control.uses_team);
    is_alone&& run_.control.uses_team ? work_with_team() : work_with_crew();
    roster.leave(crew_);
    return run_.status;
  }

 private:
  template <class GoesOn>
  void work(Index member, GoesOn goes_on) {
    const Job& job = run_.job;
    as_worker(run_, member == 0, [&](Worker& worker) {
      stretches_.take(
          member * crew_.wanted / first_size_ % crew_.wanted, job.backwards,
          [&] { return goes_on() && !is_cancelled(worker); },
          [&](Index task) { job.perform(job.plan, task, worker); });
    });
  }

  // The whole team is called even if fewer would do, or its runtime would end the other threads.
  void work_with_team() {
    first_size_ = crew_.wanted;
    const auto as_member = [](void* context, int member) {
      SharedRun& self = *static_cast<SharedRun*>(context);
      const auto always = [] { return true; };
      if (member == 0) return self.work(0, always);
      if (member >= self.first_size_) return;
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&self.environment_);
      self.work(member, always);
      std::fesetenv(&own);
    };
    run_on_team(run_.control.threads, as_member, this);
  }

  Seat& seat(Index member) const { return crew_.hands[member]->seat; }

  void work_with_crew() {
    first_size_ = crew_.size;
    kept_.store(crew_.size, std::memory_order_relaxed);
    for (Index member = 1; member < crew_.size; ++member)
      if (seat(member).is_asleep()) sleepers_[sleeper_count_++] = &seat(member);
    for (Index member = 1; member < crew_.size; ++member) seat(member).offer({help, this, member});
    for (Index woken = 0; woken < kWokenByCaller && wake_next();) ++woken;
    // Those that have fallen asleep since. One that still slips through only misses this job.
    for (Index member = 1, listed = 0; member < crew_.size; ++member) {
      if (listed < sleeper_count_ && sleepers_[listed] == &seat(member))
        ++listed;
      else
        seat(member).wake();
    }
    work(0, [this] { return keep_to_share(), true; });
    Worker caller{nullptr, -1, &run_, true};
    for (Index member = 1; member < crew_.size; ++member)
      while (!seat(member).dismiss(kInterruptPeriod)) is_cancelled(caller);
  }

  static void help(void* context, Index member) {
    SharedRun& self = *static_cast<SharedRun*>(context);
    // Each line is in the caller's cache, and would otherwise be asked for after the last has come.
    __builtin_prefetch(&self.run_), __builtin_prefetch(&self.crew_);
    while (self.wake_next()) continue;
    // The caller's rounding and flush-to-zero modes, or bits would depend on the thread.
    std::fesetenv(&self.environment_);
    self.work(member, [&] { return member < self.kept_.load(std::memory_order_relaxed); });
  }

  bool wake_next() {
    if (next_sleeper_.load(std::memory_order_relaxed) >= sleeper_count_) return false;
    const Index next = next_sleeper_++;
    if (next < sleeper_count_) sleepers_[next]->wake();
    return true;
  }

  // As other callers come and go, workers leave after their task, or join in.
  void keep_to_share() {
    const Index share = roster.share(crew_), size = crew_.size;
    Index kept = kept_.load(std::memory_order_relaxed);
    if (share == size && kept == size) return;
    const auto now = Clock::now();
    if (now < next_resize_) return;
    next_resize_ = now + kSharePeriod;
    // Those that were told to leave may have, so they go before any join.
    if (share < kept || kept == size) kept_.store(kept = share, std::memory_order_relaxed);
    Index staying = size;
    while (staying > kept && seat(staying - 1).withdraw()) --staying;
    roster.resize(crew_, larger(staying, kept));
    kept_.store(smaller(kept, crew_.size), std::memory_order_relaxed);
    for (Index member = size; member < crew_.size; ++member)
      seat(member).offer({help, this, member}), seat(member).wake();
  }

  Run run_;
  std::fenv_t environment_;
  Index first_size_ = 1;     // the members that the stretches were dealt to
  std::atomic<Index> kept_;  // members from here on leave
  Index sleeper_count_ = 0;
  std::atomic<Index> next_sleeper_{0};
  Clock::time_point next_resize_{};
  Crew crew_;
  Seat* sleepers_[kMostThreads];
  Stretches stretches_;
};

// Not inlined, so that other jobs need no such room on the stack.
XPLINEAR_ONE_COPY void work_together(Run& run, Index wanted) {
  run.status = SharedRun(run, wanted).complete();
}

thread_local Rehearsal* rehearsal = nullptr;

XPLINEAR_ONE_COPY void rehearse(Run& run, Index threads) {
  Rehearsal& record = *std::exchange(rehearsal, nullptr);  // a task's own jobs count as that task
  const Index number = record.tasks.empty() ? 0 : record.tasks.back().job + 1;
  const Job& job = run.job;
  auto now = Clock::now();
  for (Index stretch = 0, task = 0; stretch < threads; ++stretch) {
    as_worker(run, true, [&](Worker& worker) {
      for (; task < Stretches::start(job.tasks, threads, stretch + 1); ++task) {
        if (is_cancelled(worker)) return;
        if (record.starts_afresh) worker.staged = -1;
        job.perform(job.plan, task, worker);
        const auto start = std::exchange(now, Clock::now());
        const std::chrono::duration<double> taken = now - start;
        record.tasks.push_back({number, stretch, taken.count()});
      }
    });
  }
  rehearsal = &record;
}

Status execute(const Job& job, const Control& control, bool is_outer) {
  Run run{job, control, is_outer};
  if (job.is_long) run.next_check = Clock::now() + kInterruptPeriod;
  const Index wanted = smaller(smaller(job.threads, job.tasks), kMostThreads);
  if (wanted <= 1)
    work_alone(run);
  else
    (rehearsal ? rehearse : work_together)(run, wanted);
  return run.status;
}

}  // namespace

Status execute(const Job& job, const Control& control) { return execute(job, control, false); }
Status execute_outer(const Job& job, const Control& control) { return execute(job, control, true); }

bool is_cancelled(Worker& worker) {
  Run& run = *worker.run;
  if (run.status.load(std::memory_order_relaxed) != Status::done) return true;
  if (!worker.is_caller || !run.job.is_long || !run.control.should_stop) return false;
  if (Clock::now() < run.next_check) return false;
  if (run.control.should_stop(run.control.context)) run.status = Status::interrupted;
  run.next_check = Clock::now() + kInterruptPeriod;
  return run.status != Status::done;
}

void set_capacity(Index threads) { roster.capacity = threads; }

// Up to half as many again would save about what lines take to come from another L3 cache.
Index near_enough(Index threads) {
  const Index cores = roster.cluster_cores.load(std::memory_order_relaxed);
  return cores < threads && 2 * threads <= 3 * cores ? cores : threads;
}

// A team that spins must be used, or it would fight the workers for the CPUs. One that sleeps takes
// 30 µs to wake for every job. Asking makes a team, which may put all others to sleep, so a further
// thread asks only once the workers have met a rival.
bool prefers_team(int size, bool is_main_thread) {
  static std::atomic<bool> has_other_callers{false};
  thread_local struct {
    bool spins = false;
    unsigned contests = Seat::contests;
    Clock::time_point expires{};
  } finding;
  if (!has_other_callers.load(std::memory_order_relaxed)) {
    if (is_main_thread) return true;
    has_other_callers = true;
  }
  const unsigned contests = Seat::contests.load(std::memory_order_relaxed);
  if (!is_main_thread && !finding.spins && contests == finding.contests) return false;
  if (const auto now = Clock::now(); now >= finding.expires)
    finding = {!roster.is_crowded() && team_spins(size), contests, now + kTeamPeriod};
  return finding.spins;
}

void rehearse_into(Rehearsal* record) { rehearsal = record; }

}  // namespace xplinear
