// The loop nest of activation(x wᵀ + b).
#pragma once

#include "blocking.hpp"
#include "epilogue.hpp"

namespace xplinear {
namespace {

template <class T>
class ProductPlan {
 public:
  ScratchLayout scratch;
  Index tasks;

  ProductPlan(const Product& product, const Blocking& blocking) : p_(product), block_(blocking) {
    row_blocks_ = ceil_div(p_.rows, block_.rows);
    column_blocks_ = ceil_div(p_.m, block_.columns);
    tasks = p_.batches * row_blocks_ * column_blocks_;

    const Index panels = ceil_div(block_.columns, kPanel), strip = smaller(kStrip, block_.rows);
    keeps_sums_ = p_.n > block_.depth;
    const bool narrow = block_.path == Path::narrow;
    sums_stride_ = padded_stride<T>(narrow ? p_.m : panels * kPanel);
    sums_size_ = round_up(keeps_sums_ ? block_.rows : strip, kDotColumns) * sums_stride_;
    sums_ = scratch.reserve<T>(sums_size_);
    totals_ = scratch.reserve<T>(p_.n > kFold ? sums_size_ : 0);
    bias_is_one_row_ = !p_.b.data || (p_.b.rows.count == 1 && p_.b.rows.stride[0] == 0);
    bias_ = scratch.reserve<T>((bias_is_one_row_ ? 1 : strip) * panels * kPanel);
    weights_ = scratch.reserve<T>(block_.path == Path::staged ? panels * block_.depth * kPanel
                                  : narrow ? p_.m * padded_stride<T>(block_.depth)
                                           : 0);
    chain_ = scratch.reserve<T>(block_.path == Path::in_place ? strip * sums_stride_ : 0);

    stages_whole_rows_ = block_.rows * p_.n * Index{sizeof(T)} <= kMostStagedBytes;
    x_stride_ = padded_stride<T>(stages_whole_rows_ ? p_.n : block_.depth);
    // Decided by the whole product and not by a block, whose rows depend on the threads.
    pairs_ = kHasPairs<T> && p_.pairs && block_.path == Path::dot && p_.n <= block_.depth &&
             p_.rows * p_.n * Index{sizeof(T)} <= kMostStagedBytes;
    stages_x_ = !reads_x_in_place();
    x_ =
        scratch.reserve<T>(!stages_x_ ? 0 : (stages_whole_rows_ ? block_.rows : strip) * x_stride_);
  }

  void perform(Index task, Worker& worker) const {
    const Index row_block = task / column_blocks_, batch = row_block / row_blocks_;
    const Index row = row_block % row_blocks_ * block_.rows;
    const Index column = task % column_blocks_ * block_.columns;
    const Region y{batch, row, smaller(block_.rows, p_.rows - row), column,
                   smaller(block_.columns, p_.m - column)};
    if (stages_x_ && stages_whole_rows_ && worker.staged != row_block) {
      gather(p_.x, {batch, row, y.rows, 0, p_.n}, x_.in(worker), x_stride_);
      if (pairs_) narrow_to_pairs(x_.in(worker), x_stride_, y.rows, p_.n);
      worker.staged = row_block;
    }
    if (bias_is_one_row_) gather(p_.b, {batch, 0, 1, column, y.columns}, bias_.in(worker), 0);

    const bool folds = p_.n > kFold;
    Index k = 0;
    do {
      const Index depth = smaller(smaller(block_.depth, p_.n - k), kFold - k % kFold);
      multiply_block(y, {k, depth, k % kFold == 0, !folds && k + depth == p_.n}, worker);
      k += depth;
      if (folds && (k % kFold == 0 || k == p_.n)) fold(k <= kFold, k == p_.n, worker);
    } while (k < p_.n && !is_cancelled(worker));
    if (folds && k == p_.n) multiply_block(y, {0, 0, false, true}, worker);
  }

