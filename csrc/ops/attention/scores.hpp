// From products to scores: the cap, the bias, the mask and the window.
#pragma once

#include "ops/attention/fetcher.hpp"
#include "ops/attention/visible_keys.hpp"
#include "tiles/panel_tiles.hpp"

namespace xplinear {
namespace {

// What the forward and backward passes share.
template <class T>
class ScorePlan {
 public:
  ScratchLayout scratch;
  Index tasks;

 protected:
  static constexpr Index kSize = sizeof(T);

  // A block has up to `scores` scores, and `staged` rows of an operand.
  ScorePlan(const Attention& call, const BlockMasks<T>& masks, Index staged, Index scores)
      : a_(call), masks_(masks), terms_(call, scratch, scores) {
    stride_ = padded_stride<T>(larger(a_.depth, a_.value_depth));
    staged_ = scratch.reserve<T>(staged * stride_);
    scores_ = scratch.reserve<T>(scores);
  }

  XPLINEAR_INLINE VisibleKeys<T> visible_to(Index batch, Span queries) const {
    return {a_, masks_, {batch, batch + 1}, queries, {0, a_.keys}};
  }

  static void scale_all(T* values, Index count, T factor) {
    for (Index i = 0; i < count; i += kLanes<T>) write(values + i, load<T>(values + i) * factor);
  }

  static Strided block_of(const T* rows, Index stride) {
    return {reinterpret_cast<const char*>(rows), kTypeOf<T>, stride * kSize, kSize};
  }

  // Rows of K or V as T, in place where `usable` says so.
  template <class Usable>
  Strided rows_of(const Operand& operand, const Region& part, Worker& worker, Usable usable) const {
    const Strided block = matrix_of(operand, part.batch).from(part.row, 0);
    if (usable(block)) return block;
    gather(block, part.rows, part.columns, staged_.in(worker), stride_);
    return block_of(staged_.in(worker), stride_);
  }

  // The same for a panel tile's x.
  Strided elements_of(const Operand& operand, const Region& part, Worker& worker) const {
    return rows_of(operand, part, worker, [](const Strided& block) { return block.holds<T>(); });
  }

  // sums (rows, columns) += x (rows, depth) · panel (depth, columns).
  static XPLINEAR_ONE_COPY void multiply(const Strided& x, Index rows, Index depth, Index columns,
                                         const T* panel, Index panel_stride, T* sums,
                                         Index sums_stride, bool fresh,
                                         Fetcher* fetcher = nullptr) {
    const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(rows, vectors);
    PanelTile<T> tile{};
    tile.x_stride = x.row_stride / kSize, tile.x_step = x.column_stride / kSize;
    tile.w_stride = panel_stride * kSize, tile.depth = depth;
    tile.sums_stride = sums_stride, tile.fresh = fresh;
    // As sweep_panel, with a fetch between the tiles.
    for (Index row = 0, height; row < rows; row += height) {
      height = next_height(rows - row, most);
      if (fetcher) fetcher->advance();
      tile.x = reinterpret_cast<const T*>(x.data) + row * tile.x_stride;
      for (Index vector = 0, width; vector < vectors; vector += width) {
        width = next_width<T, Floats<kTypeOf<T>>>(vectors - vector, static_cast<int>(height));
        tile.w = reinterpret_cast<const char*>(panel + vector * kLanes<T>);
        tile.sums = sums + row * sums_stride + vector * kLanes<T>;
        panel_tile_for<T, Floats<kTypeOf<T>>>(
            height, width, std::make_integer_sequence<int, kMostRows * kMostVectors>{})(tile);
      }
    }
  }

  T sink_of(Index batch, Worker& worker) const {
    return a_.sinks.data ? *terms_.of(matrix_of(a_.sinks, batch), 1, 1, kLanes<T>, worker)
                         : kHidden<T>;
  }

