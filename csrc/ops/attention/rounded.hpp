// `quantize_inputs`: the tasks of many_queries.hpp, with both products in 16-bit integers. Floats
// take over for each score, and for each query, that integers would get wrong. So a query's bits
// depend only on what it sees.
#pragma once

#include "ops/attention/many_queries.hpp"
#include "ops/attention/rounded_keys.hpp"
#include "ops/attention/rounded_softmax.hpp"
#include "runtime/integer_tiles.hpp"

namespace xplinear {
namespace {

class RoundedAttention : public ManyQueries<float> {
  static constexpr Index kStrip = kEdgeStrip<float>, kBlock = RoundedKeys::kBlock,
                         kWidth = kLanes<float>;
  // Rounding adds noise of 1.25e-5 · |scale| · |q| · |k| to a score, and at most as much of its
  // norm to a result. This product of the steps holds that to 0.32%.
  static constexpr float kCoarsestSteps = 256 / kHighestLevel / kHighestLevel;
  // Fewer do not repay the rounding.
  static constexpr Index kLeastQueries = 16, kLeastKeys = 16, kLeastDepth = 8;

 public:
  static constexpr const char* kName = "rounded";

  static bool serves(const Attention& call) {
    return call.integer_tiles && call.integer_tiles->attention && !call.saved &&
           call.queries >= kLeastQueries && call.keys >= kLeastKeys &&
           smaller(call.depth, call.value_depth) >= kLeastDepth;
  }

  RoundedAttention(const Attention& call, const BlockMasks<float>& masks, Index threads)
      : ManyQueries(call, masks, threads),
        tiles_(*call.integer_tiles->attention),
        rounder_(call, scratch),
        keys_(call, rounder_, scratch),
        query_rows_(scratch.reserve<LevelPair>(kPanel * rounder_.pair_stride)),
        query_levels_(scratch.reserve<LevelPair>(kPanel * rounder_.pairs)),
        query_floats_(scratch.reserve<float>(kPanel * call.depth)),
        sums_(scratch.reserve<float>(kPanel * rounder_.value_stride)) {}

  void perform(Index task, Worker& worker) const {
    if (worker.staged < 0) keys_.forget(worker);
    begin(task, worker);
    const Region y = region_of(task);
    Fetcher fetcher = fetcher_for(task, y);
    const Index count = ceil_div(y.rows, kStrip);
    float steps[kPanel];
    rounder_.round_by_norm(matrix_of(a_.q, y.batch).from(y.row, 0), y.rows, query_rows_.in(worker),
                           steps, worker);
    Strip strips[kPanel / kStrip];
    for (Index i = 0; i < count; ++i) start(strips[i], y, i * kStrip, steps, worker);

    // The strips take each block in turn, while it is in the L1 cache.
    const Strided k = matrix_of(a_.k, y.batch), v = matrix_of(a_.v, y.batch);
    while (!is_cancelled(worker)) {
      Strip* strip = nullptr;
      for (Strip* each = strips; each < strips + count; ++each)
        if (each->next.size() && (!strip || each->next.first < strip->next.first)) strip = each;
      if (!strip) break;
      const Span keys = strip->next;
      strip->next = next_keys(y.batch, strip->queries, round_up(keys.end, kBlock));
      const Block& block = keys_.block_with(k, v, keys, worker);
      weigh(y.batch, *strip, block, keys, fetcher, worker);
      mix(y.batch, *strip, block, keys, fetcher, worker);
    }
  }

 private:
  using Block = RoundedKeys::Block;

  struct Strip {
    alignas(64) float steps[kStrip];  // with the scale
    RoundedSoftmax softmax;
    Span queries;
    Span next;          // the keys that it takes next, if any
    LevelPair* levels;  // (pairs, queries)
    float* floats;      // (depth, queries), with the scale
    float* sums;        // (queries, value depth)
    float coarsest;     // of the steps
    bool has_floats, has_sums;
  };

  // The greatest magnitude, or NaN.
  static float greatest_of(const float* steps, Span which) {
    std::uint32_t bits = 0;
    for (Index i = which.first; i < which.end; ++i) {
      const std::uint32_t own = read<std::uint32_t>(steps + i) & 0x7fffffff;
      bits = own > bits ? own : bits;
    }
    return read<float>(&bits);
  }

