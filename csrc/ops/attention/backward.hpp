// Attention's gradients. Each block of scores is found again, as (keys, queries), and the saved
// log-sum-exp turns it into weights P. With dS = P (dY vᵀ - dY · y), five products give the rest.
//
// No two threads add to one number, and the order of the additions does not depend on them.
// Batches that share a gradient belong to one owner. Where owners are few, the blocks of queries
// and of keys are each dealt into hands, and in round r the queries of hand i meet the keys of
// hand i + r.
#pragma once

#include "ops/attention/scores.hpp"

namespace xplinear {
namespace {

template <class T>
class Backward : public ScorePlan<T> {
  using Base = ScorePlan<T>;
  using Base::a_;
  using Base::kSize;
  using Base::stride_;
  // Of a block, both ways: the window then gives every hand the same work in a round.
  static constexpr Index kSide = kPanel, kStrips = kSide / kEdgeStrip<T>;
  // Rows of the scores are a cache line longer, or a tile's columns would share a few cache sets.
  static constexpr Index kWidth = padded_stride<T>(kSide);

 public:
  static constexpr const char* kName = "backward";

  Backward(const AttentionGradients& call, const BlockMasks<T>& masks)
      : Base(call, masks, kSide, kSide * kWidth), g_(call) {
    for (int axis = 0; axis < g_.members.count; ++axis) members_ *= g_.members.length[axis];
    owners_ = a_.batches / members_;
    hands_ = count_hands();
    round_ = hands_ > 1 ? -1 : 0;
    this->tasks = owners_;
    const auto reserve = [&](Index count) { return this->scratch.template reserve<T>(count); };
    q_panel_ = reserve(a_.depth * kWidth), dy_panel_ = reserve(a_.value_depth * kWidth);
    q_ = reserve(kSide * stride_), dy_ = reserve(kSide * stride_), k_ = reserve(kSide * stride_);
    ds_ = reserve(kSide * kWidth), slopes_ = reserve(a_.softcap > 0 ? kSide * kWidth : 0);
  }

  bool next_round() {
    this->tasks = owners_ * hands_;
    return ++round_ < hands_;
  }

  void perform(Index task, Worker& worker) const {
    const Index owner = offset_of(g_.owners, task % owners_), hand = task / owners_;
    const char* cleared[4] = {};
    for (Index member = 0; member < members_ && !is_cancelled(worker); ++member) {
      const Index batch = owner + offset_of(g_.members, member);
      if (round_ < 0 || hands_ == 1) clear(batch, cleared);
      if (round_ < 0) continue;
      for (Index first = hand * kSide; first < a_.queries; first += hands_ * kSide)
        sweep(batch, {first, smaller(first + kSide, a_.queries)}, (hand + round_) % hands_, worker);
    }
  }

 private:
  // For each query of a panel. `expected` is dY · y, the mean of dY vᵀ under P.
  struct Softmax {
    T shift[kSide], factor[kSide], expected[kSide];
  };

  // A panel of queries is staged again in each round. Two blocks of keys repay that while tasks
  // are scarce; after that it takes sixteen.
  Index count_hands() const {
    const bool is_one_sum = g_.dbias.data && !g_.dbias.step && !g_.dbias.rows.stride[0];
    if (is_one_sum) return 1;
    const Index open =
                    smaller(this->masks_.mask.mean_open_keys(), this->masks_.bias.mean_open_keys()),
                seen = smaller(smaller(a_.keys, open), a_.highest - a_.lowest);
    const Index needed = smaller(16 / owners_, ceil_div(a_.keys, 2 * kSide)),
                cheap = smaller(ceil_div(128, owners_), seen / (16 * kSide));
    return clamped(larger(needed, cheap), 1, ceil_div(a_.queries, kSide));
  }

  // Zeros in the matrices that this batch is the first to add to: those beyond the last `cleared`.
  void clear(Index batch, const char* (&cleared)[4]) const {
    const auto zero = [&](const Operand& gradient, Index count, const char*& last) {
      if (!gradient.data) return;
      const char* matrix = matrix_of(gradient, batch).data;
      if (!last || matrix > last) std::memset(const_cast<char*>(last = matrix), 0, count * kSize);
    };
    zero(g_.dq, a_.queries * a_.depth, cleared[0]);
    zero(g_.dk, a_.keys * a_.depth, cleared[1]);
    zero(g_.dv, a_.keys * a_.value_depth, cleared[2]);
    const Index columns = g_.dbias.step ? a_.keys : smaller(a_.keys, 1);
    if (columns) zero(g_.dbias, (g_.dbias.rows.stride[0] ? a_.queries : 1) * columns, cleared[3]);
    if (g_.dsinks) std::memset(g_.dsinks + batch * a_.queries * kSize, 0, a_.queries * kSize);
  }