 private:
  // Staged rows of X serve all of a thread's tasks in their block if they fit an L2 cache.
  static constexpr Index kMostStagedBytes = 1 << 20;

  // Inputs k to k + depth. They may start the sums anew, and may be the last before the result.
  struct Slice {
    Index k, depth;
    bool fresh, ends;
  };

  void multiply_block(const Region& y, const Slice& slice, Worker& worker) const {
    if (block_.path == Path::staged) stage_weights(y, slice.k, slice.depth, weights_.in(worker));
    if (block_.path == Path::narrow)
      gather(weights_at(y.batch, slice.k, 0).transposed(), p_.m, slice.depth, weights_.in(worker),
             padded_stride<T>(slice.depth));
    for (Index done = 0, rows; done < y.rows; done += rows) {
      rows = smaller(y.rows - done, kStrip);
      // A last strip of a row or two would be slow. The one before gives it some.
      if (const Index after = y.rows - done - rows; after > 0 && after < 4) rows -= 12;
      Tile<T> tile{};
      tile.depth = slice.depth, tile.fresh = slice.fresh;
      locate_x(tile, {y.batch, y.row + done, rows, slice.k, slice.depth}, done, worker);
      if (block_.path == Path::streamed || block_.path == Path::staged)
        panel_strip(tile, y, done, rows, slice, worker);
      else
        unpacked_strip(tile, y, done, rows, slice, worker);
    }
  }

  // Adds a fold's sums to those of the folds before it. The last leaves the totals in the sums.
  void fold(bool first, bool last, Worker& worker) const {
    T *sums = sums_.in(worker), *totals = totals_.in(worker);
    for (Index i = 0; i < sums_size_; i += kLanes<T>)
      write((last ? sums : totals) + i,
            load<T>(sums + i) + (first ? Vec<T>{} : load<T>(totals + i)));
  }

  bool reads_x_in_place() const {
    const Operand& x = p_.x;
    if (x.rows.count > 1 || x.step != sizeof(T) || !matrix_of(x, 0).template holds<T>())
      return false;
    for (int axis = 0; axis < x.batch.count; ++axis)
      if (x.batch.stride[axis] % Index{sizeof(T)}) return false;
    // Dot tiles load X in vectors many times over, which repays aligning it.
    return !(block_.path == Path::dot && stages_whole_rows_ && p_.m >= kPanel);
  }

  void locate_x(Tile<T>& tile, const Region& x, Index row_in_block, Worker& worker) const {
    tile.x_step = 1;
    if (!stages_x_) {
      const Block rows = matrix_of(p_.x, x.batch).from(x.row, x.column);
      tile.x = reinterpret_cast<const T*>(rows.data);
      tile.x_stride = rows.row_stride / Index{sizeof(T)};
      return;
    }
    tile.x = x_.in(worker) + (stages_whole_rows_ ? row_in_block * x_stride_ + x.column : 0);
    tile.x_stride = x_stride_;
    if (!stages_whole_rows_) gather(p_.x, x, x_.in(worker), x_stride_);
  }

  // The (depth, outputs) weights from input k and output `column` on, where they lie.
  Block weights_at(Index batch, Index k, Index column) const {
    if (!p_.packed) return matrix_of(p_.w, batch).transposed().from(k, column);
    const Index size = size_of(p_.w.type), width = smaller(kPanel, p_.m - column);
    return {p_.w.data + (column * p_.n + k * width) * size, p_.w.type, width * size, size};
  }

  const float* scales_at(Index k, Index column) const {
    return p_.scales + column * ceil_div(p_.n, kGroup) +
           k / kGroup * smaller(kPanel, p_.m - column);
  }

