// A panel tile multiplies single elements of x by vectors of outputs, down a narrow panel of
// weights. It is the fastest tile, where packing the weights is free or worth its cost.
#pragma once

#include "formats/table.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

// Inputs that a panel tile takes in one turn of its loop, and so between advances.
constexpr Index kTurn = 4;

// The weights are `panel`, in `format`; `w` and `w_stride` follow from them.
template <class T>
struct PanelTile : Tile<T> {
  FormatCode format;
  PanelCursor panel;
  Index column;  // the tile's first output within the panel
  // If `y` is set, the tile fetches its part of the result. If `bias` is too, it ends by writing
  // its sums plus that row there, instead of to `sums`.
  char* y;         // of T, or of bfloat16 for pairs
  Index y_stride;  // in bytes
  const T* bias;
  bool in_pairs;          // whether x and the staged weights are words of two bfloat16
  bool halves_chains;     // as it must for pairs
  bool fetches_by_pages;  // only for up to kOnePassRows

  // Takes weights that lie as rows of `width` elements of T.
  void read_staged(const T* weights, Index width) {
    format = kFormatOf<T>;
    panel.values = reinterpret_cast<const char*>(weights), panel.width = width;
  }
};

struct PairsOfBfloat16 : Floats<Type::f32> {};

// Registers hold R · V sums, V vectors of weights and one input. One row needs none for weights.
constexpr int kMostRows = 8, kMostVectors = 8;
template <class T>
constexpr int most_vectors(int rows) {
  const int fitting = rows == 1 ? kMostVectors : (kRegisters - 1) / (rows + 1);
  return static_cast<int>(smaller(smaller(fitting, kMostVectors), kPanel / kLanes<T>));
}

constexpr bool fills_registers(int rows, int vectors) {
  return rows > 1 && (rows + 1) * vectors + 1 == kRegisters;
}

// Six rows give the most sums for each load; a narrow panel needs more to hide the FMA's latency,
// and a few more rows in all may be better not split, which would read the weights twice.
template <class T>
constexpr Index panel_tile_rows(Index rows, Index vectors) {
  return rows <= kUnsplitRows || vectors <= most_vectors<T>(kMostRows) ? kMostRows : 6;
}

// The next tile's vectors. float32 has a tile of every width, and so do one or two rows, whose
// FMAs would otherwise wait for each other. The rest have the widths that a whole panel takes and
// the powers of two, which keeps the build short.
template <class T, class Format>
constexpr int next_width(Index left, int rows) {
  const int widest = most_vectors<T>(rows), even = static_cast<int>(next_height(left, widest));
  const bool takes_panels = even == widest && widest < 4;
  if (std::is_same_v<Format, Floats<Type::f32>> || takes_panels || rows <= 2) return even;
  return left >= 8 && widest >= 8 ? 8 : left >= 4 && widest >= 4 ? 4 : even >= 2 ? 2 : 1;
}

// Whether a tile's loop takes a whole turn at once. The loop's own instructions tell only beside
// few FMAs, or in the tiles that large products spend their time in.
template <class T, class Format>
constexpr bool is_unrolled(int rows, int vectors) {
  const bool is_main = std::is_base_of_v<Floats<kTypeOf<T>>, Format> && rows >= 6 &&
                       vectors == most_vectors<T>(rows);
  return is_main || rows * vectors <= 12 || (rows >= 7 && vectors == 2);
}

