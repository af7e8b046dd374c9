// Quantized weights by X rounded to 8 bits. A task takes each strip of a block of rounded rows
// along a block of weights, so the result is written in long runs.
#pragma once

#include "ops/product/distance.hpp"
#include "ops/product/integer_blocks.hpp"
#include "ops/product/phases.hpp"
#include "tiles/epilogue.hpp"
#include "tiles/integer/gelu.hpp"

namespace xplinear {
namespace {

// Minimax fits that are exact at 0, and err by under 2e-6 and 2e-5.
constexpr GeluFit kGeluFit{
    -6.125f, {1.8900717e-4f, 7.6880342e-4f, -3.6314539e-3f, -9.5072324e-3f, 0.14971495f}};
constexpr GeluFit kGeluTanhFit{
    -5.5f, {1.5225569e-4f, 6.1675829e-4f, -3.4125299e-3f, -1.3710789e-2f, 0.16672801f}};

template <const GeluFit* Fit>
struct FittedGelu {
  static constexpr ActivationInfo info{"", kCheap};
  template <class T>
  static XPLINEAR_INLINE F32 value(F32 z) {
    return fitted_gelu(*Fit, z);
  }
};

constexpr const GeluFit* fit_for(ActivationCode activation) {
  if (activation == Activations::code_of<Gelu>()) return &kGeluFit;
  return activation == Activations::code_of<GeluTanh>() ? &kGeluTanhFit : nullptr;
}

// As `finish`, for the part of a result that starts at `y`.
inline void finish_rounded(Rows<float> sums, Rows<float> bias, ActivationCode activation, Output y,
                           Index width, Index rows, Index columns) {
  const GeluFit* fit = fit_for(activation);
  if (!fit) return finish<float>(sums, bias, activation, y, rows, width, {0, 0, rows, 0, columns});
  const auto write_out = fit == &kGeluFit ? finish_as<float, FittedGelu<&kGeluFit>, false>
                                          : finish_as<float, FittedGelu<&kGeluTanhFit>, false>;
  write_out(sums, bias, rows, columns, y, width * size_of(y.type));
}

// Rounds all of X into memory that the threads share.
class RoundingPlan {
 public:
  static constexpr const char* kName = "rounding";
  ScratchLayout scratch;
  Index tasks;

  RoundingPlan(const IntegerBlocks& blocks, Index threads, char* shared)
      : blocks_(blocks),
        inputs_(blocks.first, blocks.method, scratch),
        each_(clamped(blocks.first.rows / (4 * threads), 1, kMostRoundedRows)),
        shared_(shared) {
    tasks = ceil_div(blocks.first.rows, each_);
  }

  void perform(Index task, Worker& worker) const {
    const Index end = smaller((task + 1) * each_, blocks_.first.rows);
    for (Index row = task * each_; row < end;) {
      const RoundedStrip strip = blocks_.strip_with(row, shared_);
      const Index stop = smaller(end, strip.row + strip.rows);
      inputs_.round(strip, row - strip.row, stop - strip.row, worker);
      row = stop;
    }
  }

 private:
  const IntegerBlocks& blocks_;
  const RoundedInputs inputs_;
  const Index each_;
  char* const shared_;
};

class IntegerPlan {
 public:
  static constexpr const char* kName = "integer";
  ScratchLayout scratch;
  Index tasks;

  // Unless `shared` has all of X rounded, a thread rounds each block into its own L2 cache.
  IntegerPlan(const IntegerBlocks& blocks, char* shared)
      : blocks_(blocks),
        method_(blocks.method),
        inputs_(blocks.first, method_, scratch),
        shared_(shared) {
    tasks = blocks.row_blocks * blocks.column_blocks;
    const Index sums = smaller(blocks.rows, method_.strip) * kPair;
    rounded_ = scratch.reserve<char>(shared ? 0 : blocks.rounded_bytes(blocks.rows));
    sums_ = scratch.reserve<float>(sums);
    gates_ = scratch.reserve<float>(blocks.all.is_gated ? sums : 0);
    for (Index i = 0; i < blocks.weights_of_a_task; ++i)
      biases_[i] = scratch.reserve<float>(larger(blocks.columns, sums));
  }

