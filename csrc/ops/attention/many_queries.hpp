// Scores lie as (keys, queries), with a panel of queries in the lanes. The softmax then needs no
// sum across lanes, and K and V are read in place, one element at a time.
#pragma once

#include "ops/attention/kept_rows.hpp"
#include "ops/attention/plan.hpp"

namespace xplinear {
namespace {

template <class T>
class ManyQueries : public AttentionPlan<T> {
  using Base = AttentionPlan<T>;
  // Whole tiles of 6 or 8 keys, whose scores take half of the L1 cache.
  static constexpr Index kKeys = 96;
  // Tokens whose keys and values fit the L2 cache twice, and elements that are likely there
  // already.
  static constexpr Index kShortHead = 256, kCachedElements = 1 << 17;
  static_assert(kFoldedKeys % kKeys == 0);

 public:
  static constexpr const char* kName = "many_queries";

  ManyQueries(const Attention& call, const BlockMasks<T>& masks, Index threads)
      : Base(call, masks, kPanel, kKeys),
        height_(height_for(call, threads)),
        parts_(ceil_div(call.queries, height_)),
        fetches_(1.0 * call.batches * (call.queries + call.keys) * (call.depth + call.value_depth) >
                 kCachedElements),
        kept_keys_(call.k, call.keys, call.depth, ceil_div(call.queries, kPanel), this->scratch),
        kept_values_(call.v, call.keys, call.value_depth, ceil_div(call.queries, kPanel),
                     this->scratch) {
    this->tasks = a_.batches * parts_;
    q_ = this->scratch.template reserve<T>(a_.depth * kPanel);
    y_ = this->scratch.template reserve<T>(a_.value_depth * kPanel);
  }

  void perform(Index task, Worker& worker) const {
    begin(task, worker);
    const Region y = region_of(task);
    Fetcher fetcher = fetcher_for(task, y);
    attend_in_floats(y, fetcher, worker);
  }

 protected:
  using Base::a_;

  void begin(Index task, Worker& worker) const {
    if (std::exchange(worker.staged, task) < 0)
      kept_keys_.forget(worker), kept_values_.forget(worker);
  }

  void attend_in_floats(const Region& y, Fetcher& fetcher, Worker& worker) const {
    const Index width = round_up(y.rows, kLanes<T>);
    T* q = q_.in(worker);
    gather(matrix_of(a_.q, y.batch).from(y.row, 0).transposed(), a_.depth, y.rows, q, width);
    this->scale_all(q, a_.depth * width, static_cast<T>(a_.scale));
    Averages<T> averages[kPanel / kLanes<T>];
    this->without_overflow(
        [&](unsigned shrunk) { return average(y, shrunk, averages, fetcher, worker); });
    const bool is_direct = this->writes_directly();
    T* by_query = is_direct ? reinterpret_cast<T*>(this->place_of(y)) : this->staged_.in(worker);
    const Index stride = is_direct ? this->y_row_bytes() / this->kSize : this->stride_;
    gather(this->block_of(y_.in(worker), width).transposed(), y.rows, a_.value_depth, by_query,
           stride);
    if (!is_direct) this->write_out({by_query, stride}, y, worker);
    if (a_.saved) save(y, {by_query, stride}, averages);
  }

  // Causal panels grow with their position: long ones first, so that short ones fill the gaps.
  Region region_of(Index task) const {
    const Index first = (parts_ - 1 - task % parts_) * height_;
    return {task / parts_, first, smaller(height_, a_.queries - first), 0, a_.value_depth};
  }

