#include "runtime/pool.hpp"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <new>
#include <utility>

#include "platform/bell.hpp"
#include "platform/system.hpp"
#include "runtime/pool/rehearsal.hpp"
#include "runtime/team.hpp"

namespace xplinear {
namespace {

using Clock = std::chrono::steady_clock;

// Bridges the Python between two calls. While another pool wants the CPU, only the least of it.
constexpr auto kSpin = std::chrono::microseconds(50);
constexpr auto kContestedSpin = std::chrono::microseconds(10);
// Bridges a few NumPy operations too, which saves a slow wake-up, but only on an uncontested CPU.
constexpr auto kLinger = std::chrono::microseconds(250);
constexpr auto kShortestTruce = std::chrono::milliseconds(2);
constexpr auto kLongestTruce = std::chrono::milliseconds(256);
constexpr auto kInterruptPeriod = std::chrono::milliseconds(100);
constexpr Index kMostThreads = 256;

struct alignas(64) Stretch {
  std::atomic<Index> next;
  Index first, end;
};

}  // namespace

struct Run {
  const Job& job;
  const Control& control;
  const bool is_outer;
  Stretch* stretches = nullptr;
  Index threads = 1;
  std::atomic<Status> status{Status::done};
  Clock::time_point next_check{};
  std::fenv_t environment{};
};

namespace {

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

void work(Run& run, Index seat) {
  // Taken out for the job's duration, since a signal handler may start another on this thread.
  Scratch scratch;
  scratch.swap(kept_scratch[run.is_outer]);
  if (scratch.bytes < run.job.scratch_bytes) {
    platform::free_aligned(scratch.data);
    scratch.bytes = round_up(run.job.scratch_bytes, 4096);
    scratch.data = platform::allocate_aligned(4096, scratch.bytes);
    if (!scratch.data) {
      run.status = Status::out_of_memory;
      return;
    }
  }
  Worker worker{scratch.data, -1, &run, seat == 0};
  const auto perform = [&](Index first, Index task, Index end) {
    run.job.perform(run.job.plan, run.job.backwards ? first + end - 1 - task : task, worker);
  };
  if (!run.stretches) {
    for (Index task = 0; task < run.job.tasks && !is_cancelled(worker); ++task)
      perform(0, task, run.job.tasks);
  }
  for (Index turn = 0; run.stretches && turn < run.threads; ++turn) {
    Stretch& stretch = run.stretches[(seat + turn) % run.threads];
    while (stretch.next.load(std::memory_order_relaxed) < stretch.end && !is_cancelled(worker)) {
      const Index task = stretch.next.fetch_add(1, std::memory_order_relaxed);
      if (task < stretch.end) perform(stretch.first, task, stretch.end);
    }
  }
  scratch.swap(kept_scratch[run.is_outer]);
}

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

// A worker thread. An offer that it has not taken up yet can be withdrawn, so a call never waits
// for a worker that is slow to wake.
class alignas(64) Seat {
 public:
  explicit Seat(Index number) : number_(number) {}

  bool start(platform::Thread& thread) { return platform::start_thread(serve, this, thread); }

  void offer(Run& run) {
    run_ = &run;
    announce(offered);
  }

  // Returns once the worker no longer touches the run.
  void dismiss(Worker& caller) {
    State expected = offered;
    if (state_.compare_exchange_strong(expected, idle)) return;
    const auto is_idle = [this] { return state_ == idle; };
    if (spin_until(is_idle)) return;
    // Sleeping frees this core for the worker, should another pool have pushed it off its own.
    while (!changed_.sleep_until(is_idle, kInterruptPeriod)) is_cancelled(caller);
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
      // The caller's rounding and flush-to-zero modes, or bits would depend on the thread.
      std::fesetenv(&seat.run_->environment);
      work(*seat.run_, seat.number_);
      seat.announce(idle);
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
    }
    return false;
  }

  void announce(State state) {
    state_ = state;
    changed_.ring();
  }