  void stage_weights(const Region& y, Index k, Index depth, T* panel) const {
    for (Index done = 0; done < y.columns; done += kPanel, panel += block_.depth * kPanel) {
      const Index width = smaller(kPanel, y.columns - done), stride = round_up(width, kLanes<T>);
      gather(weights_at(y.batch, k, y.column + done), depth, width, panel, stride);
      if (!p_.scales) continue;
      // In float, as the tiles do it, whatever T is.
      const float* scales = scales_at(k, y.column + done);
      for (Index i = 0; i < depth; ++i)
        for (Index c = 0; c < stride; c += kLanes<T>)
          scale_vector(panel + i * stride + c, scales + i / kGroup * width + c);
    }
  }

  static void scale_vector(T* weights, const float* scales) {
    if constexpr (sizeof(T) == 4)
      write(weights, load<T>(weights) * load<T>(scales));
    else
      for (int i = 0; i < kLanes<T>; ++i) weights[i] = static_cast<float>(weights[i]) * scales[i];
  }

  // Rows `done` to `done + rows` of block y, without panels.
  void unpacked_strip(Tile<T>& tile, const Region& y, Index done, Index rows, const Slice& slice,
                      Worker& worker) const {
    const Index k = slice.k;
    const Block w = weights_at(y.batch, k, y.column);
    tile.w = w.data, tile.w_type = pairs_ ? Type::bf16_pairs : w.type;
    tile.sums_stride = sums_stride_;
    tile.sums = sums_.in(worker) + (keeps_sums_ ? done * sums_stride_ : 0);
    if (block_.path == Path::dot) {
      tile.w_stride = w.column_stride;
      const Index advances = dot_advances<T>(rows, y.columns, tile.depth >> pairs_);
      const Index bytes = y.columns * w.column_stride;
      if (block_.weights_are_far && rows_of_w_adjoin() && !keeps_sums_)
        tile.ahead = share(address_of(w.data) + bytes, bytes, y, done, rows, advances);
      else if (y.rows > kStrip)
        tile.ahead = next_strip(tile, rows, advances);
      sweep_dot(tile, rows, y.columns);
    } else if (block_.path == Path::narrow) {
      tile.w = reinterpret_cast<char*>(weights_.in(worker));
      tile.w_stride = padded_stride<T>(tile.depth) * sizeof(T);
      tile.ahead.step = p_.rows * p_.n * Index{sizeof(T)} > kCacheBytes;
      sweep_narrow(tile, rows, y.columns);
    } else {
      tile.w_stride = w.row_stride, tile.ahead.step = block_.weights_are_far;
      sweep_rows(tile, rows, y.columns, chain_.in(worker));
    }
    if (slice.ends)
      finish_strip(tile, {y.batch, y.row + done, rows, y.column, y.columns}, 0, worker);
  }

  // The same from panels.
  void panel_strip(Tile<T>& tile, const Region& y, Index done, Index rows, const Slice& slice,
                   Worker& worker) const {
    const Index k = slice.k;
    const bool only_adds_bias = bias_is_one_row_ && p_.activation == Activation::none;
    if (p_.rows > kFewRows) {
      const Index advances = panel_advances<T>(rows, smaller(kPanel, y.columns), tile.depth);
      tile.ahead = next_strip(tile, rows, advances * ceil_div(y.columns, kPanel));
    }
    for (Index left = 0; left < y.columns; left += kPanel) {
      const Region part{y.batch, y.row + done, rows, y.column + left,
                        smaller(kPanel, y.columns - left)};
      const Index stride = round_up(part.columns, kLanes<T>);
      const Block w = weights_at(y.batch, k, part.column);
      if (p_.rows <= kFewRows) tile.ahead = next_panel(w, y, part, k, tile.depth);
      if (block_.path == Path::staged) {
        tile.w = reinterpret_cast<char*>(weights_.in(worker) + left * block_.depth);
        tile.w_stride = stride * sizeof(T), tile.w_type = kTypeOf<T>;
      } else {
        tile.w = w.data, tile.w_stride = w.row_stride, tile.w_type = w.type;
        if (p_.scales) tile.scales = scales_at(k, part.column), tile.scales_stride = part.columns;
      }
      tile.sums = sums_.in(worker) + (keeps_sums_ ? left * block_.rows + done * stride : 0);
      tile.sums_stride = stride;
      tile.y = nullptr, tile.bias = nullptr;
      if (slice.ends && p_.y.type == kTypeOf<T> && p_.m >= kLanes<T> && p_.rows > kMostRows) {
        tile.y =
            reinterpret_cast<T*>(p_.y.data) + (y.batch * p_.rows + part.row) * p_.m + part.column;
        tile.y_stride = p_.m;
        if (only_adds_bias && stride == part.columns) tile.bias = bias_.in(worker) + left;
      }
      sweep_panel(tile, rows, part.columns);
      if (slice.ends && !tile.bias) finish_strip(tile, part, left, worker);
    }
  }

