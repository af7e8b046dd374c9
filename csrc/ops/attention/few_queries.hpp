// Scores lie as (queries, keys), with keys in the lanes: decoding would leave a panel of queries
// nearly empty.
#pragma once

#include "ops/attention/plan.hpp"
#include "tiles/dot_tiles.hpp"
#include "tiles/row_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
class FewQueries : public AttentionPlan<T> {
  using Base = AttentionPlan<T>;
  static constexpr Index kKeys = 256;
  static_assert(kFoldedKeys % kKeys == 0);
  using Base::a_;

 public:
  static constexpr const char* kName = "few_queries";
  static constexpr Index kQueries = 6;

  explicit FewQueries(const Attention& call) : Base(call, kQueries, kKeys, kQueries * kKeys) {
    q_ = this->scratch.template reserve<T>(kQueries * this->stride_);
    y_ = this->scratch.template reserve<T>(kQueries * this->stride_);
    chain_ = this->scratch.template reserve<T>(kQueries * this->stride_);
  }

  void perform(Index task, Worker& worker) const {
    const Region y = this->queries_of(task);
    const Index stride = this->stride_;
    T* q = q_.in(worker);
    gather(matrix_of(a_.q, y.batch).from(y.row, 0), y.rows, a_.depth, q, stride);
    for (Index r = 0; r < y.rows; ++r)
      this->scale_all(q + r * stride, a_.depth, static_cast<T>(a_.scale));
    this->without_overflow([&](T shrink) { return average(y, shrink, worker); });
    this->write_out({y_.in(worker), stride}, y, worker);
  }

 private:
  XPLINEAR_ONE_COPY bool average(const Region& y, T shrink, Worker& worker) const {
    const Index stride = this->stride_, seen = this->keys_seen_by(y);
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    std::memset(sums, 0, y.rows * stride * sizeof(T));
    T* folded = this->fresh_folds(seen, y.rows * stride, worker);
    Averages<T> averages[kQueries];
    for (Index r = 0; r < y.rows; ++r)
      averages[r].start(sums + r * stride, ceil_div(a_.value_depth, kLanes<T>), kLanes<T>,
                        folded ? folded + 2 * r * stride : nullptr);

    const auto adjoins = [](const Block& block) {
      return tiles_read<T>(block.type) && block.column_stride == size_of(block.type);
    };
    for (Index key = 0; key < seen && !is_cancelled(worker); key += kKeys) {
      const Index keys = smaller(kKeys, seen - key), padded = round_up(keys, kLanes<T>);
      const Block k = this->rows_of(a_.k, {y.batch, key, keys, 0, a_.depth}, worker, adjoins);
      Tile<T> scoring = tile_for(q, stride, k, a_.depth, scores, kKeys, true);
      sweep_dot(scoring, y.rows, keys);
      const auto orient = [&](const Block& block) { return block.from(y.row, key); };
      this->apply_bias_and_mask(y.batch, orient, y.rows, keys, kKeys, worker);
      for (Index r = 0; r < y.rows; ++r) {
        T* row = scores + r * kKeys;
        for (Index i = clamped(y.row + r + a_.diagonal + 1 - key, 0, keys); i < padded; ++i)
          row[i] = kHidden<T>;
        if (key > 0 && key % kFoldedKeys == 0) averages[r].fold();
        soften(row, padded, averages[r]);
        if (shrink != 1) this->scale_all(row, padded, shrink);
      }
      const Block v = this->rows_of(a_.v, {y.batch, key, keys, 0, a_.value_depth}, worker, adjoins);
      Tile<T> mixing = tile_for(scores, kKeys, v, keys, sums, stride, false);
      sweep_rows(mixing, y.rows, a_.value_depth, chain_.in(worker));
    }
    bool fits = true;
    for (Index r = 0; r < y.rows; ++r) fits &= averages[r].conclude(shrink);
    return fits;
  }

  static Tile<T> tile_for(const T* x, Index x_stride, const Block& w, Index depth, T* sums,
                          Index sums_stride, bool fresh) {
    Tile<T> tile{};
    tile.x = x, tile.x_stride = x_stride, tile.depth = depth;
    tile.w = w.data, tile.w_stride = w.row_stride, tile.w_type = w.type;
    tile.sums = sums, tile.sums_stride = sums_stride, tile.fresh = fresh;
    return tile;
  }

  // Turns one query's scores into weights.
  static void soften(T* scores, Index keys, Averages<T>& averages) {
    Vec<T> peaks = averages.peak;
    for (Index i = 0; i < keys; i += kLanes<T>) peaks = higher(peaks, load<T>(scores + i));
    T top = kHidden<T>;
    for (int lane = 0; lane < kLanes<T>; ++lane) top = higher<T>(top, peaks[lane]);
    const Vec<T> shift = shift_for<T>(splat(top));
    Vec<T> added{};
    for (Index i = 0; i < keys; i += kLanes<T>) {
      const Vec<T> weight = exp_of_negative<T>(load<T>(scores + i) - shift);
      write(scores + i, weight);
      added += weight;
    }
    sum_across<T, 1>(&added);
    averages.advance(splat(top), splat(added[0]));
  }

  Buffer<T> q_, y_, chain_;
};

}  // namespace
}  // namespace xplinear
