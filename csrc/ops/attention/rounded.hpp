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
        query_rows_(scratch.reserve<LevelPair>(kStrip * rounder_.pair_stride)),
        query_levels_(scratch.reserve<LevelPair>(kPanel * rounder_.pairs)),
        weights_(scratch.reserve<LevelPair>(kBlock / 2 * kStrip)),
        query_floats_(scratch.reserve<float>(kPanel * call.depth)),
        sums_(scratch.reserve<float>(kPanel * rounder_.value_stride)) {}

  void perform(Index task, Worker& worker) const {
    if (worker.staged < 0) keys_.forget(worker);
    begin(task, worker);
    const Region y = region_of(task);
    Fetcher fetcher = fetcher_for(task, y);
    const Index count = ceil_div(y.rows, kStrip);
    Strip strips[kPanel / kStrip];
    for (Index i = 0; i < count; ++i) start(strips[i], y, i * kStrip, worker);

    const VisibleKeys<float> visible = visible_to(y.batch, {y.row, y.row + y.rows});
    const Strided k = matrix_of(a_.k, y.batch), v = matrix_of(a_.v, y.batch);
    for (Span next = visible.block_from(0, 1); next.size() && !is_cancelled(worker);) {
      const Span whole{next.first, round_up(next.first + 1, kBlock)};
      for (Index i = 0; i < count; ++i)
        if (const Span keys = visible_to(y.batch, strips[i].queries).trimmed(whole); keys.size())
          attend(y.batch, strips[i], keys_.block_with(k, v, keys, worker), keys, fetcher, worker);
      next = visible.block_from(whole.end, 1);
    }

    float factors[kPanel];
    for (Index i = 0; i < count; ++i) {
      strips[i].softmax.conclude(factors + i * kStrip);
      if (!strips[i].has_sums)
        std::memset(strips[i].sums, 0, kStrip * rounder_.value_stride * sizeof(float));
    }
    write_averages(y, factors, fetcher, worker);
  }

 private:
  using Block = RoundedKeys::Block;

  struct Strip {
    alignas(64) float steps[kStrip];  // with the scale
    RoundedSoftmax softmax;
    Span queries;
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

  void start(Strip& strip, const Region& y, Index offset, Worker& worker) const {
    const Index rows = smaller(kStrip, y.rows - offset), stride = rounder_.pair_stride;
    strip.queries = {y.row + offset, y.row + offset + rows};
    strip.levels = query_levels_.in(worker) + offset * rounder_.pairs;
    strip.floats = query_floats_.in(worker) + offset * a_.depth;
    strip.sums = sums_.in(worker) + offset * rounder_.value_stride;
    strip.has_floats = strip.has_sums = false;
    strip.softmax.start(sink_of(y.batch, worker));
    const Strided q = matrix_of(a_.q, y.batch).from(strip.queries.first, 0);
    LevelPair* by_query = query_rows_.in(worker);
    for (Index row = 0; row < rows; row += kRowGroup)
      write(strip.steps + row,
            rounder_.round_by_norm(q.from(row, 0), smaller(kRowGroup, rows - row),
                                   by_query + row * stride, worker) *
                static_cast<float>(a_.scale));
    strip.coarsest = greatest_of(strip.steps, {0, rows});
    // Transposing floats keeps their bits.
    gather(block_of(reinterpret_cast<float*>(by_query), stride).transposed(), rounder_.pairs,
           round_up(rows, kRowGroup), reinterpret_cast<float*>(strip.levels), kStrip);
  }

  // A strip of queries against some keys of one block.
  void attend(Index batch, Strip& strip, const Block& block, Span keys, Fetcher& fetcher,
              Worker& worker) const {
    const Span own{keys.first - block.first, keys.end - block.first};
    const Index vectors = ceil_div(strip.queries.size(), kWidth), rows = tiles_.rows;
    float* scores = scores_.in(worker);
    const bool are_fine = greatest_of(block.key_steps, own) * strip.coarsest <= kCoarsestSteps;
    for (Index row = own.first & -rows; row < own.end; row += rows) {
      fetcher.advance();
      if (are_fine)
        score_in_integers(strip, block, row, vectors, scores + row * kStrip);
      else
        score_with_care(batch, strip, block, row, vectors, scores + row * kStrip, worker);
    }
    make_scores(scores + own.first * kStrip, kStrip, true, batch, strip.queries, keys, worker);

    LevelPair* weights = weights_.in(worker);
    RoundedSoftmax& softmax = strip.softmax;
    vectors == 2 ? softmax.take<2>(scores, own, block.value_ranges, weights)
                 : softmax.take<1>(scores, own, block.value_ranges, weights);
    const Index first = own.first / 2, pairs = ceil_div(own.end, 2) - first,
                stride = rounder_.value_stride;
    for (Index row = 0; row < strip.queries.size(); row += rows) {
      fetcher.advance();
      tiles_.mix({weights + row, block.values + first * stride, pairs, softmax.steps + row,
                  strip.sums + row * stride},
                 stride / kWidth, strip.has_sums ? softmax.fades + row : nullptr);
    }
    strip.has_sums = true;
  }

  // One tile, from this row of the block.
  XPLINEAR_INLINE void score_in_integers(const Strip& strip, const Block& block, Index row,
                                         Index vectors, float* scores) const {
    const Index stride = rounder_.pair_stride;
    tiles_.score(
        {block.keys + row * stride, strip.levels, rounder_.pairs, block.key_steps + row, scores},
        stride, vectors, strip.steps);
  }

  // The same, but in floats for each query and key whose steps are too coarse or not finite.
  XPLINEAR_ONE_COPY void score_with_care(Index batch, Strip& strip, const Block& block, Index row,
                                         Index vectors, float* scores, Worker& worker) const {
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
    if (fine[0]) score_in_integers(strip, block, row, vectors, scores);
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

  void write_averages(const Region& y, const float* factors, Fetcher& fetcher,
                      Worker& worker) const {
    bool has_failed = false;
    for (Index row = 0; row < y.rows; ++row) has_failed |= factors[row] < 0;
    if (has_failed) attend_in_floats(y, fetcher, worker);
    const Index stride = rounder_.value_stride;
    const bool is_direct = writes_directly();
    const Index step = is_direct ? y_row_bytes() / kSize : stride;
    float *sums = sums_.in(worker),
          *average = is_direct ? reinterpret_cast<float*>(place_of(y)) : sums;
    for (Index row = 0; row < y.rows; ++row, sums += stride, average += step) {
      const float factor = factors[row];
      if (factor < 0) continue;
      for (Index i = 0; i < stride; i += kWidth) write(average + i, load<float>(sums + i) * factor);
      if (!is_direct && has_failed)
        write_out({sums, stride}, {y.batch, y.row + row, 1, 0, y.columns}, worker);
    }
    if (!is_direct && !has_failed) write_out({sums_.in(worker), stride}, y, worker);
  }

  const AttentionTiles& tiles_;
  const Rounder rounder_;
  const RoundedKeys keys_;
  const Buffer<LevelPair> query_rows_, query_levels_, weights_;
  const Buffer<float> query_floats_, sums_;
};

}  // namespace
}  // namespace xplinear
