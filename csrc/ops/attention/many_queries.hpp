// Scores lie as (keys, queries), with a panel of queries in the lanes. The softmax then needs no
// sum across lanes, and K and V are read in place, one element at a time.
#pragma once

#include "ops/attention/plan.hpp"

namespace xplinear {
namespace {

template <class T>
class ManyQueries : public AttentionPlan<T> {
  using Base = AttentionPlan<T>;
  using Base::a_;
  // Whole tiles of 6 or 8 keys, whose scores take half of the L1 cache.
  static constexpr Index kKeys = 96;
  static_assert(kFoldedKeys % kKeys == 0);

 public:
  static constexpr const char* kName = "many_queries";

  explicit ManyQueries(const Attention& call)
      : Base(call, kPanel, kKeys), panels_(ceil_div(call.queries, kPanel)) {
    this->tasks = a_.batches * panels_;
    q_ = this->scratch.template reserve<T>(a_.depth * kPanel);
    y_ = this->scratch.template reserve<T>(a_.value_depth * kPanel);
  }

  void perform(Index task, Worker& worker) const {
    // Causal panels grow with their position: long ones first, so that short ones fill the gaps.
    const Index first = (panels_ - 1 - task % panels_) * kPanel;
    const Region y{task / panels_, first, smaller(kPanel, a_.queries - first), 0, a_.value_depth};
    const Index width = round_up(y.rows, kLanes<T>);
    T *q = q_.in(worker), *by_query = this->staged_.in(worker);
    gather(matrix_of(a_.q, y.batch).from(y.row, 0).transposed(), a_.depth, y.rows, q, width);
    this->scale_all(q, a_.depth * width, static_cast<T>(a_.scale));
    Averages<T> averages[kPanel / kLanes<T>];
    this->without_overflow([&](T shrink) { return average(y, shrink, averages, worker); });
    gather(this->block_of(y_.in(worker), width).transposed(), y.rows, a_.value_depth, by_query,
           this->stride_);
    this->write_out({by_query, this->stride_}, y, worker);
    if (a_.saved) save(y, by_query, averages);
  }

 private:
  XPLINEAR_ONE_COPY bool average(const Region& y, T shrink, Averages<T>* averages,
                                 Worker& worker) const {
    const Span queries{y.row, y.row + y.rows}, seen = this->keys_seen_by(queries);
    const Index width = round_up(y.rows, kLanes<T>), vectors = width / kLanes<T>;
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    std::memset(sums, 0, a_.value_depth * width * sizeof(T));
    T* folded = this->fresh_folds(seen.size(), a_.value_depth * width, worker);
    const Vec<T> sink = this->sink_of(y.batch, worker);
    for (Index v = 0; v < vectors; ++v)
      averages[v].start(sums + v * kLanes<T>, a_.value_depth, width,
                        folded ? folded + 2 * v * a_.value_depth * kLanes<T> : nullptr, sink);

    for (Index key = seen.first; key < seen.end && !is_cancelled(worker); key += kKeys) {
      const Span block{key, smaller(key + kKeys, seen.end)};
      if (key > seen.first && (key - seen.first) % kFoldedKeys == 0)
        for (Index v = 0; v < vectors; ++v) averages[v].fold();
      const Index step = this->band_covers(queries, block) ? kPanel : kEdgeStrip<T>;
      const auto for_strips = [&](auto use) {
        for (Index column = 0; column < y.rows; column += step) {
          const Span strip{y.row + column, y.row + smaller(column + step, y.rows)};
          const Span keys = this->keys_seen_by(strip).within(block);
          // Each strip's scores lie together, in rows of its own width.
          if (keys.size())
            use(strip, keys, column, scores + column * kKeys, round_up(strip.size(), kLanes<T>));
        }
      };
      const Block k = this->elements_of(a_.k, {y.batch, key, block.size(), 0, a_.depth}, worker);
      for_strips([&](Span strip, Span keys, Index column, T* own, Index lanes) {
        this->multiply(k.from(keys.first - key, 0), keys.size(), a_.depth, lanes, q + column, width,
                       own, lanes, true);
        this->make_scores(own, lanes, true, y.batch, strip, keys, worker);
        for (Index i = 0; i < lanes; i += kLanes<T>)
          soften(own + i, keys.size(), lanes, averages[(column + i) / kLanes<T>]);
        if (shrink != 1) this->scale_all(own, keys.size() * lanes, shrink);
      });
      const Block v =
          this->elements_of(a_.v, {y.batch, key, block.size(), 0, a_.value_depth}, worker);
      for_strips([&](Span, Span keys, Index column, T* own, Index lanes) {
        this->multiply(v.from(keys.first - key, 0).transposed(), a_.value_depth, keys.size(), lanes,
                       own, lanes, sums + column, width, false);
      });
    }

    bool fits = true;
    for (Index v = 0; v < vectors; ++v) fits &= averages[v].conclude(shrink);
    return fits;
  }

  void save(const Region& y, const T* by_query, const Averages<T>* averages) const {
    T shifts[kPanel], factors[kPanel];
    for (Index i = 0; i < y.rows; i += kLanes<T>) {
      write(shifts + i, averages[i / kLanes<T>].shift());
      write(factors + i, averages[i / kLanes<T>].factor());
    }
    const Index depth = a_.value_depth, length = depth + kSavedBesideResult;
    T* row = reinterpret_cast<T*>(a_.saved) + (y.batch * a_.queries + y.row) * length;
    for (Index i = 0; i < y.rows; ++i, row += length) {
      std::memcpy(row, by_query + i * this->stride_, depth * sizeof(T));
      row[depth] = shifts[i], row[depth + 1] = factors[i];
    }
  }

  // Turns one vector of queries' scores into weights.
  static void soften(T* scores, Index keys, Index width, Averages<T>& averages) {
    Vec<T> even = averages.peak, odd = even;  // two chains, to hide the latency
    for (Index key = 0; key < keys; key += 2) {
      even = higher(even, load<T>(scores + key * width));
      odd = higher(odd, load<T>(scores + smaller(key + 1, keys - 1) * width));
    }
    const Vec<T> top = higher(even, odd), shift = shift_for<T>(top);
    Vec<T> added{};
    // In short runs, since the roundings of nearly equal weights would all lean one way.
    for (Index key = 0; key < keys;) {
      Vec<T> run{};
      for (const Index end = smaller(key + 24, keys); key < end; ++key) {
        const Vec<T> weight = exp_of_negative<T>(load<T>(scores + key * width) - shift);
        write(scores + key * width, weight);
        run += weight;
      }
      added += run;
    }
    averages.advance(top, added);
  }

  const Index panels_;
  Buffer<T> q_, y_;
};

}  // namespace
}  // namespace xplinear
