// Takes strips of rounded rows along a block of one product's weights, and writes their results.
#pragma once

#include "ops/product/integer/blocks.hpp"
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
    apply_gelu<1>(*Fit, &z);
    return z;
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

// Between strips it sets numbers one by one. Copying a fresh struct would wait for the last strip's
// result to reach the cache.
class StripSweep {
 public:
  // For `outputs.product[i]`. All the rows of `whole` share the fetching of the `next` weights.
  StripSweep(const IntegerBlocks& blocks, const OutputBlock& outputs, Index i,
             const RoundedStrip& whole, const OutputBlock* next, float* sums, float* bias)
      : blocks_(blocks),
        p_(outputs.product[i]),
        outputs_(outputs),
        whole_(whole),
        bias_(bias),
        bias_is_one_row_(has_one_row_of_bias(p_)),
        pairs_(ceil_div(outputs.columns, kPair)),
        weights_(blocks.band_of(p_, outputs.column)),
        next_weights_(next ? address_of(blocks.band_of(next->product[i], next->column)) : 0),
        share_(next ? ceil_div(2 * blocks.band_bytes, whole.rows) : 0),
        tile_{*p_.quantization, p_.n, 0, nullptr, nullptr, sums} {
    tile_.result_stride = outputs.product->m * size_of(outputs.product->y.type);
    tile_.gelu = fit_for(p_.activation);
    if (bias_is_one_row_) gather(p_.b, {0, 0, 1, outputs.column, outputs.columns}, bias, 0);
  }

  XPLINEAR_INLINE void begin(const RoundedStrip& strip) {
    row_ = strip.row, tile_.rows = strip.rows, tile_.x = strip.levels, tile_.terms = strip.terms;
    has_tiny_rows_ = false;
    for (Index row = 0; row < strip.rows; ++row) has_tiny_rows_ |= strip.terms[row].factor != 1;
    if (is_lone()) {  // nothing else will read these weights, so they are fetched just in time
      const Index lead = blocks_.method.lead, band = blocks_.band_bytes;
      aim(tile_.first, address_of(weights_) + lead, lead ? band : 0, 2 * band);
      aim(tile_.second, address_of(weights_) + lead + band, lead ? band : 0, 2 * band);
    } else {
      const Index bytes = strip.rows * share_;
      aim(tile_.first, next_weights_ + (row_ - whole_.row) * share_ * pairs_, bytes, bytes);
      aim(tile_.second, 0, 0, 0);
    }
  }

  XPLINEAR_INLINE void fetch_meanwhile(std::uintptr_t address, Index bytes) {
    if (!is_lone()) aim(tile_.second, address, bytes / pairs_, bytes / pairs_);
  }

  XPLINEAR_INLINE void multiply() {
    for (Index left = 0; left < outputs_.columns; left += tile_.pairs * kPair)
      multiply(left, outputs_.columns - left, result_at(left), p_.m);
  }

  XPLINEAR_ONE_COPY void multiply_gated(StripSweep& up, float* gates) {
    float* const sums = tile_.sums;
    for (Index left = 0; left < outputs_.columns; left += kPair) {
      const Index columns = smaller(kPair, outputs_.columns - left);
      multiply(left, columns, {reinterpret_cast<char*>(gates), Type::f32}, kPair);
      up.multiply(left, columns, {reinterpret_cast<char*>(sums), Type::f32}, kPair);
      for (Index row = 0; row < tile_.rows; ++row)
        for (Index i = row * kPair; i < row * kPair + columns; i += kLanes<float>)
          write(sums + i, load<float>(sums + i) * load<float>(gates + i));
      // A bias that changes no bit.
      for (Index i = 0; i < kPair; i += kLanes<float>) write(gates + i, splat(-0.0f));
      finish_rounded({sums, kPair}, {gates, 0}, kIdentity, result_at(left), p_.m, tile_.rows,
                     columns);
    }
  }

 private:
  static XPLINEAR_INLINE void aim(Fetch& fetch, std::uintptr_t address, Index bytes, Index stride) {
    fetch.address = address, fetch.bytes = bytes, fetch.stride = stride;
  }

  bool is_lone() const { return tile_.rows == whole_.rows; }

  XPLINEAR_INLINE Output result_at(Index left) const {
    const Output& y = outputs_.product->y;
    return {y.data + row_ * tile_.result_stride + (outputs_.column + left) * size_of(y.type),
            y.type};
  }

  // Writes `tile_.pairs`, the first of the `most` outputs from `left` on, to y, whose rows are
  // `width` apart.
  XPLINEAR_INLINE void multiply(Index left, Index most, Output y, Index width) {
    const bool is_direct = blocks_.method.finishes && y.type == Type::f32 && most >= kPair &&
                           p_.n > 0 && bias_is_one_row_ && !has_tiny_rows_ &&
                           (tile_.gelu || p_.activation == kIdentity);
    tile_.y = is_direct ? reinterpret_cast<float*>(y.data) : nullptr;
    tile_.y_stride = width, tile_.bias = bias_ + left, tile_.pairs = is_direct ? most / kPair : 1;
    tile_.band = weights_ + left / kBand * blocks_.band_bytes;
    tile_.next_band = most > kBand ? blocks_.band_bytes : 0;
    const Index after = left + tile_.pairs * kPair;
    tile_.result = after < outputs_.columns
                       ? address_of(result_at(after).data)
                       : address_of(result_at(0).data) + tile_.rows * tile_.result_stride;
    blocks_.method.multiply(tile_);
    tile_.first.address += tile_.pairs * tile_.first.stride;
    tile_.second.address += tile_.pairs * tile_.second.stride;
    if (!is_direct) finish_sums(left, smaller(kPair, most), y, width);
  }

  XPLINEAR_ONE_COPY void finish_sums(Index left, Index columns, Output y, Index width) {
    for (Index row = 0; has_tiny_rows_ && row < tile_.rows; ++row)
      for (Index i = 0; i < columns; ++i) tile_.sums[row * kPair + i] *= tile_.terms[row].factor;
    if (!bias_is_one_row_)
      gather(p_.b, {0, row_, tile_.rows, outputs_.column + left, columns}, bias_, kPair);
    const Rows<float> bias{bias_ + (bias_is_one_row_ ? left : 0), bias_is_one_row_ ? 0 : kPair};
    finish_rounded({tile_.sums, kPair}, bias, p_.activation, y, width, tile_.rows, columns);
  }

  const IntegerBlocks& blocks_;
  const Product& p_;
  const OutputBlock& outputs_;
  const RoundedStrip& whole_;
  float* const bias_;
  const bool bias_is_one_row_;
  const Index pairs_;
  const char* const weights_;
  const std::uintptr_t next_weights_;
  const Index share_;  // of the next pair's bytes, for a row
  BandProduct tile_;
  Index row_ = 0;
  bool has_tiny_rows_ = false;
};

}  // namespace
}  // namespace xplinear
