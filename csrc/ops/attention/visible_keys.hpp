// The keys that some queries may see, under the window, the mask and the bias together.
#pragma once

#include "ops/attention/block_mask.hpp"

namespace xplinear {
namespace {

template <class T>
struct BlockMasks {
  BlockMask<T> mask, bias;

  explicit BlockMasks(const Attention& call) : mask(call, call.mask), bias(call, call.bias) {}

  Status build(const Control& control) {
    const Status status = mask.build(control);
    return status == Status::done ? bias.build(control) : status;
  }

  // A few queries repay a block mask only if it skips keys, and that of a bias only if heads share
  // it.
  Status build_for_few_queries(const Attention& call, const Control& control) {
    if (call.keys <= 2 * KeyWord::kKeys) return Status::done;
    const Axes& batch = call.bias.batch;
    const Status status = batch.stride[batch.count - 1] ? mask.build(control) : build(control);
    if (status != Status::done) return status;
    if (mask.mean_open_keys() == call.keys) mask.discard();
    if (bias.mean_open_keys() == call.keys) bias.discard();
    return status;
  }
};

// For a panel of one head's queries, or a few queries of several heads.
template <class T>
class VisibleKeys {
 public:
  static constexpr Index kMostStrips = 24;

  XPLINEAR_INLINE VisibleKeys(const Attention& call, const BlockMasks<T>& masks, Span batches,
                              Span queries, Span among)
      : window_(keys_in_window(call, queries).within(among)) {
    if (!masks.mask.is_built() && !masks.bias.is_built()) return;
    for (Index batch = batches.first; batch < batches.end; ++batch)
      for (Index strip = queries.first / kEdgeStrip<T>; strip * kEdgeStrip<T> < queries.end;
           ++strip)
        strips_[count_++] = {masks.mask.words_for(batch, strip),
                             masks.bias.words_for(batch, strip)};
  }

  Span window() const { return window_; }

  // `keys` without those at its ends that none of the queries sees.
  XPLINEAR_INLINE Span trimmed(Span keys) const {
    keys = keys.within(window_);
    return count_ ? open_part(keys, keys.size()) : keys;
  }

  // Up to `most` keys from the first that is seen, at or after `key`. Empty if there is none.
  XPLINEAR_INLINE Span block_from(Index key, Index most) const {
    const Span rest = Span{key, window_.end}.within(window_);
    return count_ ? open_part(rest, most) : Span{rest.first, smaller(rest.first + most, rest.end)};
  }

 private:
  std::uint32_t open_bits(Span keys, Index word) const {
    std::uint32_t bits = 0;
    for (Index i = 0; i < count_; ++i)
      bits |= strips_[i].mask[word].open & strips_[i].bias[word].open;
    return bits ? bits & KeyWord::bits_of(keys, word) : 0;
  }

  XPLINEAR_ONE_COPY Span open_part(Span keys, Index most) const {
    const Span words = KeyWord::words_of(keys);
    std::uint32_t bits = 0;
    Index word = words.first;
    while (word < words.end && !(bits = open_bits(keys, word))) ++word;
    if (!bits) return {keys.end, keys.end};
    keys.first = word * KeyWord::kKeys + __builtin_ctz(bits);
    keys.end = smaller(keys.first + most, keys.end);
    word = KeyWord::words_of(keys).end;
    while (!(bits = open_bits(keys, word - 1))) --word;
    return {keys.first, word * KeyWord::kKeys - __builtin_clz(bits)};
  }

  struct Strip {
    KeyWords mask, bias;
  };
  const Span window_;
  Index count_ = 0;
  Strip strips_[kMostStrips];
};

}  // namespace
}  // namespace xplinear
