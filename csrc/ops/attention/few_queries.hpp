// Scores lie as (queries, keys), with keys in the lanes: decoding would leave a panel of queries
// nearly empty. A task takes all the queries of several heads that share keys and values, and
// one split of the keys.
#pragma once

#include <initializer_list>

#include "ops/attention/plan.hpp"
#include "ops/attention/splits.hpp"
#include "tiles/dot_tiles.hpp"
#include "tiles/row_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
class FewQueries : public AttentionPlan<T> {
  using Base = AttentionPlan<T>;
  static constexpr Index kKeys = 256, kRows = VisibleKeys<T>::kMostStrips;
  static_assert(kFoldedKeys % kKeys == 0);
  using Base::a_;

 public:
  static constexpr const char* kName = "few_queries";
  const bool backwards = next_direction();

  FewQueries(const Attention& call, const BlockMasks<T>& masks, Index threads)
      : FewQueries(call, masks, KeySplits<T>(call, call.batches / sharing_heads(call), kLanes<T>),
                   threads) {}

  // Returns false if memory has run out.
  bool allocate() { return splits_.allocate(this->tasks / splits_.count()); }

  void perform(Index task, Worker& worker) const {
    // A head's splits are taken in order either way, so that each fetches the start of the next.
    const Index part = task / splits_.count(), turn = task % splits_.count();
    const Index split = backwards ? splits_.count() - 1 - turn : turn;
    const Index first = part % parts_ * heads_, heads = smaller(heads_, group_ - first);
    const Region y{part / parts_ * group_ + first, 0, heads * a_.queries, 0, a_.value_depth};
    const Index stride = this->stride_;
    T *q = q_.in(worker), *sums = y_.in(worker);
    for (Index head = 0; head < heads; ++head)
      gather(matrix_of(a_.q, y.batch + head), a_.queries, a_.depth, q + head * a_.queries * stride,
             stride);
    for (Index r = 0; r < y.rows; ++r)
      this->scale_all(q + r * stride, a_.depth, static_cast<T>(a_.scale));
    Averages<T> averages[kRows];
    this->without_overflow(
        [&](unsigned shrunk) { return average(y, split, shrunk, averages, worker); });
    if (splits_.count() > 1) {
      const Index row = y.batch * a_.queries;
      for (Index r = 0; r < y.rows; ++r)
        splits_.keep(row + r, split, sums + r * stride, averages[r]);
      if (!splits_.is_last(part)) return;
      for (Index r = 0; r < y.rows; ++r) splits_.merge(row + r, sums + r * stride);
    }
    for (Index head = 0; head < heads; ++head)
      this->write_out({sums + head * a_.queries * stride, stride},
                      {y.batch + head, 0, a_.queries, 0, y.columns}, worker);
  }

 private:
  FewQueries(const Attention& call, const BlockMasks<T>& masks, KeySplits<T>&& splits,
             Index threads)
      : FewQueries(call, masks, std::move(splits), sharing_heads(call),
                   heads_in_a_task(call, masks, splits.count(), threads)) {}

  FewQueries(const Attention& call, const BlockMasks<T>& masks, KeySplits<T>&& splits, Index group,
             Index heads)
      : Base(call, masks, heads * call.queries, kKeys),
        group_(group),
        heads_(heads),
        parts_(ceil_div(group, heads)),
        heads_see_alike_(see_alike(call, masks)),
        splits_(std::move(splits)) {
    this->tasks = a_.batches / group_ * parts_ * splits_.count();
    for (Buffer<T>* buffer : {&q_, &y_, &chain_})
      *buffer = this->scratch.template reserve<T>(heads * a_.queries * this->stride_);
  }

  // How many consecutive batches have the same matrix.
  static Index repeats(const Operand& operand) {
    const Axes& axes = operand.batch;
    return axes.stride[axes.count - 1] == 0 ? axes.length[axes.count - 1] : 1;
  }

  static Index sharing_heads(const Attention& call) {
    return smaller(repeats(call.k), repeats(call.v));
  }

  static bool see_alike(const Attention& call, const BlockMasks<T>& masks) {
    const Index group = sharing_heads(call);
    return (!masks.mask.is_built() || repeats(call.mask) >= group) &&
           (!masks.bias.is_built() || repeats(call.bias) >= group);
  }

  // As many as leave no thread idle. A query's bits depend on that only through the blocks that the
  // heads skip together, so heads that may see different keys are dealt out for a fixed number.
  static Index heads_in_a_task(const Attention& call, const BlockMasks<T>& masks, Index splits,
                               Index threads) {
    const Index group = sharing_heads(call), parts = ceil_div(see_alike(call, masks) ? threads : 8,
                                                              call.batches / group * splits);
    return even_block(group, smaller(kRows / call.queries, ceil_div(group, parts)), 1);
  }