  // This task's part of the result, and what its thread will probably read next.
  Fetcher fetcher_for(Index task, const Region& y) const {
    Fetcher fetcher;
    if (!fetches_) return fetcher;
    const Index size = size_of(a_.y.type);
    fetcher.add({this->place_of(y), a_.y.type, this->y_row_bytes(), size}, y.rows, y.columns);
    const Span own = keys_seen(y.batch, y, a_.keys);
    if (task + 1 < this->tasks) {
      const Region next = region_of(task + 1);
      fetcher.add(matrix_of(a_.q, next.batch).from(next.row, 0), next.rows, a_.depth);
      Index batch = next.batch;
      Span keys;
      if (larger(a_.queries, own.size()) <= kShortHead && y.batch + 1 < a_.batches) {
        // Each panel fetches its share of the next head.
        const Span all = keys_seen(batch = y.batch + 1, y, kShortHead);
        keys = {all.first + all.size() * y.row / a_.queries,
                all.first + all.size() * (y.row + y.rows) / a_.queries};
      } else {
        keys =
            keys_seen(batch, next, kShortHead).within({0, batch == y.batch ? own.first : a_.keys});
      }
      fetcher.add(matrix_of(a_.k, batch).from(keys.first, 0), keys.size(), a_.depth);
      fetcher.add(matrix_of(a_.v, batch).from(keys.first, 0), keys.size(), a_.value_depth);
    }
    const Index tile_rows = own.size() + ceil_div(own.size(), kKeys) * a_.value_depth;
    fetcher.spread_over(tile_rows / panel_tile_rows<T>(kKeys, ceil_div(y.rows, kLanes<T>)));
    return fetcher;
  }

 private:
  // A task has a panel of queries, or half of one where that evens out the threads by enough to
  // repay the narrow tiles. A half takes its panel's blocks and strips, and so has the same bits.
  static Index height_for(const Attention& call, Index threads) {
    const auto rounds = [&](Index height) {
      return ceil_div(call.batches * ceil_div(call.queries, height), threads);
    };
    const bool evens_out = 8 * rounds(kPanel / 2) < 13 * rounds(kPanel);
    return call.batches * call.queries < kTasksEach * threads * kPanel && threads > 1 && evens_out
               ? kPanel / 2
               : kPanel;
  }

  Span keys_seen(Index batch, const Region& y, Index most) const {
    return this->visible_to(batch, {y.row, y.row + y.rows}).block_from(0, most);
  }

  Strided rows_for(const Operand& operand, const KeptRows<T>& kept, Index batch, Span keys,
                   Index depth, Worker& worker) const {
    return kept.is_worthwhile()
               ? kept.rows_of(matrix_of(operand, batch), keys, worker)
               : this->elements_of(operand, {batch, keys.first, keys.size(), 0, depth}, worker);
  }

  // Some of a panel's queries, and the keys of a block that they take.
  struct Strip {
    Span queries, keys;
  };
  static constexpr Index kStrips = kPanel / kEdgeStrip<T>;

  // The whole panel, unless its strips have fewer scores by enough to repay their narrow tiles.
  Index cut(Index batch, Span queries, Span block, Strip* strips) const {
    Index count = 0, scores = 0;
    if (queries.size() <= kEdgeStrip<T>) return strips[0] = {queries, block}, 1;
    for (Index first = queries.first; first < queries.end; first += kEdgeStrip<T>) {
      const Span own{first, smaller(first + kEdgeStrip<T>, queries.end)};
      const Span keys = this->visible_to(batch, own).trimmed(block);
      if (keys.size()) strips[count++] = {own, keys}, scores += own.size() * keys.size();
    }
    if (16 * scores < 15 * queries.size() * block.size()) return count;
    strips[0] = {queries, block};
    return 1;
  }