  // A panel of queries against one hand of the keys.
  void sweep(Index batch, Span queries, Index hand, Worker& worker) const {
    const VisibleKeys<T> visible = this->visible_to(batch, queries);
    const Span window = visible.window();
    const Index first = window.first / kSide, skipped = (hand - first % hands_ + hands_) % hands_;
    Softmax softmax;
    bool is_staged = false;
    for (Index key = (first + skipped) * kSide; key < window.end; key += hands_ * kSide) {
      const Span block = visible.trimmed({key, key + kSide});
      if (!block.size()) continue;
      if (is_cancelled(worker)) return;
      if (!is_staged) stage(batch, queries, softmax, worker);
      is_staged = true;
      // The whole block, unless its strips of keys are seen by different queries.
      Span strips[kStrips], attending[kStrips];
      bool is_even = true;
      for (Index i = 0; i < kStrips; ++i) {
        strips[i] = visible.trimmed({key + i * kEdgeStrip<T>, key + (i + 1) * kEdgeStrip<T>});
        attending[i] = queries_that_see(batch, queries, strips[i]);
        is_even &= attending[i].first == attending[0].first && attending[i].end == attending[0].end;
      }
      if (is_even) strips[0] = block;
      for (Index i = 0; i < (is_even ? 1 : kStrips); ++i)
        if (attending[i].size())
          pull_back(batch, queries, attending[i], strips[i], softmax, worker);
    }
  }

  // A panel without the vectors at its start, and the queries at its end, that see none of the
  // keys.
  Span queries_that_see(Index batch, Span panel, Span keys) const {
    Span attending{panel.end, panel.end};
    for (Index first = panel.first; first < panel.end; first += kEdgeStrip<T>) {
      const Span strip{first, smaller(first + kEdgeStrip<T>, panel.end)};
      if (this->visible_to(batch, strip).trimmed(keys).size())
        attending = {smaller(attending.first, first), strip.end};
    }
    if (!attending.size()) return attending;
    attending = queries_in_window(a_, keys).within(attending);
    return {attending.first / kLanes<T> * kLanes<T>, attending.end};
  }

  XPLINEAR_ONE_COPY void stage(Index batch, Span queries, Softmax& softmax, Worker& worker) const {
    const Index rows = queries.size(), depth = a_.value_depth, length = depth + kSavedBesideResult;
    T *q = q_.in(worker), *dy = dy_.in(worker), *q_panel = q_panel_.in(worker);
    gather(matrix_of(a_.q, batch).from(queries.first, 0), rows, a_.depth, q, stride_);
    gather(this->block_of(q, stride_).transposed(), a_.depth, rows, q_panel, kWidth);
    for (Index d = 0; d < a_.depth; ++d)
      this->scale_all(q_panel + d * kWidth, rows, static_cast<T>(a_.scale));
    scale_finite(q, rows);
    gather(matrix_of(g_.dy, batch).from(queries.first, 0), rows, depth, dy, stride_);
    gather(this->block_of(dy, stride_).transposed(), depth, rows, dy_panel_.in(worker), kWidth);

    const Index position = batch * a_.queries + queries.first;
    const T* y = reinterpret_cast<const T*>(a_.saved) + position * length;
    softmax = {};
    for (Index i = 0; i < rows; ++i, y += length, dy += stride_) {
      Vec<T> sum{};
      Index e = 0;
      for (; e + kLanes<T> <= depth; e += kLanes<T>)
        sum = fma(load<T>(y + e), load<T>(dy + e), sum);
      if (e < depth)
        sum = fma(load_first<T>(reinterpret_cast<const char*>(y + e), depth - e), load<T>(dy + e),
                  sum);
      sum_across<T, 1>(&sum);
      softmax.expected[i] = sum[0], softmax.shift[i] = y[depth], softmax.factor[i] = y[depth + 1];
    }
    if (!g_.dsinks) return;
    const T sink = this->sink_of(batch, worker);
    T terms[kSide];
    for (Index i = 0; i < rows; i += kLanes<T>)
      write(terms + i, -share(splat(sink), softmax, i) * load<T>(softmax.expected + i));
    std::memcpy(g_.dsinks + position * kSize, terms, rows * kSize);
  }

  static XPLINEAR_INLINE Vec<T> share(Vec<T> score, const Softmax& softmax, Index query) {
    return exp_of_negative<T>(score - load<T>(softmax.shift + query)) *
           load<T>(softmax.factor + query);
  }

  // A hidden key or a blind query may be NaN, and its zero in dS times that must stay zero.
  void scale_finite(T* values, Index rows) const {
    const T scale = static_cast<T>(a_.scale);
    const Index depth = a_.depth, stride = stride_;
    for (; rows > 0; --rows, values += stride) {
      for (Index i = 0; i < depth; i += kLanes<T>) {
        const Vec<T> value = load<T>(values + i);
        write(values + i, value - value == 0 ? value * scale : Vec<T>{});
      }
    }
  }