  XPLINEAR_ONE_COPY unsigned average(const Region& y, Index split, unsigned shrunk,
                                     Averages<T>* averages, Worker& worker) const {
    const Index stride = this->stride_, queries = a_.queries;
    const Span heads{y.batch, y.batch + (heads_see_alike_ ? 1 : y.rows / queries)};
    const VisibleKeys<T> visible(a_, this->masks_, heads, {0, queries}, splits_.keys_of(split));
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    std::memset(sums, 0, y.rows * stride * sizeof(T));
    T* folded = this->fresh_folds(visible.window().size(), y.rows * stride, worker);
    for (Index r = 0; r < y.rows; ++r)
      averages[r].start(sums + r * stride, ceil_div(a_.value_depth, kLanes<T>), kLanes<T>,
                        folded ? folded + 2 * r * stride : nullptr,
                        splat(split ? kHidden<T> : this->sink_of(y.batch + r / queries, worker)));

    const auto adjoins = [](const Strided& block) {
      return tiles_read<T>(block.type) && block.column_stride == size_of(block.type);
    };
    Span block = visible.block_from(0, kKeys);
    for (Index done = 0; block.size() && !is_cancelled(worker);
         done += kKeys, block = visible.block_from(block.first + kKeys, kKeys)) {
      const Index key = block.first, keys = block.size(), padded = round_up(keys, kLanes<T>);
      const Strided k = this->rows_of(a_.k, {y.batch, key, keys, 0, a_.depth}, worker, adjoins);
      Tile<T> scoring = tile_for(q, stride, k, a_.depth, scores, kKeys, true);
      if (k.row_stride == a_.depth * size_of(k.type))
        scoring.ahead = spread(address_of(k.data) + kNear, keys * k.row_stride,
                               dot_advances<T>(y.rows, keys, a_.depth));
      sweep_dot(scoring, y.rows, keys);
      for (Index r = 0; r < y.rows; r += queries)
        this->make_scores(scores + r * kKeys, kKeys, false, y.batch + r / queries, {0, queries},
                          block, worker);
      for (Index r = 0; r < y.rows; ++r) {
        T* row = scores + r * kKeys;
        for (Index i = keys; i < padded; ++i) row[i] = kHidden<T>;
        if (done && done % kFoldedKeys == 0) averages[r].fold();
        soften(row, padded, averages[r], done > 0);
        if (shrunk) this->scale_all(row, padded, this->shrink_of(shrunk, r));
      }
      const Strided v =
          this->rows_of(a_.v, {y.batch, key, keys, 0, a_.value_depth}, worker, adjoins);
      mix(scores, y.rows, v, keys, sums, worker);
    }
    unsigned overflowed = 0;
    for (Index r = 0; r < y.rows; ++r)
      overflowed |= !averages[r].conclude(this->shrink_of(shrunk, r)) << r;
    return overflowed;
  }

  // sums += weights · v, in an order that does not depend on the number of rows.
  void mix(const T* weights, Index rows, const Strided& v, Index keys, T* sums,
           Worker& worker) const {
    const Index stride = this->stride_, depth = a_.value_depth;
    if (a_.queries * group_ > 1 && v.holds<T>() && depth % kLanes<T> == 0) {
      // With several rows the arithmetic takes the time, and panel tiles are best at it.
      constexpr Index run = 64;
      PanelTile<T> tile{};
      tile.x_stride = kKeys, tile.x_step = 1, tile.sums = sums, tile.sums_stride = stride;
      for (Index key = 0; key < keys; key += run) {
        const char* values = v.from(key, 0).data;
        tile.x = weights + key, tile.depth = smaller(run, keys - key);
        tile.read_staged(reinterpret_cast<const T*>(values), v.row_stride / this->kSize);
        if (v.row_stride == depth * this->kSize)
          tile.ahead = spread(address_of(values) + run * v.row_stride, run * v.row_stride,
                              panel_advances<T>(rows, depth, run));
        sweep_panel_of<T, Floats<kTypeOf<T>>>(tile, rows, depth);
      }
      return;
    }
    // Up to four rows always take passes of one length.
    for (Index r = 0, height; r < rows; r += height) {
      height = next_height(rows - r, 4);
      Tile<T> tile =
          tile_for(weights + r * kKeys, kKeys, v, keys, sums + r * stride, stride, false);
      tile.ahead.step = r == 0;
      sweep_rows(tile, height, depth, chain_.in(worker));
    }
  }

  static Tile<T> tile_for(const T* x, Index x_stride, const Strided& w, Index depth, T* sums,
                          Index sums_stride, bool fresh) {
    Tile<T> tile{};
    tile.x = x, tile.x_stride = x_stride, tile.depth = depth;
    tile.w = w.data, tile.w_stride = w.row_stride, tile.w_type = w.type;
    tile.sums = sums, tile.sums_stride = sums_stride, tile.fresh = fresh;
    return tile;
  }

  // Turns one query's scores into weights.
  static void soften(T* scores, Index keys, Averages<T>& averages, bool has_sums) {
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
    averages.advance(splat(top), splat(added[0]), has_sums);
  }

  const Index group_, heads_, parts_;  // a group is cut into parts of so many heads
  const bool heads_see_alike_;
  KeySplits<T> splits_;
  Buffer<T> q_, y_, chain_;
};

}  // namespace
}  // namespace xplinear
