// What a mask or a bias does to each key, for each strip of queries. It is found before the scores,
// once for all the heads that share the operand, and takes two bits for a strip and each key
// in its window.
#pragma once

#include <cstdlib>

#include "ops/attention/averages.hpp"
#include "ops/attention/span.hpp"
#include "ops/attention/terms.hpp"

namespace xplinear {
namespace {

// A bit for each of 32 keys.
struct KeyWord {
  static constexpr Index kKeys = 32;

  std::uint32_t open;   // clear if the operand hides the key from all of the strip
  std::uint32_t plain;  // set only if it leaves all of the strip's scores as they are

  // The bits of a word that stand for some keys, of which it has at least one.
  static std::uint32_t bits_of(Span keys, Index word) {
    const Span own = keys.within({word * kKeys, (word + 1) * kKeys});
    return ~std::uint32_t{0} >> (kKeys - own.size()) << own.first % kKeys;
  }
  static Span words_of(Span keys) {
    return keys.size() ? Span{keys.first / kKeys, ceil_div(keys.end, kKeys)} : Span{};
  }
};

// One strip's words, of which those in its window are kept. A step of 0 repeats one for all keys.
struct KeyWords {
  const KeyWord* first;
  Index step;
  Span kept;

  KeyWord operator[](Index word) const {
    return kept.first <= word && word < kept.end ? first[(word - kept.first) * step] : KeyWord{};
  }
};

template <class T>
class BlockMask {
  static constexpr Index kStrip = kEdgeStrip<T>, kWord = KeyWord::kKeys;
  // Keys in a task, and those of them that are widened at once.
  static constexpr Index kPart = 2048, kRun = 128;
  static constexpr Index kSmallTable = 128;
  // About what Q and K take. Only an operand that is itself as large may have a larger table.
  static constexpr Index kMostBytesForAToken = 256;
  static constexpr KeyWord kUnknown{~std::uint32_t{0}, 0};

 public:
  static constexpr const char* kName = "block_mask";
  ScratchLayout scratch;
  Index tasks = 0;

  BlockMask(const Attention& call, const Operand& operand)
      : a_(call), operand_(operand), terms_(call, scratch, kStrip * kRun) {}
  BlockMask(const BlockMask&) = delete;
  ~BlockMask() { discard(); }

  // Without this, every key counts as open and none as plain.
  Status build(const Control& control) {
    if (!operand_.data || !a_.keys) return Status::done;
    const Index height = operand_.rows.stride[0] ? a_.queries : 1;
    strips_ = ceil_div(height, kStrip);
    const Index width = strips_ > 1 ? a_.highest - a_.lowest + kStrip : a_.keys;
    words_ = smaller(all_words(), ceil_div(width, kWord) + 1);
    if (!is_affordable()) return Status::done;
    rows_ = strips_ * number_the_matrices();
    const Index bytes = rows_ * words_ * sizeof(KeyWord);
    table_ = rows_ * words_ > kSmallTable ? static_cast<KeyWord*>(std::malloc(bytes)) : small_;
    if (!table_) return Status::out_of_memory;
    parts_ = ceil_div(words_, kPart / kWord);
    tasks = rows_ * parts_;
    const double work = (smaller(height, kStrip) + 4.0) * rows_ * words_ * 8;
    return launch(*this, work * size_of(operand_.type), control).status;
  }

  void perform(Index task, Worker& worker) const {
    const Index row = task / parts_, skipped = task % parts_ * (kPart / kWord);
    const Span queries = queries_of(row % strips_),
               kept = operand_.step ? words_in_window(queries) : Span{0, 1},
               part = Span{kept.first + skipped, kept.first + skipped + kPart / kWord}.within(kept);
    KeyWord* words = table_ + row * words_ + skipped;
    std::memset(words, 0, smaller(kPart / kWord, words_ - skipped) * sizeof(KeyWord));
    if (!part.size()) return;

    const Strided matrix{operand_.data + offset_of(matrices_, row / strips_), operand_.type,
                         operand_.rows.stride[0], operand_.step};
    const Strided block = matrix.from(queries.first, part.first * kWord);
    const Index height = matrix.row_stride ? queries.size() : 1,
                keys = smaller(part.end * kWord, a_.keys) - part.first * kWord;
    // One row shows that a dense bias, or a scattered mask, is not worth reading twice.
    if (height > 1 && keys > 2 * kWord) {
      summarize(block, 1, keys, words, worker);
      if (is_scattered(words, keys)) {
        for (Index word = 0; word < part.size(); ++word) words[word] = kUnknown;
        return;
      }
    }
    summarize(block, height, keys, words, worker);
  }

  void discard() {
    if (table_ != small_) std::free(table_);
    table_ = nullptr;
  }

  bool is_built() const { return table_ != nullptr; }

  KeyWords words_for(Index batch, Index strip) const {
    if (!table_) return {&kUnknown, 0, {0, a_.keys}};
    if (strips_ == 1) strip = 0;
    const Index row = offset_of(numbers_, batch) * strips_ + strip;
    return {table_ + row * words_, operand_.step != 0, words_in_window(queries_of(strip))};
  }

  // Whether the operand is known to change no score of these queries and keys.
  bool is_plain(Index batch, Span queries, Span keys) const {
    if (!table_) return !operand_.data;
    const Span words = KeyWord::words_of(keys);
    for (Index strip = queries.first / kStrip; strip * kStrip < queries.end; ++strip) {
      const KeyWords own = words_for(batch, strip);
      for (Index word = words.first; word < words.end; ++word)
        if (~own[word].plain & KeyWord::bits_of(keys, word)) return false;
    }
    return true;
  }

