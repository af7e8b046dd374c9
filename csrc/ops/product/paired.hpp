// Panel tiles that multiply bfloat16 in pairs, at twice float32's rate. The instruction is two FMAs
// in a row, the upper half first, except that it takes subnormal numbers as zero. So wherever none
// can arise, this path has the bits of the staged and streamed ones.
#pragma once

#include "ops/product/panels.hpp"
#include "ops/product/phases.hpp"
#include "tiles/decode.hpp"
#include "tiles/pairs.hpp"

namespace xplinear {
namespace {

// What the tasks find out about subnormal numbers.
struct PairCheck {
  int least_weight;  // the least exponent that a weight may have, beside these inputs
  bool failed;
};

template <class T>
class PairedPath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::blocking;

 public:
  static constexpr const char* kName = "paired";
  static constexpr bool kSumsAcrossLanes = false;

  static bool serves(const Product& p) {
    if (!kMachine.multiplies_bfloat16 || p.x.type != Type::bf16 || p.x.step != 2) return false;
    if (p.batches > 1 || p.m < kLanes<T> || p.n == 0) return false;
    if (!p.packed) return p.w.type == Type::bf16 && (p.w.step == 2 || p.w.rows.stride[0] == 2);
    return !p.quantization && !p.is_transposed && !p.balance &&
           p.format == Formats::code_of<Floats<Type::bf16>>();
  }

  static bool is_best(const Product& p) {
    const bool transposes = !p.packed && inputs_of_w_adjoin(p);
    return gains_from_pairs() && p.n >= kLeastPairedInputs &&
           1.0 * p.rows * p.n * p.m >= kLeastPairedProducts &&
           p.rows >= least_paired_rows(transposes, p.pairs);
  }

  static BlockLimits limits(const Product& p, Distance) {
    return panel_limits<std::uint16_t>(p, 2 * kStrip, false);
  }

  PairedPath(const PathBase<T>& base, ScratchLayout& scratch, PairCheck& check)
      : PathBase<T>(base),
        check_(check),
        words_(ceil_div(blocking.depth, 2)),
        weights_(scratch.reserve<T>(round_up(blocking.columns, kPanel) * words_)) {}

  InputWishes wishes() const { return {false, true}; }

  void begin_slice(const Region& y, const Slice& slice, Worker& worker) const {
    for (Index left = 0; left < y.columns && !has_failed(); left += kPanel) {
      const Index column = y.column + left, width = smaller(kPanel, y.columns - left);
      const Strided w =
          p.packed
              ? plain_panel(Floats<Type::bf16>{}, packed_matrix(p), column, slice.k).transposed()
              : weights_at(p, 0, slice.k, column);
      if (stage_pairs(w, slice.depth, width, panel_at(left, worker)) < check_.least_weight)
        __atomic_store_n(&check_.failed, true, __ATOMIC_RELAXED);
    }
  }

  void multiply(const Strip<T>& strip, Worker& worker) const {
    if (has_failed()) return;
    const Slice& slice = strip.slice;
    const Slice in_words{slice.k / 2, ceil_div(slice.depth, 2), slice.fresh, slice.ends};
    const Strip<T> paired{strip.block, in_words,       strip.row, strip.rows,
                          strip.x,     strip.x_stride, false};
    multiply_by_panels(
        *this, paired, worker, [&](PanelTile<T>& tile, const Region& part, Index left) {
          tile.read_staged(panel_at(left, worker), round_up(part.columns, kLanes<T>));
          tile.in_pairs = tile.halves_chains = true;
          return upcoming_staged(p, strip.block, slice, part.column);
        });
  }

 private:
  bool has_failed() const { return __atomic_load_n(&check_.failed, __ATOMIC_RELAXED); }
  T* panel_at(Index left, const Worker& worker) const {
    return weights_.in(worker) + left * words_;
  }

  PairCheck& check_;
  const Index words_;
  Buffer<T> weights_;
};

// Lays out some rows of X as pairs, in memory that the threads share.
struct PairingPlan {
  static constexpr const char* kName = "pairing";
  ScratchLayout scratch;
  Index tasks;
  const Product& p;
  Index first, rows, each;
  float* words;
  Index stride;
  int* exponents;  // each task's least

  void perform(Index task, Worker&) const {
    int least = kNoExponent;
    for (Index row = task * each; row < smaller((task + 1) * each, rows); ++row)
      least = smaller(least, copy_as_pairs(p.x.data + offset_of(p.x.rows, first + row), p.n,
                                           words + row * stride));
    exponents[task] = least;
  }
};

// `multiply(part)` takes the path. If `check.failed` after it, the result is not valid.
template <class Multiply>
Status multiply_paired(const Product& p, const Control& control, PairCheck& check,
                       Multiply multiply) {
  const Index stride = padded_stride<float>(ceil_div(p.n, 2)), each = clamped(4096 / stride, 1, 16);
  const Index fitting = larger(kMostSharedBytes / (4 * stride), 1);
  const Index most = even_block(p.rows, fitting, fitting > kStrip ? 6 : 1);
  return with_shared_memory(4 * most * (stride + 1), control, [&](char* memory) {
    float* const words = reinterpret_cast<float*>(memory);
    int* const exponents = reinterpret_cast<int*>(words + most * stride);
    Status status = Status::done;
    for (Index first = 0; first < p.rows && status == Status::done && !check.failed;
         first += most) {
      const Index rows = smaller(most, p.rows - first);
      const PairingPlan plan{{},       ceil_div(rows, each), p, first, rows, each, words, stride,
                             exponents};
      if ((status = launch(plan, 1.0 * rows * p.n, control).status) != Status::done) break;
      int least = kNoExponent;
      for (Index task = 0; task < plan.tasks; ++task) least = smaller(least, exponents[task]);
      check = {static_cast<int>(larger(kLeastExponentsOfAProduct - least, 1)), least == 0};
      if (!check.failed)
        status = multiply(rows_of(p, as_matrix(memory, Type::f32, rows, 4 * stride, 4), first));
    }
    return status;
  });
}

}  // namespace
}  // namespace xplinear