  // Those that the queries see in the first block, from this key on, where they see any.
  Span next_keys(Index batch, Span queries, Index key) const {
    const VisibleKeys<float> visible = visible_to(batch, queries);
    const Span first = visible.block_from(key, 1);
    return first.size() ? visible.trimmed({first.first, round_up(first.end, kBlock)}) : first;
  }

  void start(Strip& strip, const Region& y, Index offset, const float* steps,
             Worker& worker) const {
    const Index rows = smaller(kStrip, y.rows - offset), stride = rounder_.pair_stride;
    strip.queries = {y.row + offset, y.row + offset + rows};
    strip.next = next_keys(y.batch, strip.queries, 0);
    for (Index row = 0; !strip.next.size() && row < rows; ++row)
      std::memset(place_of({y.batch, strip.queries.first + row, 1, 0, y.columns}), 0,
                  y.columns * size_of(a_.y.type));
    strip.levels = query_levels_.in(worker) + offset * rounder_.pairs;
    strip.floats = query_floats_.in(worker) + offset * a_.depth;
    strip.sums = sums_.in(worker) + offset * rounder_.value_stride;
    strip.has_floats = strip.has_sums = false;
    strip.softmax.start(sink_of(y.batch, worker));
    for (Index row = 0; row < rows; row += kWidth)
      write(strip.steps + row, load<float>(steps + offset + row) * static_cast<float>(a_.scale));
    strip.coarsest = greatest_of(strip.steps, {0, rows});
    // Transposing floats keeps their bits.
    const float* by_query = reinterpret_cast<float*>(query_rows_.in(worker)) + offset * stride;
    gather(block_of(by_query, stride).transposed(), rounder_.pairs, round_up(rows, kRowGroup),
           reinterpret_cast<float*>(strip.levels), kStrip);
  }

  // Leaves the levels of a strip's weights, for some keys of one block, in place of the scores.
  void weigh(Index batch, Strip& strip, const Block& block, Span keys, Fetcher& fetcher,
             Worker& worker) const {
    const Span own{keys.first - block.first, keys.end - block.first};
    const Index vectors = ceil_div(strip.queries.size(), kWidth), rows = tiles_.rows;
    float* scores = scores_.in(worker);
    const bool are_fine = greatest_of(block.key_steps, own) * strip.coarsest <= kCoarsestSteps;
    const bool is_on_edge = !window_covers(a_, strip.queries, keys);
    for (Index row = own.first & -rows; row < own.end; row += rows) {
      fetcher.advance();
      Span lanes{0, vectors * kWidth};
      if (is_on_edge) {
        const Span seeing = queries_in_window(a_, {block.first + row, block.first + row + rows})
                                .within(strip.queries);
        if (!seeing.size()) continue;
        lanes = {(seeing.first - strip.queries.first) & -kWidth, seeing.end - strip.queries.first};
      }
      if (are_fine)
        score_in_integers(strip, block, row, lanes, scores + row * kStrip);
      else
        score_with_fallback(batch, strip, block, row, vectors, scores + row * kStrip, worker);
    }
    make_scores(scores + own.first * kStrip, kStrip, true, batch, strip.queries, keys, worker);
    vectors == 2 ? strip.softmax.take<2>(scores, own, block.value_ranges)
                 : strip.softmax.take<1>(scores, own, block.value_ranges);
  }