  // About how many keys are open to a strip: all, unless some whole word is hidden.
  Index mean_open_keys() const {
    if (!table_) return a_.keys;
    Index open = 0;
    for (Index i = 0; i < rows_ * words_; ++i) open += table_[i].open != 0;
    const double all = 1.0 * rows_ * all_words();
    return open == all ? a_.keys : a_.keys * (open / all);
  }

 private:
  bool is_mask() const { return &operand_ == &a_.mask; }
  Index all_words() const { return operand_.step ? ceil_div(a_.keys, kWord) : 1; }

  Span queries_of(Index strip) const {
    return {strip * kStrip, strips_ > 1 ? smaller((strip + 1) * kStrip, a_.queries) : a_.queries};
  }
  Span words_in_window(Span queries) const {
    return KeyWord::words_of(keys_in_window(a_, queries));
  }

  // Rows may overlap, as those of a bias by distance do, and then the table could dwarf them.
  bool is_affordable() const {
    const double operand = 1.0 * std::abs(operand_.rows.stride[0]) * a_.queries +
                           1.0 * std::abs(operand_.step) * a_.keys;
    return 1.0 * strips_ * words_ * sizeof(KeyWord) <=
           operand + 1.0 * kMostBytesForAToken * (a_.queries + a_.keys);
  }

  // Gives each matrix one number, however many batches repeat it. Returns their count.
  Index number_the_matrices() {
    const Axes& batch = operand_.batch;
    numbers_.count = matrices_.count = batch.count;
    Index count = 1;
    for (int axis = batch.count - 1; axis >= 0; --axis) {
      const bool repeats = batch.stride[axis] == 0;
      numbers_.length[axis] = batch.length[axis], numbers_.stride[axis] = repeats ? 0 : count;
      matrices_.length[axis] = repeats ? 1 : batch.length[axis];
      matrices_.stride[axis] = batch.stride[axis];
      count *= matrices_.length[axis];
    }
    return count;
  }

  // Whether no whole word is all hidden or all plain.
  static bool is_scattered(const KeyWord* words, Index keys) {
    for (Index word = 0; word < keys / kWord; ++word)
      if (!words[word].open || !~words[word].plain) return false;
    return true;
  }

  XPLINEAR_ONE_COPY void summarize(const Strided& block, Index rows, Index keys, KeyWord* words,
                                   Worker& worker) const {
    if (is_mask() && size_of(block.type) == 1 && block.column_stride == 1)
      return summarize_bytes(block, rows, keys, words);
    for (Index key = 0; key < keys; key += kRun) {
      const Index run = smaller(kRun, keys - key);
      const T* terms = terms_.of(block.from(0, key), rows, run, kRun, worker);
      for (Index i = 0; i < run; i += kWord)
        *words++ = word_of(terms + i, rows, smaller(kWord, run - i));
    }
  }

  KeyWord word_of(const T* terms, Index rows, Index keys) const {
    using Lanes = Vec<Bits<T>>;
    const T hidden = is_mask() ? 0 : kHidden<T>;
    Lanes bit, found[2] = {};
    for (int lane = 0; lane < kLanes<T>; ++lane) bit[lane] = Bits<T>{1} << lane;
    for (Index i = 0; i < keys; i += kLanes<T>, bit <<= kLanes<T>) {
      Lanes open{}, some_zero{}, some_other{};
      for (Index row = 0; row < rows; ++row) {
        const Vec<T> term = load<T>(terms + row * kRun + i);
        open = term != hidden ? bit : open;
        some_zero = term == 0 ? bit : some_zero, some_other = term == 0 ? some_other : bit;
      }
      found[0] |= open, found[1] |= is_mask() ? some_zero : some_other;
    }
    sum_across<Bits<T>, 2>(found);
    return {static_cast<std::uint32_t>(found[0][0]), ~static_cast<std::uint32_t>(found[0][1])};
  }

  // The usual mask needs no widening: the least and the greatest of each column stand for it.
  static void summarize_bytes(const Strided& block, Index rows, Index keys, KeyWord* words) {
    using Bytes = Vec<std::uint8_t>;
    char lows[kPart], highs[kPart];
    const Index last = (keys - 1) / kWord * kWord;
    std::memset(lows + last, 0, kWord), std::memset(highs + last, 0, kWord);
    const auto take = [&](Index key, auto read_row) __attribute__((always_inline)) {
      Bytes least = ~Bytes{}, greatest{};
      const char* source = block.data + key;
      for (Index row = 0; row < rows; ++row, source += block.row_stride) {
        const Bytes bytes = read_row(source);
        least = bytes < least ? bytes : least, greatest = bytes > greatest ? bytes : greatest;
      }
      write(lows + key, least), write(highs + key, greatest);
    };
    Index key = 0;
    for (; key + kVectorBytes <= keys; key += kVectorBytes)
      take(key, [](const char* source) { return read<Bytes>(source); });
    if (const Index left = keys - key)
      take(key, [=](const char* source) { return (Bytes)load_bytes(source, left); });
    for (key = 0; key < keys; key += kWord)
      *words++ = {nonzero_bytes(highs + key), nonzero_bytes(lows + key)};
  }

  const Attention& a_;
  const Operand& operand_;
  const Terms<T> terms_;
  // The table has a row of words for each strip of each matrix.
  Index rows_, strips_, words_, parts_;
  KeyWord* table_ = nullptr;
  Axes numbers_, matrices_;  // from a batch to its matrix's number, and from that to its place
  KeyWord small_[kSmallTable];
};

}  // namespace
}  // namespace xplinear