  XPLINEAR_ONE_COPY unsigned average(const Region& y, unsigned shrunk, Averages<T>* averages,
                                     Fetcher& fetcher, Worker& worker) const {
    const Index corner = y.row / kPanel * kPanel;
    const Span queries{y.row, y.row + y.rows}, panel{corner, smaller(corner + kPanel, a_.queries)};
    const VisibleKeys<T> visible = this->visible_to(y.batch, panel);
    const Index width = round_up(y.rows, kLanes<T>), vectors = width / kLanes<T>;
    T *q = q_.in(worker), *sums = y_.in(worker), *scores = this->scores_.in(worker);
    T* folded = this->fresh_folds(visible.window().size(), a_.value_depth * width, worker);
    const Vec<T> sink = splat(this->sink_of(y.batch, worker));
    for (Index v = 0; v < vectors; ++v)
      averages[v].start(sums + v * kLanes<T>, a_.value_depth, width,
                        folded ? folded + 2 * v * a_.value_depth * kLanes<T> : nullptr, sink);

    const auto clear_sums = [&] { std::memset(sums, 0, a_.value_depth * width * sizeof(T)); };
    Span block = visible.block_from(0, kKeys);
    if (!block.size()) clear_sums();
    for (Index done = 0; block.size() && !is_cancelled(worker);
         done += kKeys, block = visible.block_from(block.first + kKeys, kKeys)) {
      if (done && done % kFoldedKeys == 0)
        for (Index v = 0; v < vectors; ++v) averages[v].fold();
      Strip strips[kStrips];
      const Index key = block.first, count = cut(y.batch, panel, block, strips);
      const bool is_fresh = !done && count && strips[0].queries.size() == panel.size();
      if (!done && !is_fresh) clear_sums();
      const auto for_strips = [&](auto use) {
        for (Index i = 0; i < count; ++i) {
          const Span strip = strips[i].queries.within(queries), keys = strips[i].keys;
          if (!strip.size()) continue;
          const Index column = strip.first - y.row;
          // Each strip's scores lie together, in rows of its own width.
          use(strip, keys, column, scores + column * kKeys, round_up(strip.size(), kLanes<T>));
        }
      };
      const Strided k = rows_for(a_.k, kept_keys_, y.batch, block, a_.depth, worker);
      for_strips([&](Span strip, Span keys, Index column, T* own, Index lanes) {
        this->multiply(k.from(keys.first - key, 0), keys.size(), a_.depth, lanes, q + column, width,
                       own, lanes, true, &fetcher);
        this->make_scores(own, lanes, true, y.batch, strip, keys, worker);
        for (Index i = 0; i < lanes; i += kLanes<T>)
          soften(own + i, keys.size(), lanes, averages[(column + i) / kLanes<T>], done > 0);
        for (Index i = 0; shrunk && i < keys.size() * lanes; i += kLanes<T>)
          this->scale_all(own + i, kLanes<T>,
                          this->shrink_of(shrunk, (column + i % lanes) / kLanes<T>));
      });
      const Strided v = rows_for(a_.v, kept_values_, y.batch, block, a_.value_depth, worker);
      for_strips([&](Span, Span keys, Index column, T* own, Index lanes) {
        this->multiply(v.from(keys.first - key, 0).transposed(), a_.value_depth, keys.size(), lanes,
                       own, lanes, sums + column, width, is_fresh, &fetcher);
      });
    }

    unsigned overflowed = 0;
    for (Index v = 0; v < vectors; ++v)
      overflowed |= !averages[v].conclude(this->shrink_of(shrunk, v)) << v;
    return overflowed;
  }

  void save(const Region& y, Rows<T> results, const Averages<T>* averages) const {
    T shifts[kPanel], factors[kPanel];
    for (Index i = 0; i < y.rows; i += kLanes<T>) {
      write(shifts + i, averages[i / kLanes<T>].shift());
      write(factors + i, averages[i / kLanes<T>].factor());
    }
    const Index depth = a_.value_depth, length = depth + kSavedBesideResult;
    T* row = reinterpret_cast<T*>(a_.saved) + (y.batch * a_.queries + y.row) * length;
    for (Index i = 0; i < y.rows; ++i, row += length) {
      std::memcpy(row, results.data + i * results.stride, depth * sizeof(T));
      row[depth] = shifts[i], row[depth + 1] = factors[i];
    }
  }

  // Turns one vector of queries' scores into weights.
  static void soften(T* scores, Index keys, Index width, Averages<T>& averages, bool has_sums) {
    Vec<T> even = averages.peak, odd = higher(even, load<T>(scores + (keys - 1) * width));
    for (Index key = 1; key < keys; key += 2) {  // two chains, to hide the latency
      even = higher(even, load<T>(scores + (key - 1) * width));
      odd = higher(odd, load<T>(scores + key * width));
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
    averages.advance(top, added, has_sums);
  }

  const Index height_, parts_;  // a head's queries are cut into parts of this height
  const bool fetches_;
  const KeptRows<T> kept_keys_, kept_values_;
  Buffer<T> q_, y_;
};

}  // namespace
}  // namespace xplinear