  void perform(Index task, Worker& worker) const {
    // A thread's consecutive tasks share the rows that it has rounded, or else their weights.
    const Index block = shared_ ? task % blocks_.row_blocks : task / blocks_.column_blocks;
    const Index across = shared_ ? task / blocks_.row_blocks : task % blocks_.column_blocks;
    const OutputBlock outputs = blocks_.outputs(across);
    const bool is_rounded = shared_ || std::exchange(worker.staged, block) == block;
    for (Index i = 0; i < blocks_.weights_of_a_task; ++i)
      if (const Product& p = outputs.product[i]; has_one_row_of_bias(p))
        gather(p.b, {0, 0, 1, outputs.column, outputs.columns}, biases_[i].in(worker), 0);

    const Index first = block * blocks_.rows,
                end = smaller(first + blocks_.rows, blocks_.first.rows);
    // All the strips that meet these weights share the fetching of the next.
    const Index sharers = shared_ ? blocks_.first.rows : end - first;
    const OutputBlock next = blocks_.outputs(across + 1 < blocks_.column_blocks ? across + 1 : 0);
    const Index pairs = ceil_div(outputs.columns, kPair), pair_bytes = 2 * blocks_.band_bytes;
    const Index share = task + 1 < tasks ? ceil_div(pair_bytes, sharers) : 0;  // of a row
    const RoundedStrip whole = shared_ ? blocks_.part_of(shared_, 0, blocks_.first.rows)
                                       : blocks_.part_of(rounded_.in(worker), first, end - first);
    for (Index row = first; row < end && !is_cancelled(worker);) {
      const RoundedStrip strip = blocks_.strip_of(whole, row, end);
      const Index fetched = (row - whole.row) * share * pairs;
      row += strip.rows;
      Fetch inputs{};
      if (!is_rounded) {
        inputs_.round(strip, 0, strip.rows, worker);
        inputs = rows_of_x(row, blocks_.next_strip(end - row), pairs);
      }
      Pass passes[] = {{*this, outputs, 0, strip, worker},
                       {*this, outputs, blocks_.weights_of_a_task - 1, strip, worker}};
      for (Index i = 0; i < blocks_.weights_of_a_task; ++i) {
        passes[i].is_lone = strip.rows == sharers;
        passes[i].tile.first = {address_of(blocks_.band_of(next.product[i], next.column)) + fetched,
                                strip.rows * share};
      }
      passes[0].tile.second = inputs;
      for (Index left = 0; left < outputs.columns; left += kPair) {
        if (blocks_.all.is_gated)
          multiply_gated(passes[0], passes[1], left, worker);
        else
          passes[0].multiply(left, passes[0].result_at(left), passes[0].p.m);
      }
    }
  }

 private:
  // One strip's way along a block of one product's weights.
  struct Pass {
    const IntegerBlocks& blocks;
    const Product& p;
    const OutputBlock& outputs;
    const RoundedStrip& strip;
    float* const bias;
    BandProduct tile;
    const bool bias_is_one_row;
    bool is_lone = false, has_tiny_rows = false;

    XPLINEAR_INLINE Pass(const IntegerPlan& plan, const OutputBlock& outputs, Index i,
                         const RoundedStrip& strip, Worker& worker)
        : blocks(plan.blocks_),
          p(outputs.product[i]),
          outputs(outputs),
          strip(strip),
          bias(plan.biases_[i].in(worker)),
          tile{*p.quantization, p.n, strip.rows, strip.levels, strip.terms, plan.sums_.in(worker)},
          bias_is_one_row(has_one_row_of_bias(p)) {
      tile.result_stride = outputs.product->m * size_of(outputs.product->y.type);
      tile.gelu = fit_for(p.activation);
      for (Index row = 0; row < strip.rows; ++row) has_tiny_rows |= strip.terms[row].factor != 1;
    }

    XPLINEAR_INLINE Output result_at(Index left) const {
      const Output& y = outputs.product->y;
      return {y.data + strip.row * tile.result_stride + (outputs.column + left) * size_of(y.type),
              y.type};
    }