  // Caps the products of some queries and keys, adds the bias and hides what is not seen. They lie
  // as (queries, keys), or else `by_key`. If `slopes` is set, it gets the cap's derivatives.
  XPLINEAR_ONE_COPY void make_scores(T* scores, Index stride, bool by_key, Index batch,
                                     Span queries, Span keys, Worker& worker,
                                     T* slopes = nullptr) const {
    const Index rows = (by_key ? keys : queries).size(), columns = (by_key ? queries : keys).size();
    if (a_.softcap > 0) cap(scores, slopes, rows, columns, stride);
    const auto block_of = [&](const Operand& operand) {
      const Strided block = matrix_of(operand, batch).from(queries.first, keys.first);
      return by_key ? block.transposed() : block;
    };
    if (!masks_.bias.is_plain(batch, queries, keys))
      combine(block_of(a_.bias), scores, rows, columns, stride, worker,
              [](Vec<T> score, Vec<T> bias) { return score + bias; });
    if (!masks_.mask.is_plain(batch, queries, keys))
      hide_masked(block_of(a_.mask), scores, rows, columns, stride, worker);
    if (window_covers(a_, queries, keys)) return;
    const Span seen =
        by_key ? queries_from(keys.first - queries.first) : keys_from(queries.first - keys.first);
    hide_outside(scores, rows, columns, stride, seen);
  }

  const Attention& a_;
  const BlockMasks<T>& masks_;
  const Terms<T> terms_;
  Index stride_;
  Buffer<T> staged_, scores_;

 private:
  Span keys_from(Index query) const { return {query + a_.lowest, query + a_.highest + 1}; }
  Span queries_from(Index key) const { return {key - a_.highest, key - a_.lowest + 1}; }

  template <class With>
  void combine(const Strided& from, T* scores, Index rows, Index columns, Index stride,
               Worker& worker, With with) const {
    const T* terms = terms_.of(from, rows, columns, stride, worker);
    for (Index row = 0; row < rows; ++row)
      for (Index i = row * stride; i < row * stride + columns; i += kLanes<T>)
        write(scores + i, with(load<T>(scores + i), load<T>(terms + i)));
  }

  void hide_masked(const Strided& mask, T* scores, Index rows, Index columns, Index stride,
                   Worker& worker) const {
    if (size_of(mask.type) == 1 && mask.column_stride == 1 && columns % kLanes<T> == 0) {
      for (Index row = 0; row < rows; ++row, scores += stride) {
        const char* bytes = mask.from(row, 0).data;
        for (Index i = 0; i < columns; i += kLanes<T>)
          write(scores + i,
                load<T, Type::i8>(bytes + i) == 0 ? splat(kHidden<T>) : load<T>(scores + i));
      }
      return;
    }
    // A mask that must be transposed is moved as words, each with the bytes of several rows.
    const Index words = size_of(mask.type) == 1 && mask.row_stride == 1 ? rows / kSize : 0;
    T* terms = terms_.buffer(worker);
    if (words)
      gather({mask.data, kTypeOf<T>, kSize, mask.column_stride}, words, columns, terms, stride);
    for (Index word = 0; word < words; ++word, terms += stride, scores += kSize * stride) {
      for (Index i = 0; i < columns; i += kLanes<T>) {
        const auto bytes = read<Vec<Bits<T>>>(terms + i);
        XPLINEAR_UNROLL
        for (Index byte = 0; byte < kSize; ++byte) {
          T* place = scores + byte * stride + i;
          write(place,
                (bytes & Bits<T>{0xff} << 8 * byte) == 0 ? splat(kHidden<T>) : load<T>(place));
        }
      }
    }
    if (const Index done = words * kSize; done < rows)
      combine(mask.from(done, 0), scores, rows - done, columns, stride, worker,
              [](Vec<T> score, Vec<T> term) { return term == 0 ? splat(kHidden<T>) : score; });
  }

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
};

}  // namespace
}  // namespace xplinear