  const Index number_;
  Clock::time_point contested_until_{};
  std::chrono::milliseconds truce_ = kShortestTruce;
  Run* run_ = nullptr;
  std::atomic<State> state_{idle};
  platform::Bell changed_;
};

// Seats are never destroyed: their threads may outlive the interpreter.
struct {
  std::atomic<bool> taken;
  Index workers;
  Seat* seats[kMostThreads];
  Stretch stretches[kMostThreads];
  platform::Placed threads[kMostThreads];
} pool;

// A forked child has none of the threads.
[[maybe_unused]] const bool watches_forks = [] {
  platform::on_fork(nullptr, [] { pool.workers = 0, pool.taken = false; });
  return true;
}();

// How many workers there are, up to `wanted`. If the system refuses more, fewer do the job.
Index hire(Index wanted) {
  while (pool.workers < wanted) {
    Seat* seat = new (std::nothrow) Seat(pool.workers + 1);
    platform::Thread thread;
    if (!seat || !seat->start(thread)) {
      delete seat;
      break;
    }
    pool.threads[pool.workers] = {thread};
    pool.seats[pool.workers++] = seat;
  }
  return smaller(pool.workers, wanted);
}

void share_out(Run& run, Index threads) {
  run.threads = threads;
  run.stretches = pool.stretches;
  std::fegetenv(&run.environment);
  for (Index seat = 0; seat < threads; ++seat) {
    Stretch& stretch = run.stretches[seat];
    stretch.first = run.job.tasks * seat / threads;
    stretch.end = run.job.tasks * (seat + 1) / threads;
    stretch.next.store(stretch.first, std::memory_order_relaxed);
  }
}

void work_with_seats(Run& run, Index wanted) {
  share_out(run, 1 + hire(wanted - 1));
  platform::place_workers(pool.threads, pool.workers, run.threads - 1);
  for (Index seat = 1; seat < run.threads; ++seat) pool.seats[seat - 1]->offer(run);
  work(run, 0);
  Worker caller{nullptr, -1, &run, true};
  for (Index seat = 1; seat < run.threads; ++seat) pool.seats[seat - 1]->dismiss(caller);
}

// The whole team is called even if fewer would do, or its runtime would end the other threads.
void work_with_team(Run& run, Index wanted) {
  share_out(run, wanted);
  const auto as_member = [](void* context, int member) {
    Run& run = *static_cast<Run*>(context);
    if (member == 0) return work(run, 0);
    if (member >= run.threads) return;
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&run.environment);
    work(run, member);
    std::fesetenv(&own);
  };
  run_on_team(run.control.threads, as_member, &run);
}

thread_local Rehearsal* rehearsal = nullptr;

void rehearse(Run& run, Index threads) {
  Rehearsal& record = *std::exchange(rehearsal, nullptr);  // a task's own jobs count as that task
  const Index number = record.tasks.empty() ? 0 : record.tasks.back().job + 1;
  for (Index seat = 0; seat < threads; ++seat) {
    const auto perform = [&](Index task, Worker& worker) {
      if (record.starts_afresh) worker.staged = -1;
      const auto start = Clock::now();
      run.job.perform(run.job.plan, task, worker);
      const std::chrono::duration<double> taken = Clock::now() - start;
      record.tasks.push_back({number, seat, taken.count()});
    };
    Job timed = run.job;
    timed.plan = &perform, timed.backwards = false;
    timed.perform = [](const void* plan, Index task, Worker& worker) {
      (*static_cast<decltype(&perform)>(plan))(task, worker);
    };
    const Index first = run.job.tasks * seat / threads;
    Stretch stretch{{first}, first, run.job.tasks * (seat + 1) / threads};
    Run part{timed, run.control, run.is_outer, &stretch};
    if (run.status == Status::done) work(part, 0), run.status = part.status.load();
  }
  rehearsal = &record;
}

}  // namespace

void rehearse_into(Rehearsal* record) { rehearsal = record; }

bool is_cancelled(Worker& worker) {
  Run& run = *worker.run;
  if (run.status.load(std::memory_order_relaxed) != Status::done) return true;
  if (!worker.is_caller || !run.job.is_long || !run.control.should_stop) return false;
  if (Clock::now() < run.next_check) return false;
  if (run.control.should_stop(run.control.context)) run.status = Status::interrupted;
  run.next_check = Clock::now() + kInterruptPeriod;
  return run.status != Status::done;
}

static Status execute(const Job& job, const Control& control, bool is_outer) {
  Run run{job, control, is_outer};
  if (job.is_long) run.next_check = Clock::now() + kInterruptPeriod;
  const Index wanted = smaller(smaller(job.threads, job.tasks), kMostThreads);
  if (wanted > 1 && rehearsal) {
    rehearse(run, wanted);
    return run.status;
  }
  // While another call has the pool the cores are busy, so this one works alone.
  if (wanted <= 1 || pool.taken.exchange(true)) {
    work(run, 0);
    return run.status;
  }
  (control.uses_team ? work_with_team : work_with_seats)(run, wanted);
  pool.taken = false;
  return run.status;
}

Status execute(const Job& job, const Control& control) { return execute(job, control, false); }
Status execute_outer(const Job& job, const Control& control) { return execute(job, control, true); }

}  // namespace xplinear
