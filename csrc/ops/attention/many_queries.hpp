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

 public:
  static constexpr const char* kName = "many_queries";

  explicit ManyQueries(const Attention& call) : Base(call, kPanel, kKeys, kKeys * kPanel) {
    q_ = this->scratch.template reserve<T>(a_.depth * kPanel);
    y_ = this->scratch.template reserve<T>(a_.value_depth * kPanel);
  }

  void perform(Index task, Worker& worker) const {
    const Region y = this->queries_of(task);
    const Index width = round_up(y.rows, kLanes<T>), seen = this->keys_seen_by(y);
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    gather(matrix_of(a_.q, y.batch).from(y.row, 0).transposed(), a_.depth, y.rows, q, width);
    for (Index i = 0; i < a_.depth * width; i += kLanes<T>)
      write(q + i, load<T>(q + i) * static_cast<T>(a_.scale));
    std::memset(sums, 0, a_.value_depth * width * sizeof(T));
    Vec<T> peaks[kPanel / kLanes<T>], totals[kPanel / kLanes<T>];
    for (Index v = 0; v < width / kLanes<T>; ++v)
      peaks[v] = splat(kHidden<T>), totals[v] = Vec<T>{};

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
      for (Index v = 0; v < width / kLanes<T>; ++v)
        soften(scores + v * kLanes<T>, keys, sums + v * kLanes<T>, width, peaks[v], totals[v]);
      const Block v = this->rows_of(a_.v, {y.batch, key, keys, 0, a_.value_depth}, worker, usable);
      multiply(v.transposed(), a_.value_depth, keys, scores, sums, width, false);
    }

    for (Index v = 0; v < width / kLanes<T>; ++v) {
      const Vec<T> factor = totals[v] == 0 ? Vec<T>{} : 1 / totals[v];
      rescale(sums + v * kLanes<T>, width, factor);
    }
    const Block by_query{reinterpret_cast<char*>(sums), kTypeOf<T>, sizeof(T), width * kSize};
    gather(by_query, y.rows, a_.value_depth, this->staged_.in(worker), this->stride_);
    this->write_out({this->staged_.in(worker), this->stride_}, y, worker);
  }

 private:
  static constexpr Index kSize = sizeof(T);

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

  void rescale(T* sums, Index width, Vec<T> factor) const {
    for (Index i = 0, end = a_.value_depth * width; i < end; i += width)
      write(sums + i, load<T>(sums + i) * factor);
  }

  // Turns one vector of queries' scores into weights, and fades what earlier keys gave.
  void soften(T* scores, Index keys, T* sums, Index width, Vec<T>& peak, Vec<T>& total) const {
    Vec<T> even = peak, odd = peak;  // two chains, to hide the latency
    for (Index key = 0; key < keys; key += 2) {
      even = higher(even, load<T>(scores + key * width));
      odd = higher(odd, load<T>(scores + smaller(key + 1, keys - 1) * width));
    }
    const Vec<T> top = higher(even, odd), shift = shift_for<T>(top);
    Vec<T> added{};
    for (Index key = 0; key < keys; ++key) {
      const Vec<T> weight = exp_of_negative<T>(load<T>(scores + key * width) - shift);
      write(scores + key * width, weight);
      added += weight;
    }
    const Vec<T> fade = exp_of_negative<T>(peak - shift);
    rescale(sums, width, fade);
    total = fma(total, fade, added);
    peak = top;
  }

  Buffer<T> q_, y_;
};

}  // namespace
}  // namespace xplinear