  XPLINEAR_ONE_COPY void pull_back(Index batch, Span panel, Span queries, Span keys,
                                   const Softmax& softmax, Worker& worker) const {
    const Index offset = queries.first - panel.first;
    const Index rows = keys.size(), columns = queries.size();
    T *k = k_.in(worker), *p = this->scores_.in(worker), *ds = ds_.in(worker);
    T* slopes = a_.softcap > 0 ? slopes_.in(worker) : nullptr;

    gather(matrix_of(a_.k, batch).from(keys.first, 0), rows, a_.depth, k, stride_);
    this->multiply(this->block_of(k, stride_), rows, a_.depth, columns,
                   q_panel_.in(worker) + offset, kWidth, p, kWidth, true);
    this->make_scores(p, kWidth, true, batch, queries, keys, worker, slopes);
    for (Index column = 0; column < columns; column += kLanes<T>)
      for (Index i = column; i < rows * kWidth; i += kWidth)
        write(p + i, share(load<T>(p + i), softmax, offset + column));
    add_product(g_.dv, {batch, keys.first, rows, 0, a_.value_depth}, this->block_of(p, kWidth),
                columns, dy_.in(worker) + offset * stride_, worker);
    if (!g_.dq.data && !g_.dk.data && !g_.dbias.data) return;

    const Strided v = this->elements_of(a_.v, {batch, keys.first, rows, 0, a_.value_depth}, worker);
    this->multiply(v, rows, a_.value_depth, columns, dy_panel_.in(worker) + offset, kWidth, ds,
                   kWidth, true);
    const auto multiply_by = [&](const T* factors, const T* less) {
      for (Index column = 0; column < columns; column += kLanes<T>) {
        const Vec<T> mean = less ? load<T>(less + column) : Vec<T>{};
        for (Index i = column; i < rows * kWidth; i += kWidth) {
          const Vec<T> term = (load<T>(ds + i) - mean) * load<T>(factors + i);
          write(ds + i, load<T>(p + i) == 0 ? Vec<T>{} : term);  // whatever a hidden key gave
        }
      }
    };
    multiply_by(p, softmax.expected + offset);
    const Strided by_key = this->block_of(ds, kWidth);
    if (g_.dbias.data) add_to_bias(batch, queries, keys, by_key.transposed(), worker);
    if (slopes) multiply_by(slopes, nullptr);
    add_product(g_.dk, {batch, keys.first, rows, 0, a_.depth}, by_key, columns,
                q_.in(worker) + offset * stride_, worker);
    scale_finite(k, rows);
    add_product(g_.dq, {batch, queries.first, columns, 0, a_.depth}, by_key.transposed(), rows, k,
                worker);
  }

  static T* place_of(const Strided& block) {
    return reinterpret_cast<T*>(const_cast<char*>(block.data));
  }

  static void add_row(T* to, const T* terms, Index count) {
    Index i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>)
      write(to + i, load<T>(to + i) + load<T>(terms + i));
    for (; i < count; ++i) to[i] += terms[i];
  }

  // Some rows of a gradient += x · staged rows.
  XPLINEAR_ONE_COPY void add_product(const Operand& gradient, const Region& part, const Strided& x,
                                     Index depth, const T* rows, Worker& worker) const {
    if (!gradient.data) return;
    T *sums = place_of(matrix_of(gradient, part.batch)) + part.row * part.columns,
      *padded = this->staged_.in(worker);
    if (part.columns % kLanes<T> == 0)
      return this->multiply(x, part.rows, depth, part.columns, rows, stride_, sums, part.columns,
                            false);
    this->multiply(x, part.rows, depth, part.columns, rows, stride_, padded, stride_, true);
    for (Index row = 0; row < part.rows; ++row)
      add_row(sums + row * part.columns, padded + row * stride_, part.columns);
  }

  XPLINEAR_ONE_COPY void add_to_bias(Index batch, Span queries, Span keys, const Strided& by_query,
                                     Worker& worker) const {
    const Strided sums = matrix_of(g_.dbias, batch).from(queries.first, keys.first);
    T* terms = this->terms_.buffer(worker);
    Index rows = queries.size(), columns = keys.size();
    gather(by_query, rows, columns, terms, kWidth);
    // A block's terms are added up first, which keeps the chains short.
    for (; sums.row_stride == 0 && rows > 1; --rows)
      add_row(terms, terms + (rows - 1) * kWidth, columns);
    for (Index row = 0; row < rows; ++row, terms += kWidth) {
      if (sums.column_stride == 0)
        for (Index i = 1; i < columns; ++i) terms[0] += terms[i];
      add_row(place_of(sums.from(row, 0)), terms, sums.column_stride ? columns : 1);
    }
  }

  const AttentionGradients& g_;
  Index members_ = 1, owners_, hands_, round_;  // round -1 only clears
  Buffer<T> q_panel_, dy_panel_, q_, dy_, k_, ds_, slopes_;
};

}  // namespace
}  // namespace xplinear
