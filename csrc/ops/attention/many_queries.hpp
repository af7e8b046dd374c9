// Scores lie as (keys, queries), with a panel of queries in the lanes. The softmax then needs no
// sum across lanes, and K and V are read in place, one element at a time.
#pragma once

#include "ops/attention/plan.hpp"
#include "tiles/panel_tiles.hpp"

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

  explicit ManyQueries(const Attention& call) : Base(call, kPanel, kKeys, kKeys * kPanel) {
    q_ = this->scratch.template reserve<T>(a_.depth * kPanel);
    y_ = this->scratch.template reserve<T>(a_.value_depth * kPanel);
  }

  void perform(Index task, Worker& worker) const {
    const Region y = this->queries_of(task);
    const Index width = round_up(y.rows, kLanes<T>);
    T* q = q_.in(worker);
    gather(matrix_of(a_.q, y.batch).from(y.row, 0).transposed(), a_.depth, y.rows, q, width);
    this->scale_all(q, a_.depth * width, static_cast<T>(a_.scale));
    this->without_overflow([&](T shrink) { return average(y, width, shrink, worker); });
    const Block by_query{reinterpret_cast<char*>(y_.in(worker)), kTypeOf<T>, kSize, width * kSize};
    gather(by_query, y.rows, a_.value_depth, this->staged_.in(worker), this->stride_);
    this->write_out({this->staged_.in(worker), this->stride_}, y, worker);
  }

 private:
  static constexpr Index kSize = sizeof(T);

  XPLINEAR_ONE_COPY bool average(const Region& y, Index width, T shrink, Worker& worker) const {
    const Index seen = this->keys_seen_by(y), vectors = width / kLanes<T>;
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    std::memset(sums, 0, a_.value_depth * width * sizeof(T));
    T* folded = this->fresh_folds(seen, a_.value_depth * width, worker);
    Averages<T> averages[kPanel / kLanes<T>];
    for (Index v = 0; v < vectors; ++v)
      averages[v].start(sums + v * kLanes<T>, a_.value_depth, width,
                        folded ? folded + 2 * v * a_.value_depth * kLanes<T> : nullptr);

    const auto usable = [](const Block& block) { return block.holds<T>(); };
    for (Index key = 0; key < seen && !is_cancelled(worker); key += kKeys) {
      const Index keys = smaller(kKeys, seen - key);
      const Block k = this->rows_of(a_.k, {y.batch, key, keys, 0, a_.depth}, worker, usable);
      multiply(k, keys, a_.depth, q, scores, width, true);
      const auto orient = [&](const Block& block) { return block.from(y.row, key).transposed(); };
      this->apply_bias_and_mask(y.batch, orient, keys, y.rows, width, worker);
      for (Index i = larger(y.row + a_.diagonal + 1 - key, 0); i < keys; ++i) {
        const Index blind = key + i - a_.diagonal - y.row;  // the first queries, which it is after
        for (Index query = 0; query < blind; ++query) scores[i * width + query] = kHidden<T>;
      }
      for (Index v = 0; v < vectors; ++v) {
        if (key > 0 && key % kFoldedKeys == 0) averages[v].fold();
        soften(scores + v * kLanes<T>, keys, width, averages[v]);
      }
      if (shrink != 1) this->scale_all(scores, keys * width, shrink);
      const Block v = this->rows_of(a_.v, {y.batch, key, keys, 0, a_.value_depth}, worker, usable);
      multiply(v.transposed(), a_.value_depth, keys, scores, sums, width, false);
    }

    bool fits = true;
    for (Index v = 0; v < vectors; ++v) fits &= averages[v].conclude(shrink);
    return fits;
  }

  static void multiply(const Block& x, Index rows, Index depth, const T* panel, T* sums,
                       Index width, bool fresh) {
    PanelTile<T> tile{};
    tile.x = reinterpret_cast<const T*>(x.data);
    tile.x_stride = x.row_stride / kSize, tile.x_step = x.column_stride / kSize;
    tile.read_staged(panel, width);
    tile.depth = depth;
    tile.sums = sums, tile.sums_stride = width, tile.fresh = fresh;
    sweep_panel(tile, rows, width);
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

  Buffer<T> q_, y_;
};

}  // namespace
}  // namespace xplinear