    // Writes the pair that is `left` outputs into the block to y, whose rows are `width` apart.
    XPLINEAR_INLINE void multiply(Index left, Output y, Index width) {
      const Index columns = smaller(kPair, outputs.columns - left), lead = blocks.method.lead;
      tile.band = blocks.band_of(p, outputs.column + left);
      tile.next_band = columns > kBand ? blocks.band_bytes : 0;
      if (is_lone) {  // nothing else will read these weights, so they are fetched just in time
        tile.first = {address_of(tile.band) + lead, lead ? blocks.band_bytes : 0};
        tile.second = {tile.first.address + blocks.band_bytes, tile.first.bytes};
      }
      tile.result = left + kPair < outputs.columns
                        ? address_of(result_at(left + kPair).data)
                        : address_of(result_at(0).data) + strip.rows * tile.result_stride;
      const bool is_direct = blocks.method.finishes && y.type == Type::f32 && columns == kPair &&
                             p.n > 0 && bias_is_one_row && !has_tiny_rows &&
                             (tile.gelu || p.activation == kIdentity);
      tile.y = is_direct ? reinterpret_cast<float*>(y.data) : nullptr;
      tile.y_stride = width, tile.bias = bias + left;
      blocks.method.multiply(tile);
      tile.first.address += tile.first.bytes, tile.second.address += tile.second.bytes;
      if (!is_direct) finish_sums(left, columns, y, width);
    }

    XPLINEAR_ONE_COPY void finish_sums(Index left, Index columns, Output y, Index width) {
      for (Index i = 0; has_tiny_rows && i < strip.rows * kPair; ++i)
        if (i % kPair < columns) tile.sums[i] *= strip.terms[i / kPair].factor;
      Rows<float> added{bias + left, 0};
      if (!bias_is_one_row) {
        added = {bias, kPair};
        gather(p.b, {0, strip.row, strip.rows, outputs.column + left, columns}, bias, kPair);
      }
      finish_rounded({tile.sums, kPair}, added, p.activation, y, width, strip.rows, columns);
    }
  };

  XPLINEAR_ONE_COPY void multiply_gated(Pass& gate, Pass& up, Index left, Worker& worker) const {
    float *gates = gates_.in(worker), *sums = sums_.in(worker);
    const Index rows = gate.strip.rows, columns = smaller(kPair, gate.outputs.columns - left);
    gate.multiply(left, {reinterpret_cast<char*>(gates), Type::f32}, kPair);
    up.multiply(left, {reinterpret_cast<char*>(sums), Type::f32}, kPair);
    finish_as<float, Multiplier, true>({gates, kPair}, {sums, kPair}, rows, columns,
                                       gate.result_at(left), gate.tile.result_stride);
  }

  struct Multiplier {
    static constexpr ActivationInfo info{"", kCheap};
    template <class T>
    static XPLINEAR_INLINE F32 times_slope(F32 a, F32 b) {
      return a * b;
    }
    template <class T>
    static XPLINEAR_INLINE F32 value(F32 z) {
      return z;
    }
  };

  // One pair's share of some rows of X, if they adjoin.
  Fetch rows_of_x(Index first, Index rows, Index pairs) const {
    const Operand& x = blocks_.first.x;
    const Index bytes = blocks_.first.n * x.step;
    if (x.rows.count > 1 || x.rows.stride[0] != bytes || x.step != size_of(x.type)) return {};
    return {address_of(x.data) + first * bytes, rows * bytes / pairs};
  }

  const IntegerBlocks& blocks_;
  const IntegerMethod& method_;
  const RoundedInputs inputs_;
  char* const shared_;
  Buffer<char> rounded_;
  Buffer<float> sums_, gates_, biases_[2];
};

Outcome multiply_joined(const JoinedProducts& all, const Control& control) {
  double work = 0;
  bool are_near = true;
  for (const Product* p = all.products; p < all.products + all.count; ++p) {
    work += estimate_work<float>(*p, false) / 2;
    are_near &= distance_of_weights(*p) != Distance::far;
  }
  const bool backwards = are_near && all.products->rows <= 16 && next_direction();
  const Index threads = threads_for(work, control);
  const IntegerBlocks blocks(all, threads);
  if (!blocks.shares_rounding)
    return launch(IntegerPlan(blocks, nullptr), work, control, backwards);
  const Status status =
      with_shared_memory(blocks.rounded_bytes(blocks.first.rows), control, [&](char* shared) {
        const Status rounded = launch(RoundingPlan(blocks, threads, shared), work, control).status;
        if (rounded != Status::done) return rounded;
        return launch(IntegerPlan(blocks, shared), work, control, backwards).status;
      });
  return {status, IntegerPlan::kName};
}

}  // namespace
}  // namespace xplinear
