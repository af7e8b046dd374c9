// For very few outputs of an X that lies column by column. The lanes hold rows, and X is read where
// it lies, in long runs. It adds in the narrow path's order, and so has its bits.
#pragma once

#include "ops/product/blocking.hpp"
#include "ops/product/strip.hpp"
#include "tiles/decode.hpp"
#include "tiles/dot_tiles.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

template <class T>
class ColumnsPlan {
 public:
  static constexpr const char* kName = "by_columns";
  ScratchLayout scratch;
  Index tasks;

  static bool serves(const Product& p) {
    return !p.is_transposed && p.m <= kMostOutputs && p.batches == 1 && p.n > 1 &&
           p.rows >= kLeastRowsByColumns && has_one_row_of_bias(p) && p.x.rows.count == 1 &&
           p.x.type == kTypeOf<T> && p.x.rows.stride[0] == sizeof(T);
  }

  ColumnsPlan(const Product& p, Index threads)
      : p_(p),
        rows_(even_block(p.rows, clamped(ceil_div(p.rows, threads), 4 * kLanes<T>, 1024 / p.m),
                         4 * kLanes<T>)) {
    tasks = ceil_div(p.rows, rows_);
    weights_ = scratch.reserve<T>(p.m * kDotDepth<T>);
    sums_ = scratch.reserve<T>(kLevels * p.m * rows_);
  }

  void perform(Index task, Worker& worker) const {
    const Index row = task * rows_, rows = smaller(rows_, p_.rows - row), size = p_.m * rows_;
    // A stack of sums, each (m, rows_): of all folds, of this fold, and then of some lanes.
    T *const total = sums_.in(worker), *const fold = total + size, *weights = weights_.in(worker);
    std::memset(total, 0, 2 * size * sizeof(T));
    for (Index k = 0, depth; k < p_.n && !is_cancelled(worker); k += depth) {
      depth = smaller(smaller(kDotDepth<T>, p_.n - k), kFold - k % kFold);
      if (p_.packed)
        decode_rows(packed_matrix(p_), 0, p_.m, k, depth, weights, kDotDepth<T>);
      else
        gather(weights_at(p_, 0, k, 0).transposed(), p_.m, depth, weights, kDotDepth<T>);
      const char* x = p_.x.data + row * sizeof(T) + k * p_.x.step;
      for (Index lane = 0; lane < kLanes<T>; ++lane)
        with_constant<1, 2, 3, 4>(static_cast<int>(p_.m), [&](auto m) {
          sum_lane<m>(x, rows, weights, lane, depth,
                      fold + (1 + __builtin_popcountll(lane)) * size);
        });
      if ((k + depth) % kFold && k + depth < p_.n) continue;
      for (Index i = 0; i < size; i += kLanes<T>)
        write(total + i, load<T>(total + i) + load<T>(fold + i)), write(fold + i, Vec<T>{});
    }
    // Rows of a few sums adjoin in the result, and are finished as one long row.
    T *const sums = p_.m > 1 ? fold : total, *const bias = fold + size;
    gather(p_.b, {0, 0, 1, 0, p_.m}, weights, 0);
    for (Index j = 0, m = p_.m; m > 1 && j < m; ++j)
      for (Index i = 0; i < rows_; ++i)
        sums[i * m + j] = total[j * rows_ + i], bias[i * m + j] = weights[j];
    for (Index i = 0; p_.m == 1 && i < rows_; i += kLanes<T>) write(bias + i, splat(weights[0]));
    finish<T>({sums, 0}, {bias, 0}, p_.activation, p_.y, 1, p_.rows * p_.m,
              {0, 0, 1, row * p_.m, rows * p_.m});
  }

 private:
  static constexpr Index kMostOutputs = 4, kLevels = 3 + __builtin_ctz(kLanes<T>);
  // The columns that the CPU's prefetcher follows.
  static constexpr Index kStreams = 8;

  // What one lane of a dot tile would add up: every kLanes-th input from `lane` on. Its sums
  // then join those below them on the stack, as the lanes are added in pairs; the last join the
  // fold.
  template <int M>
  XPLINEAR_ONE_COPY void sum_lane(const char* x, Index rows, const T* weights, Index lane,
                                  Index depth, T* sums) const {
    constexpr Index lanes = kLanes<T>;
    const Index step = p_.x.step, stride = rows_, size = M * stride;
    // Short columns are one stream, which the CPU follows by itself.
    const bool are_short = step <= kPageBytes / kLanes<T>;
    const Index streams = are_short ? depth : kStreams;
    Index first = lane;
    do {
      const Index end = smaller(first + streams * lanes, depth);
      const Index joins = end < depth ? 0 : __builtin_ctzll(~lane) + (lane == lanes - 1);
      // To the same place in the next pass, which may be the next task's.
      const Index ahead = are_short          ? 0
                          : end < depth      ? streams * lanes * step
                          : lane < lanes - 1 ? (lane + 1 - first) * step
                                             : stride * Index{sizeof(T)} - first * step;
      const auto tile = [&](Index row, auto vectors,
                            auto load_rows) __attribute__((always_inline)) {
        constexpr int V = vectors;
        Vec<T> held[M * V];
        XPLINEAR_UNROLL
        for (int i = 0; i < M * V; ++i)
          held[i] = first == lane ? Vec<T>{} : load<T>(sums + i / V * stride + row + i % V * lanes);
        _Pragma("GCC unroll 1") for (Index k = first; k < end; k += lanes) {
          XPLINEAR_UNROLL
          for (int v = 0; v < V; ++v) {
            const char* at = x + k * step + (row + v * lanes) * sizeof(T);
            const Vec<T> inputs = load_rows(at);
            if (v * kVectorBytes % kCacheLine == 0) prefetch(address_of(at) + ahead);
            XPLINEAR_UNROLL
            for (int j = 0; j < M; ++j)
              held[j * V + v] = fma(inputs, splat(weights[j * kDotDepth<T> + k]), held[j * V + v]);
          }
        }
        T* to = sums + row;
        for (Index join = 0; join < joins; ++join) {
          to -= size;
          XPLINEAR_UNROLL
          for (int i = 0; i < M * V; ++i) held[i] += load<T>(to + i / V * stride + i % V * lanes);
        }
        XPLINEAR_UNROLL
        for (int i = 0; i < M * V; ++i) write(to + i / V * stride + i % V * lanes, held[i]);
      };
      constexpr int V = kRegisters > 16 || M < 3 ? 4 : 2;
      const auto whole = [](const char* p) { return load<T>(p); };
      Index row = 0;
      for (; row + V * lanes <= rows; row += V * lanes)
        tile(row, std::integral_constant<int, V>{}, whole);
      for (; row < stride; row += lanes) {
        const Index left = rows - row;
        tile(row, std::integral_constant<int, 1>{}, [=](const char* p) {
          return left >= lanes ? load<T>(p) : left > 0 ? load_first<T>(p, left) : Vec<T>{};
        });
      }
      first = end;
    } while (first < depth);
  }

  const Product& p_;
  const Index rows_;
  Buffer<T> weights_, sums_;
};

}  // namespace
}  // namespace xplinear
