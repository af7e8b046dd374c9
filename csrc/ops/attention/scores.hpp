// From products to scores: the cap, the bias, the mask and the band of keys that a query sees.
#pragma once

#include "ops/attention/averages.hpp"
#include "ops/jobs.hpp"
#include "tiles/gather.hpp"
#include "tiles/panel_tiles.hpp"

namespace xplinear {
namespace {

struct Span {
  Index first, end;

  Index size() const { return end - first; }
  Span within(Span outer) const {
    const Index start = clamped(first, outer.first, outer.end);
    return {start, clamped(end, start, outer.end)};
  }
};

// Where the band's edge crosses a block, it is taken in strips that skip what is hidden.
template <class T>
constexpr Index kEdgeStrip = larger(2 * kLanes<T>, 16);

// What the forward and backward passes share.
template <class T>
class ScorePlan {
 public:
  ScratchLayout scratch;
  Index tasks;

 protected:
  static constexpr Index kSize = sizeof(T);

  // A block has up to `scores` scores, and `staged` rows of an operand.
  ScorePlan(const Attention& call, Index staged, Index scores) : a_(call) {
    stride_ = padded_stride<T>(larger(a_.depth, a_.value_depth));
    staged_ = scratch.reserve<T>(staged * stride_);
    scores_ = scratch.reserve<T>(scores);
    terms_ = scratch.reserve<T>(scores);
    wide_terms_ = scratch.reserve<double>(is_wider(a_.bias) || is_wider(a_.sinks) ? scores : 0);
  }

  Span keys_seen_by(Span queries) const {
    return Span{queries.first + a_.lowest, queries.end + a_.highest}.within({0, a_.keys});
  }

  Span queries_that_see(Span keys) const {
    return Span{keys.first - a_.highest, keys.end - a_.lowest}.within({0, a_.queries});
  }

  bool band_covers(Span queries, Span keys) const {
    return queries.end - 1 + a_.lowest <= keys.first && keys.end - 1 <= queries.first + a_.highest;
  }

  static void scale_all(T* values, Index count, T factor) {
    for (Index i = 0; i < count; i += kLanes<T>) write(values + i, load<T>(values + i) * factor);
  }

  static Block block_of(const T* rows, Index stride) {
    return {reinterpret_cast<const char*>(rows), kTypeOf<T>, stride * kSize, kSize};
  }

  // Rows of K or V as T, in place where `usable` says so.
  template <class Usable>
  Block rows_of(const Operand& operand, const Region& part, Worker& worker, Usable usable) const {
    const Block block = matrix_of(operand, part.batch).from(part.row, 0);
    if (usable(block)) return block;
    gather(block, part.rows, part.columns, staged_.in(worker), stride_);
    return block_of(staged_.in(worker), stride_);
  }

  // The same for a panel tile's x.
  Block elements_of(const Operand& operand, const Region& part, Worker& worker) const {
    return rows_of(operand, part, worker, [](const Block& block) { return block.holds<T>(); });
  }

  // sums (rows, columns) += x (rows, depth) · panel (depth, columns).
  static XPLINEAR_ONE_COPY void multiply(const Block& x, Index rows, Index depth, Index columns,
                                         const T* panel, Index panel_stride, T* sums,
                                         Index sums_stride, bool fresh) {
    PanelTile<T> tile{};
    tile.x = reinterpret_cast<const T*>(x.data);
    tile.x_stride = x.row_stride / kSize, tile.x_step = x.column_stride / kSize;
    tile.read_staged(panel, panel_stride);
    tile.depth = depth;
    tile.sums = sums, tile.sums_stride = sums_stride, tile.fresh = fresh;
    sweep_panel(tile, rows, columns);
  }

  // A bias, a mask or sinks as T, in a buffer that the next call overwrites.
  XPLINEAR_ONE_COPY const T* terms_of(const Block& from, Index rows, Index columns, Index stride,
                                      Worker& worker) const {
    T* terms = terms_.in(worker);
    if (sizeof(T) == 4 && from.type == Type::f64)
      gather_saturating(from, rows, columns, terms, stride, wide_terms_.in(worker));
    else
      gather(from, rows, columns, terms, stride);
    return terms;
  }