  // Adds the weighted values to the strip's sums, or after its last keys writes its results.
  void mix(Index batch, Strip& strip, const Block& block, Span keys, Fetcher& fetcher,
           Worker& worker) const {
    RoundedSoftmax& softmax = strip.softmax;
    const Region y{batch, strip.queries.first, strip.queries.size(), 0, a_.value_depth};
    const bool is_last = !strip.next.size(), has_sums = std::exchange(strip.has_sums, true);
    const std::uint32_t failed =
        is_last ? softmax.conclude() & ~std::uint32_t{0} >> (32 - y.rows) : 0;
    const Index direct = is_last && !failed && writes_directly() ? y.rows & -tiles_.rows : 0;
    const Index stride = rounder_.value_stride;
    const Span all{keys.first >> 1, (keys.end + 1) >> 1};  // pairs
    const LevelPair* weights = reinterpret_cast<LevelPair*>(scores_.in(worker));
    float* const results = reinterpret_cast<float*>(place_of(y));
    for (Index row = 0; row < y.rows; row += tiles_.rows) {
      fetcher.advance();
      float* sums = strip.sums + row * stride;
      const Index step = row < direct ? y_row_bytes() / kSize : stride;
      const Span seen = keys_in_window(a_, {y.row + row, y.row + row + tiles_.rows});
      const Span pairs = Span{seen.first >> 1, (seen.end + 1) >> 1}.within(all);
      tiles_.mix({weights + (pairs.first - all.first) * kStrip + row,
                  block.values + (pairs.first - block.first / 2) * stride, pairs.size(),
                  softmax.steps + row, row < direct ? results + row * step : sums, step},
                 stride / kWidth, has_sums ? sums : nullptr, softmax.fades + row);
    }
    if (!is_last) return;
    if (failed) attend_in_floats(y, fetcher, worker);
    for (Index row = direct, run; row < y.rows; row += run) {
      run = failed ? 1 : y.rows - row;
      if (!(failed >> row & 1))
        write_out({strip.sums + row * stride, stride}, {batch, y.row + row, run, 0, y.columns},
                  worker);
    }
  }

  // One tile, from this row of the block, for the vectors that hold some of the strip's lanes.
  XPLINEAR_INLINE void score_in_integers(const Strip& strip, const Block& block, Index row,
                                         Span lanes, float* scores) const {
    const Index stride = rounder_.pair_stride;
    tiles_.score({block.keys + row * stride, strip.levels + lanes.first, rounder_.pairs,
                  block.key_steps + row, scores + lanes.first, kStrip},
                 stride, lanes.size() > kWidth ? 2 : 1, strip.steps + lanes.first);
  }

  // The same, but in floats for each query and key whose steps are too coarse or not finite.
  XPLINEAR_ONE_COPY void score_with_fallback(Index batch, Strip& strip, const Block& block,
                                             Index row, Index vectors, float* scores,
                                             Worker& worker) const {
    const Index key = block.first + row, rows = smaller(tiles_.rows, a_.keys - key),
                queries = strip.queries.size();
    const auto are_fine = [&](Index r, Index v) {
      return magnitude<float>(load<float>(strip.steps + v * kWidth)) * block.key_steps[row + r] <=
             kCoarsestSteps;
    };
    U32 fine{};
    for (Index r = 0; r < rows; ++r)
      for (Index v = 0; v < vectors; ++v) fine -= (U32)are_fine(r, v);
    sum_across<std::uint32_t, 1>(&fine);
    if (fine[0]) score_in_integers(strip, block, row, {0, queries}, scores);
    if (fine[0] == rows * vectors * kWidth) return;

    if (!std::exchange(strip.has_floats, true)) {
      gather(matrix_of(a_.q, batch).from(strip.queries.first, 0).transposed(), a_.depth, queries,
             strip.floats, vectors * kWidth);
      scale_all(strip.floats, a_.depth * vectors * kWidth, static_cast<float>(a_.scale));
    }
    float* exact = fine[0] ? terms_.buffer(worker) : scores;
    multiply(elements_of(a_.k, {batch, key, rows, 0, a_.depth}, worker), rows, a_.depth, queries,
             strip.floats, vectors * kWidth, exact, kStrip, true);
    for (Index r = 0; fine[0] && r < rows; ++r) {
      for (Index v = 0; v < vectors; ++v) {
        const Index i = r * kStrip + v * kWidth;
        write(scores + i, are_fine(r, v) ? load<float>(scores + i) : load<float>(exact + i));
      }
    }
  }

  const AttentionTiles& tiles_;
  const Rounder rounder_;
  const RoundedKeys keys_;
  const Buffer<LevelPair> query_rows_, query_levels_;
  const Buffer<float> query_floats_, sums_;
};

}  // namespace
}  // namespace xplinear
