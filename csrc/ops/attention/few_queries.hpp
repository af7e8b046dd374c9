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
    const Index stride = this->stride_, seen = this->keys_seen_by(y);
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    gather(matrix_of(a_.q, y.batch).from(y.row, 0), y.rows, a_.depth, q, stride);
    std::memset(sums, 0, y.rows * stride * sizeof(T));
    T peaks[kQueries], totals[kQueries];
    for (Index r = 0; r < y.rows; ++r) {
      rescale(q + r * stride, a_.depth, static_cast<T>(a_.scale));
      peaks[r] = kHidden<T>, totals[r] = 0;
    }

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
        soften(row, padded, sums + r * stride, peaks[r], totals[r]);
      }
      const Block v = this->rows_of(a_.v, {y.batch, key, keys, 0, a_.value_depth}, worker, adjoins);
      Tile<T> mixing = tile_for(scores, kKeys, v, keys, sums, stride, false);
      sweep_rows(mixing, y.rows, a_.value_depth, chain_.in(worker));
    }
    for (Index r = 0; r < y.rows; ++r)
      rescale(sums + r * stride, a_.value_depth, totals[r] == 0 ? 0 : 1 / totals[r]);
    this->write_out({sums, stride}, y, worker);
  }

 private:
  static Tile<T> tile_for(const T* x, Index x_stride, const Block& w, Index depth, T* sums,
                          Index sums_stride, bool fresh) {
    Tile<T> tile{};
    tile.x = x, tile.x_stride = x_stride, tile.depth = depth;
    tile.w = w.data, tile.w_stride = w.row_stride, tile.w_type = w.type;
    tile.sums = sums, tile.sums_stride = sums_stride, tile.fresh = fresh;
    return tile;
  }

  static void rescale(T* row, Index count, T factor) {
    for (Index i = 0; i < count; i += kLanes<T>) write(row + i, load<T>(row + i) * factor);
  }

  // Turns one query's scores into weights, and fades what earlier keys gave.
  void soften(T* scores, Index keys, T* sums, T& peak, T& total) const {
    Vec<T> peaks = splat(peak);
    for (Index i = 0; i < keys; i += kLanes<T>) peaks = higher(peaks, load<T>(scores + i));
    T top = peak;
    for (int lane = 0; lane < kLanes<T>; ++lane) top = higher<T>(top, peaks[lane]);
    const Vec<T> shift = shift_for<T>(splat(top));
    Vec<T> added{};
    for (Index i = 0; i < keys; i += kLanes<T>) {
      const Vec<T> weight = exp_of_negative<T>(load<T>(scores + i) - shift);
      write(scores + i, weight);
      added += weight;
    }
    sum_across<T, 1>(&added);
    const T fade = exp_of_negative<T>(peak - shift)[0];
    rescale(sums, a_.value_depth, fade);
    total = total * fade + added[0];
    peak = top;
  }

  Buffer<T> q_, y_, chain_;
};

}  // namespace
}  // namespace xplinear
