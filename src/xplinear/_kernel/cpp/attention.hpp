// Attention in blocks of keys, with a running softmax. Blocks that causality hides are skipped.
#pragma once

#include "dot_tiles.hpp"
#include "epilogue.hpp"
#include "jobs.hpp"
#include "row_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
constexpr T kHidden = -static_cast<T>(__builtin_inf());

// NaN is passed over here, and reaches the result through its exponential.
template <class V>
XPLINEAR_INLINE V higher(V peak, V score) {
  return score > peak ? score : peak;
}

// What to subtract from scores. While a query has nothing to attend, its peak is -inf.
template <class T>
XPLINEAR_INLINE Vec<T> shift_for(Vec<T> peak) {
  return peak == kHidden<T> ? Vec<T>{} : peak;
}

// What both arrangements of the scores share.
template <class T>
class AttentionPlan {
 public:
  ScratchLayout scratch;
  Index tasks;

 protected:
  AttentionPlan(const Attention& call, Index queries, Index keys, Index scores)
      : a_(call), queries_(queries), keys_(keys), query_blocks_(ceil_div(call.queries, queries)) {
    tasks = a_.batches * query_blocks_;
    stride_ = padded_stride<T>(larger(a_.depth, a_.value_depth));
    staged_ = scratch.reserve<T>(larger(keys, queries) * stride_);
    zeros_ = scratch.reserve<T>(stride_);
    scores_ = scratch.reserve<T>(scores);
    terms_ = scratch.reserve<T>(scores);
  }

  Region queries_of(Index task) const {
    // Causal blocks grow with their position: long ones first, so that short ones fill the gaps.
    const Index first = (query_blocks_ - 1 - task % query_blocks_) * queries_;
    return {task / query_blocks_, first, smaller(queries_, a_.queries - first), 0, a_.value_depth};
  }

  Index keys_seen_by(const Region& y) const {
    return clamped(y.row + y.rows + a_.diagonal, 0, a_.keys);
  }

  // Rows of K or V as T, in place where `usable` says so.
  template <class Usable>
  Block rows_of(const Operand& operand, const Region& part, Worker& worker, Usable usable) const {
    const Block block = matrix_of(operand, part.batch).from(part.row, 0);
    if (usable(block)) return block;
    gather(block, part.rows, part.columns, staged_.in(worker), stride_);
    return {reinterpret_cast<char*>(staged_.in(worker)), kTypeOf<T>, stride_ * Index{sizeof(T)},
            sizeof(T)};
  }

  // Adds the bias to scores and hides masked ones. `orient` turns a (queries, keys) block the way
  // the scores lie.
  template <class Orient>
  void apply_bias_and_mask(Index batch, Orient orient, Index rows, Index columns, Index stride,
                           Worker& worker) const {
    T *scores = scores_.in(worker), *terms = terms_.in(worker);
    const auto combine = [&](const Operand& operand, auto with) {
      if (!operand.data) return;
      gather(orient(matrix_of(operand, batch)), rows, columns, terms, stride);
      for (Index row = 0; row < rows; ++row)
        for (Index i = row * stride; i < row * stride + columns; i += kLanes<T>)
          write(scores + i, with(load<T>(scores + i), load<T>(terms + i)));
    };
    combine(a_.bias, [](Vec<T> score, Vec<T> bias) { return score + bias; });
    combine(a_.mask,
            [](Vec<T> score, Vec<T> mask) { return mask == 0 ? splat(kHidden<T>) : score; });
  }

  void write_out(Rows<T> rows, const Region& y, Worker& worker) const {
    std::memset(zeros_.in(worker), 0, stride_ * sizeof(T));
    finish<T>(rows, {zeros_.in(worker), 0}, Activation::none, a_.y, a_.queries, a_.value_depth, y);
  }

  const Attention& a_;
  const Index queries_, keys_, query_blocks_;  // queries_ and keys_ are a block's
  Index stride_;
  Buffer<T> staged_, zeros_, scores_, terms_;
};

// Scores lie as (keys, queries), with a panel of queries in the lanes. The softmax then needs no
// sum across lanes, and K and V are read in place, one element at a time.
template <class T>
class ManyQueries : public AttentionPlan<T> {
  using Base = AttentionPlan<T>;
  using Base::a_;
  // Whole tiles of 6 or 8 keys, whose scores take half of the L1 cache.
  static constexpr Index kKeys = 96;

 public:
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
    Tile<T> tile{};
    tile.x = reinterpret_cast<const T*>(x.data);
    tile.x_stride = x.row_stride / kSize, tile.x_step = x.column_stride / kSize;
    tile.w = reinterpret_cast<const char*>(panel), tile.w_stride = width * kSize;
    tile.w_type = kTypeOf<T>, tile.depth = depth;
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

// Scores lie as (queries, keys), with keys in the lanes: decoding would leave a panel of queries
// nearly empty.
template <class T>
class FewQueries : public AttentionPlan<T> {
  using Base = AttentionPlan<T>;
  static constexpr Index kKeys = 256;
  using Base::a_;

 public:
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

template <class T>
Status attend(const Attention& call, const Control& control) {
  const double work = (call.queries + 4.0) * call.batches * call.keys *
                      (call.depth + call.value_depth + 24) / kLanes<T>;
  if (call.queries <= FewQueries<T>::kQueries)
    return launch(FewQueries<T>(call), work, control, next_direction());
  return launch(ManyQueries<T>(call), work, control);
}

}  // namespace
}  // namespace xplinear