// An output's bits depend on neither R nor V, which makes frozen layers batch-invariant.
template <class T, class Format, int R, int V>
void panel_tile(PanelTile<T>& tile) {
  constexpr Index lanes = kLanes<T>, vector_bytes = lanes * Format::parts[0].item_bytes;
  constexpr int positions = Format::parts[0].inputs_per_item;
  constexpr int unrolled = is_unrolled<T, Format>(R, V) || positions > 1 ? kTurn : 1;
  constexpr bool in_pairs = std::is_same_v<Format, PairsOfBfloat16>;
  constexpr Index result_bytes = in_pairs ? 2 * lanes : kVectorBytes;  // of a vector
  static_assert(kTurn % positions == 0);
  static_assert(Format::group == kUngrouped ||
                (Format::group % kTurn == 0 && kChain % Format::group == 0));
  const Index x_stride = tile.x_stride, x_step = tile.x_step, w_stride = tile.w_stride;
  const T* x = tile.x;
  const char* w = tile.w;
  Lookahead ahead = tile.ahead;
  const bool by_pages = R <= kOnePassRows && tile.fetches_by_pages;
  Index k = 0;
  do {
    const bool fresh = tile.fresh && k == 0;
    const Index chain_end = smaller(k + (kChain >> tile.halves_chains), tile.depth);
    if (chain_end == tile.depth && tile.y) {
      // Stores that miss the cache would hold up the next tile's.
      std::uintptr_t row = address_of(tile.y);
      _Pragma("GCC unroll 1") for (int r = 0; r < R; ++r, row += tile.y_stride) {
        XPLINEAR_UNROLL
        for (int offset = 0; offset < V * result_bytes; offset += 64) prefetch(row + offset);
        prefetch(row + V * result_bytes - 1);
      }
    }
    Vec<T> sums[R][V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Vec<T>{};
    while (k < chain_end) {
      const Index end =
          Format::group == kUngrouped ? chain_end : smaller(k + Format::group, chain_end);
      typename Format::Shared shared[V];
      SharedItems<Format> items(tile.panel, k, tile.column);
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v) {
        for (int i = 0; i < items.count; ++i) prefetch(address_of(items.at[i]) + kNear / 2);
        shared[v] = items.take();
      }
      const auto step = [&](int position) __attribute__((always_inline)) {
        Vec<T> weights[V];
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v)
          weights[v] = Format::decode(w + v * vector_bytes, shared[v], position);
        XPLINEAR_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec<T> input = splat(x[r * x_stride]);
          XPLINEAR_UNROLL
          for (int v = 0; v < V; ++v) {
            if constexpr (in_pairs)
              sums[r][v] = fma_pairs(input, weights[v], sums[r][v]);
            else
              accumulate(sums[r][v], input, weights[v]);
          }
          if constexpr (fills_registers(R, V))
            for (int v = 0; v < V; ++v) hold_back(x, sums[r][v]);
        }
        x += x_step;
        if (position == positions - 1) w += w_stride;
        asm("" : "+r"(x), "+r"(w));
      };
      Index left = end - k;
      _Pragma("GCC unroll 1") for (; left >= unrolled; left -= unrolled) {
        if (unrolled == kTurn || left % kTurn == 0)
          by_pages ? ahead.advance_by_pages() : ahead.advance();
        XPLINEAR_UNROLL
        for (int i = 0; i < unrolled; ++i) step(i % positions);
      }
      if constexpr (unrolled > 1) {
        _Pragma("GCC unroll 1") for (int i = 0; left > 0; --left, ++i) step(i % positions);
      }
      k = end;
    }
    T* target = tile.sums;
    Index stride = tile.sums_stride;
    if (!fresh) {
      const T* totals = target;
      XPLINEAR_UNROLL
      for (int r = 0; r < R; ++r, totals += stride) {
        asm("" : "+r"(totals));  // or GCC works out every address first, and spills them
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] += load<T>(totals + v * lanes);
      }
    }
    if (const T* bias = tile.bias; bias && k == tile.depth) {
      XPLINEAR_UNROLL
      for (int i = 0; i < R * V; ++i) sums[i % R][i / R] += load<T>(bias + i / R * lanes);
      if constexpr (in_pairs) {
        char* row = tile.y;
        XPLINEAR_UNROLL
        for (int r = 0; r < R; ++r, row += tile.y_stride) {
          asm volatile("" : "+r"(row));
          XPLINEAR_UNROLL
          for (int v = 0; v < V; ++v) store<T, Type::bf16>(row + v * result_bytes, sums[r][v]);
        }
        break;
      }
      target = reinterpret_cast<T*>(tile.y), stride = tile.y_stride / Index{sizeof(T)};
    }
    XPLINEAR_UNROLL
    for (int r = 0; r < R; ++r, target += stride) {
      asm("" : "+r"(target));
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v) write(target + v * lanes, sums[r][v]);
    }
  } while (k < tile.depth);
  tile.ahead.address = ahead.address;
}

template <class T, class Format, int... I>
auto panel_tile_for(Index rows, Index vectors, std::integer_sequence<int, I...>) {
  static constexpr void (*table[])(PanelTile<T>&) = {
      panel_tile<T, Format, I / kMostVectors + 1,
                 next_width<T, Format>(I % kMostVectors + 1, I / kMostVectors + 1)>...};
  return table[(rows - 1) * kMostVectors + vectors - 1];
}

// How often sweep_panel advances its lookahead.
template <class T>
Index panel_advances(Index rows, Index columns, Index depth) {
  const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(rows, vectors);
  const int height = static_cast<int>(next_height(rows, most));
  return ceil_div(rows, most) * ceil_div(vectors, most_vectors<T>(height)) * (depth / kTurn);
}

// Whether panel tiles of T decode the format in registers. Others must be expanded first.
template <class T, class Format>
constexpr bool kPanelTilesRead = std::is_same_v<typename Format::Decoded, T>;

template <class T, class Format>
void sweep_panel_of(PanelTile<T>& block, Index rows, Index columns) {
  constexpr Index size = Format::parts[0].item_bytes;
  const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(rows, vectors);
  PanelTile<T> tile = block;
  tile.w_stride = block.panel.width * size;
  for (Index row = 0, height; row < rows; row += height) {
    height = next_height(rows - row, most);
    tile.x = block.x + row * block.x_stride;
    for (Index vector = 0, width; vector < vectors; vector += width) {
      width = next_width<T, Format>(vectors - vector, static_cast<int>(height));
      const Index column = tile.column = vector * kLanes<T>;
      tile.w = block.panel.values + column * size;
      tile.sums = block.sums + row * block.sums_stride + column;
      if (block.y)
        tile.y = block.y + row * block.y_stride + column * (block.in_pairs ? 2 : sizeof(T));
      if (block.bias) tile.bias = block.bias + column;
      panel_tile_for<T, Format>(height, width,
                                std::make_integer_sequence<int, kMostRows * kMostVectors>{})(tile);
    }
  }
  block.ahead = tile.ahead;
}

// Covers rows x columns. Rows of the weights and of the sums must extend to whole vectors.
template <class T>
void sweep_panel(PanelTile<T>& block, Index rows, Index columns) {
  if constexpr (kHasPairs<T>) {
    if (block.in_pairs) return sweep_panel_of<T, PairsOfBfloat16>(block, rows, columns);
  }
  Formats::with(block.format, [&](auto format) {
    if constexpr (kPanelTilesRead<T, decltype(format)>)
      sweep_panel_of<T, decltype(format)>(block, rows, columns);
    else
      __builtin_trap();
  });
}

}  // namespace
}  // namespace xplinear