  bool rows_of_w_adjoin() const {
    return p_.w.step == size_of(p_.w.type) && p_.w.rows.stride[0] == p_.n * p_.w.step;
  }

  // While a panel is multiplied, fetch the weights that will take its place in the next block.
  Lookahead next_panel(const Block& w, const Region& y, const Region& part, Index k,
                       Index depth) const {
    // With enough rows the fetches are spread so thinly that they cost nothing.
    if (!block_.weights_are_far && (p_.rows < 32 || y.columns == p_.m)) return {};
    const Index size = size_of(w.type), bytes = depth * kPanel * size;
    const Index advances = panel_advances<T>(part.rows, part.columns, depth);
    Index distance;
    if (p_.packed && p_.rows <= kOnePassRows)  // one tile, so nothing to spread them over
      distance = kNear;
    else if (p_.packed)
      distance = k + depth < p_.n ? bytes : (y.columns * p_.n - k * kPanel) * size;
    else if (rows_of_w_adjoin())  // the next block is one run, of which each depth takes its part
      distance = (y.columns * p_.n + k * (kPanel - 1)) * size;
    else
      return {};
    return share(address_of(w.data) + distance, bytes, y, part.row - y.row, part.rows, advances);
  }

  // With many rows it is X that comes from afar: fetch its next strip, if that is one run.
  Lookahead next_strip(const Tile<T>& tile, Index rows, Index advances) const {
    if (stages_x_ || tile.x_stride != tile.depth) return {};
    const Index bytes = rows * tile.depth * sizeof(T);
    return spread(address_of(tile.x) + bytes, bytes, advances);
  }

  // A strip's share of fetching `bytes` during all the rows of a block.
  static Lookahead share(std::uintptr_t address, Index bytes, const Region& y, Index done,
                         Index rows, Index advances) {
    if (rows == y.rows) return spread(address, bytes, advances);
    const Index each = bytes / y.rows;
    return spread(address + done * each, rows * each, advances);
  }

  void finish_strip(const Tile<T>& tile, const Region& y, Index left, Worker& worker) const {
    Rows<T> bias{bias_.in(worker) + left, 0};
    if (!bias_is_one_row_) {
      bias = {bias_.in(worker), round_up(y.columns, kLanes<T>)};
      gather(p_.b, y, bias_.in(worker), bias.stride);
    }
    finish<T>({tile.sums, tile.sums_stride}, bias, p_.activation, p_.y, p_.rows, p_.m, y);
  }

  const Product& p_;
  const Blocking block_;
  Index row_blocks_, column_blocks_, x_stride_, sums_stride_, sums_size_;
  bool keeps_sums_;  // from one depth to the next, for all rows of a block
  bool bias_is_one_row_, stages_x_, stages_whole_rows_, pairs_;
  Buffer<T> sums_, totals_, bias_, weights_, chain_, x_;
};

template <class T>
Status multiply(const Product& product, const Control& control) {
  const Blocking blocking = choose_blocking<T>(product, control);
  const bool backwards =
      !blocking.weights_are_far && product.rows <= 2 * kDotRows && next_direction();
  return launch(ProductPlan<T>(product, blocking), blocking.work, control, backwards);
}

}  // namespace
}  // namespace xplinear
