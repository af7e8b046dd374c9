// Decoding has few heads to share among threads, so their keys are split too. Each split gives a
// softmax of its own, and the task that ends last merges them, always in the same order.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "ops/attention/averages.hpp"
#include "ops/attention/span.hpp"
#include "ops/jobs.hpp"

namespace xplinear {
namespace {

template <class T>
class KeySplits {
  // Starting and merging a split take about as long as 20 keys do. Short splits therefore make only
  // a few tasks, and it takes long ones to make enough.
  static constexpr Index kShortSplit = 512, kFewTasks = 16, kLongSplit = 1024, kEnoughTasks = 64;

 public:
  // For so many heads of K and V. The splits fix the result's bits, so they ignore the threads.
  KeySplits(const Attention& call, Index heads, Index unit)
      : a_(call),
        window_(keys_in_window(call, {0, call.queries})),
        columns_(round_up(call.value_depth, kLanes<T>)) {
    const Index keys = window_.size();
    const Index wanted = larger(smaller(keys / kShortSplit, kFewTasks / heads),
                                clamped(keys / kLongSplit, 1, ceil_div(kEnoughTasks, heads)));
    length_ = round_up(larger(ceil_div(window_.size(), wanted), 1), unit);
    count_ = larger(ceil_div(window_.size(), length_), 1);
  }

  Index count() const { return count_; }
  Span keys_of(Index split) const {
    return Span{window_.first + split * length_, window_.first + (split + 1) * length_}.within(
        window_);
  }

  // Returns false if memory has run out.
  bool allocate(Index merges) {
    if (count_ == 1) return true;
    parts_.reset(new (std::nothrow) T[a_.batches * a_.queries * count_ * (columns_ + 2)]);
    ended_.reset(new (std::nothrow) std::atomic<Index>[merges]());
    return parts_ && ended_;
  }

  // Rows count the queries of all batches.
  void keep(Index row, Index split, const T* average, const Averages<T>& softmax) const {
    T* part = part_of(row, split);
    std::memcpy(part, average, columns_ * sizeof(T));
    part[columns_] = softmax.total()[0] == 0 ? kHidden<T> : softmax.shift()[0];
    part[columns_ + 1] = softmax.total()[0];
  }

  // Each split's task asks once, when it has kept its rows.
  bool is_last(Index merge) const {
    return (ended_[merge].fetch_add(1, std::memory_order_acq_rel) + 1) % count_ == 0;
  }

  void merge(Index row, T* average) const {
    T shifts[kEnoughTasks], shares[kEnoughTasks], peak = kHidden<T>;
    const Index padded = round_up(count_, kLanes<T>);
    for (Index i = 0; i < padded; ++i) {
      shifts[i] = i < count_ ? part_of(row, i)[columns_] : kHidden<T>;
      peak = higher(peak, shifts[i]);
    }
    for (Index i = 0; i < padded; i += kLanes<T>)
      write(shares + i, exp_of_negative<T>(load<T>(shifts + i) - shift_for<T>(splat(peak))));
    T total = 0, total_low = 0;
    for (Index i = 0; i < count_; ++i)
      add_exactly(total, total_low, shares[i] *= part_of(row, i)[columns_ + 1]);
    total += total_low;
    // The shares add up to a half, so that no sum of finite averages overflows.
    for (Index i = 0; i < count_; ++i) shares[i] = total == 0 ? 0 : shares[i] / (2 * total);
    for (Index column = 0; column < columns_; column += kLanes<T>) {
      Vec<T> high{}, low{};
      for (Index i = 0; i < count_; ++i)
        add_exactly(high, low, load<T>(part_of(row, i) + column) * shares[i]);
      write(average + column, low == low ? finite<T>(2 * (high + low)) : high);
    }
  }

 private:
  // A row's average over one split, then the shift and the total of its weights.
  T* part_of(Index row, Index split) const {
    return &parts_[(row * count_ + split) * (columns_ + 2)];
  }

  const Attention& a_;
  const Span window_;
  const Index columns_;
  Index length_, count_;
  std::unique_ptr<T[]> parts_;
  std::unique_ptr<std::atomic<Index>[]> ended_;
};

}  // namespace
}  // namespace xplinear