  // Caps the products of some queries and keys, adds the bias and hides what is not seen. They lie
  // as (queries, keys), or else `by_key`. If `slopes` is set, it gets the cap's derivatives.
  XPLINEAR_ONE_COPY void make_scores(T* scores, Index stride, bool by_key, Index batch,
                                     Span queries, Span keys, Worker& worker,
                                     T* slopes = nullptr) const {
    const Index rows = (by_key ? keys : queries).size(), columns = (by_key ? queries : keys).size();
    if (a_.softcap > 0) cap(scores, slopes, rows, columns, stride);
    const auto combine = [&](const Operand& operand, auto with) {
      if (!operand.data) return;
      const Block block = matrix_of(operand, batch).from(queries.first, keys.first);
      const T* terms = terms_of(by_key ? block.transposed() : block, rows, columns, stride, worker);
      for (Index row = 0; row < rows; ++row)
        for (Index i = row * stride; i < row * stride + columns; i += kLanes<T>)
          write(scores + i, with(load<T>(scores + i), load<T>(terms + i)));
    };
    combine(a_.bias, [](Vec<T> score, Vec<T> bias) { return score + bias; });
    combine(a_.mask,
            [](Vec<T> score, Vec<T> mask) { return mask == 0 ? splat(kHidden<T>) : score; });
    if (band_covers(queries, keys)) return;
    const Span seen =
        by_key ? queries_from(keys.first - queries.first) : keys_from(queries.first - keys.first);
    hide_outside(scores, rows, columns, stride, seen);
  }

  const Attention& a_;
  Index stride_;
  Buffer<T> staged_, scores_, terms_;

 private:
  Span keys_from(Index query) const { return {query + a_.lowest, query + a_.highest + 1}; }
  Span queries_from(Index key) const { return {key - a_.highest, key - a_.lowest + 1}; }

  // `seen` is the first row's columns, and moves by one with each row.
  static void hide_outside(T* scores, Index rows, Index columns, Index stride, Span seen) {
    Vec<T> lanes;
    for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = static_cast<T>(lane);
    for (Index row = 0; row < rows; ++row, scores += stride, ++seen.first, ++seen.end) {
      if (seen.first <= 0 && seen.end >= columns) continue;
      const T first = static_cast<T>(seen.first), end = static_cast<T>(seen.end);
      Vec<T> column = lanes;
      for (Index i = 0; i < columns; i += kLanes<T>, column += T(kLanes<T>)) {
        const Vec<T> score = column < first ? splat(kHidden<T>) : load<T>(scores + i);
        write(scores + i, column < end ? score : splat(kHidden<T>));
      }
    }
  }

  void cap(T* scores, T* slopes, Index rows, Index columns, Index stride) const {
    const T limit = static_cast<T>(a_.softcap), doubled = static_cast<T>(2 / a_.softcap);
    const Vec<T> most = splat(2 * Constants<T>::saturated);
    for (Index row = 0; row < rows; ++row) {
      for (Index i = row * stride; i < row * stride + columns; i += kLanes<T>) {
        // tanh z = (e²ᶻ - 1) / (e²ᶻ + 1), which needs no sign and is as accurate near 0.
        Vec<T> x = load<T>(scores + i) * doubled;
        x = most < x ? most : x, x = -most > x ? -most : x;
        const Exponential<T> e(x);
        const Vec<T> less_one = fma(e.power, e.excess, e.power - 1);
        const Vec<T> fraction = less_one / (less_one + 2);
        write(scores + i, fraction * limit);
        if (slopes) write(slopes + i, fma(-fraction, fraction, splat(T(1))));
      }
    }
  }

  static bool is_wider(const Operand& operand) {
    return sizeof(T) == 4 && operand.data && operand.type == Type::f64;
  }

  // A finite bias must not round to -inf, which would hide its key.
  static void gather_saturating(const Block& from, Index rows, Index columns, T* to, Index stride,
                                double* wide) {
    const F64 highest = splat<double>(std::numeric_limits<T>::max());
    gather(from, rows, columns, wide, stride);
    for (Index row = 0; row < rows; ++row, wide += stride, to += stride) {
      for (Index i = 0; i < round_up(columns, kLanes<T>); i += kLanes<double>) {
        const F64 term = i < columns ? load<double>(wide + i) : F64{};
        const F64 below = highest < term ? highest : term,
                  within = -highest > below ? -highest : below;
        write(to + i, __builtin_convertvector(term - term == 0 ? within : term,
                                              Vector<T, kLanes<double> * sizeof(T)>));
      }
    }
  }

  Buffer<double> wide_terms_;
};

}  // namespace
}  // namespace xplinear
