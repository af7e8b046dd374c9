// Quantized weights for the native test. The reference takes levels and scales from the formats'
// own blocks, which the Python tests check against the gguf package, and shares nothing else.
#pragma once

#include "formats/quantized/piece.hpp"
#include "native_arrays.hpp"
#include "runtime/sorting.hpp"

namespace {

double from_half(const std::uint8_t* bytes) {
  const int bits = bytes[0] | bytes[1] << 8, exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double finite =
      std::ldexp(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

// Random bytes in a format. If they are `tame`, their scales are from 1/16 to 1 in size.
class QuantizedWeights {
 public:
  QuantizedFormat format;
  const Index m, n;

  QuantizedWeights(const QuantizedKind& kind, Index outputs, Index inputs, bool tame)
      : format(any_format(kind, inputs)),
        m(outputs),
        n(inputs),
        packed_(Type::i8, {packed_bytes(format.layout, m, n)}),
        parts_(new_parts(generator() % 4 == 0)) {
    for (const auto& part : parts_) tame ? part->fill() : part->fill_with_any_bytes();
    if (kind.layout.is_rotated) shorten_scales();
    for (Index output = 0; output < m; ++output)
      for (Index k = 0; k < n; k += kChunk)
        read_chunk(output, k, tame && !has_part_of_scales(kind));
    const Index cut = generator() % (m + 1);
    pack_quantized(format, transfer(parts_, cut, m), {3, nullptr, nullptr});
    pack_quantized(format, transfer(parts_, 0, cut), {1, nullptr, nullptr});
  }

  PackedMatrix matrix() const { return {packed_.view.data, &format.layout, {}, m, n}; }
  // Random bytes give weights to a rotated block's padding too, which the rounding of X reaches.
  Index width() const { return format.layout.is_rotated ? round_up(n, kRotated) : n; }
  float at(Index output, Index k) const { return weights_[output * width() + k]; }

  bool unpacks_to_its_parts() const {
    const Parts again = new_parts(false);
    unpack_quantized(format, transfer(again, 0, m), {2, nullptr, nullptr});
    for (std::size_t i = 0; i < again.size(); ++i)
      for (Index output = 0; output < m; ++output)
        for (Index item = 0; item < again[i]->view.shape.length[1]; ++item)
          if (std::memcmp(item_of(*again[i], output, item), item_of(*parts_[i], output, item),
                          i ? 4 : 1))
            return false;
    return true;
  }

 private:
  using Parts = std::vector<std::unique_ptr<Array>>;

  static QuantizedFormat any_format(const QuantizedKind& kind, Index n) {
    AffineParameters given{};
    if (is_affine(kind))
      given = {one_of<Index>({16, 32, 48, 128, 512, larger(n, 1)}), one_of({0, 8, 15, -3, -128}),
               one_of({0, 1})};
    QuantizedFormat format;
    if (!resolve(kind, given, n, format)) std::abort();
    return format;
  }

  static char* item_of(const Array& part, Index row, Index item) {
    return part.view.data + row * part.view.stride[0] + item * part.view.stride[1];
  }

  Parts new_parts(bool transposed) const {
    const QuantizedKind& kind = *format.kind;
    Parts parts;
    for (int i = 0; i < (has_part_of_scales(kind) ? 2 + format.layout.has_offsets : 1); ++i) {
      const Index items =
          i ? ceil_div(n, format.group) : ceil_div(n, kind.block_inputs) * kind.block_bytes;
      parts.push_back(std::make_unique<Array>(i ? Type::f32 : Type::i8,
                                              std::vector<Index>{m, items}, transposed));
    }
    return parts;
  }

  Transfer transfer(const Parts& parts, Index first, Index end) const {
    Transfer transfer{packed_.view.data, m, n, first, end - first, {}};
    for (std::size_t i = 0; i < parts.size(); ++i)
      transfer.parts[i] = {item_of(*parts[i], first, 0), parts[i]->view.stride[0],
                           parts[i]->view.stride[1]};
    return transfer;
  }

  void tame_scales(Piece& piece) const {
    const auto tame = [](std::uint8_t& high_byte) { high_byte = (high_byte & 0x8f) | 0x30; };
    for (int i = 0; i < 2; ++i) {
      tame(piece.outer[i][1]);
      for (int span = 0; span < 8; ++span) {
        if (format.layout.scaling == Scaling::half) tame(piece.factors[i][2 * span + 1]);
        if (format.layout.scaling == Scaling::exponent)
          piece.factors[i][span] = 124 + generator() % 4;
      }
    }
  }

  // To the 11 bits under which rotating is exact, and to a size at which it cannot overflow.
  void shorten_scales() const {
    for (Index output = 0; output < m; ++output)
      for (Index run = 0; run < ceil_div(n, kChunk); ++run) {
        char* scale = item_of(*parts_[1], output, run);
        const auto bits = read<std::uint32_t>(scale);
        write(scale, bits & (std::isfinite(read<float>(scale)) ? 0xbfffe000 : 0x3f000000));
      }
  }

  // By the transform's matrix, whose entries' signs are the parities of row & column.
  static float rotated_back(const Piece& piece, Index k) {
    const int first = k / 64 * 64, i = k % 64;
    int sum = 0;
    for (int j = 0; j < 64; ++j)
      sum += (__builtin_parity(i & j) ? -1 : 1) * (piece.levels[first + j] - 128);
    return __builtin_parity(i % 8 & i / 8) ? -sum : sum;
  }

  // The scale, or if i is 1 the offset, of input k.
  double factor(const Piece& piece, int i, Index output, Index k) const {
    const Quantization& q = format.layout;
    const Index span = k % kChunk / q.span;
    if (i && !q.has_offsets) return 0;
    if (q.scaling == Scaling::single) return parts_[1 + i]->at({output, k / format.group});
    if (q.scaling == Scaling::half) return from_half(piece.factors[i] + 2 * span);
    if (q.scaling == Scaling::exponent) return std::ldexp(1, piece.factors[i][span] - 128);
    return (i ? -1 : 1) * from_half(piece.outer[i]) *
           static_cast<std::int8_t>(piece.factors[i][span]);
  }

  void read_chunk(Index output, Index k, bool tame) {
    const QuantizedKind& kind = *format.kind;
    const Index inputs = smaller(kChunk, width() - k), blocks = ceil_div(inputs, kind.block_inputs);
    const Index first = k / kind.block_inputs * kind.block_bytes;
    std::vector<std::uint8_t> raw(blocks * kind.block_bytes);
    for (std::size_t i = 0; i < raw.size(); ++i) raw[i] = *item_of(*parts_[0], output, first + i);
    Piece piece{};
    kind.pack(raw.data(), blocks, piece);
    if (tame) {
      tame_scales(piece);
      Piece copy = piece;
      raw.assign(raw.size(), 0);
      kind.unpack(raw.data(), blocks, copy);
      for (std::size_t i = 0; i < raw.size(); ++i) *item_of(*parts_[0], output, first + i) = raw[i];
    }
    const Quantization& q = format.layout;
    for (Index i = 0; i < inputs; ++i) {
      const float level = q.is_rotated
                              ? rotated_back(piece, i)
                              : (q.table ? q.table[piece.levels[i]] : piece.levels[i]) - q.zero;
      weights_.push_back(
          std::fmaf(level, factor(piece, 0, output, k + i), factor(piece, 1, output, k + i)));
    }
  }

  const Array packed_;
  const Parts parts_;
  std::vector<float> weights_;
};

bool rows_are_right(const Kernels& kernels, const QuantizedWeights& w) {
  std::vector<Index> indices(one_of({1, 5, 140}));
  Index next = 0;
  for (Index& index : indices)
    index = next = generator() % 8 ? (next + 1) % w.m : generator() % w.m;
  const Index rows = indices.size();
  const Array y(one_of({Type::f32, Type::f64}), {rows, w.n});
  const std::vector<Index> order = sorted_positions(indices, w.m);
  const Lookup call{w.matrix(), rows, indices.data(), order.data(), {y.view.data, y.view.type}};
  if (!runs_alike(kernels.look_up, call, y, "lookup")) return false;
  for (Index i = 0; i < rows * w.n; ++i) {
    const double got = y.at({i / w.n, i % w.n}), wanted = w.at(indices[i / w.n], i % w.n);
    if (got != wanted && !(std::isnan(got) && std::isnan(wanted))) return false;
  }
  return true;
}

enum class Arithmetic { floats, integers, doubles, transposed };

bool quantized_is_right(const InstructionSet& set, const QuantizedKind& kind, Arithmetic arithmetic,
                        Index rows, bool tame) {
  const Index length = one_of({1, 17, 32, 96, 256, 300, 544, rows < 6 ? 1056 : 64});
  const QuantizedWeights w(kind, one_of({1, 7, 32, 45, 70, 140}),
                           kind.block_inputs > kRotated ? round_up(length, kChunk) : length, tame);
  if (!w.unpacks_to_its_parts() || !rows_are_right(*set.kernels, w)) return false;

  Product call;
  call.is_transposed = arithmetic == Arithmetic::transposed;
  const bool rounds = arithmetic == Arithmetic::integers;
  const Index n = call.is_transposed ? w.m : w.n, m = call.is_transposed ? w.n : w.m;
  Array x(floating_type(false), {rows, n}, generator() % 4 == 0),
      b(Type::f32, {one_of<Index>({1, rows}), m});
  const Array y(arithmetic == Arithmetic::doubles ? Type::f64 : Type::f32, {rows, m});
  call.packed = w.matrix().data, call.format = {}, call.quantization = &w.format.layout;
  call.activation = {}, call.pairs = false;
  call.integer_tiles = rounds ? set.integer_tiles : nullptr;
  const bool streams = arithmetic == Arithmetic::floats && rows <= 4 &&
                       (kind.layout.is_rotated ? m >= 32 : n % 32 == 0);
  const char* path = m <= 16 ? nullptr : rounds ? "integer" : streams ? "levels" : "staged";
  if (!describe_inputs(x.fill().view, b.fill().view, y.view, 0, call)) return false;
  // Any bytes give NaNs, whose bits may depend on the tile.
  if (!tame) return set.kernels->multiply(call, {2, nullptr, nullptr}).status == Status::done;
  if (!runs_alike(set.kernels->multiply, call, y, path)) return false;

  std::vector<double> inputs(n);
  for (Index row = 0; row < rows; ++row) {
    double input_squares = 0;
    for (Index k = 0; k < n; ++k)
      inputs[k] = x.at({row, k}), input_squares += inputs[k] * inputs[k];
    for (Index column = 0; column < m; ++column) {
      double sum = b.at({row, column}), magnitude = 0, squares = 0;
      for (Index k = 0; k < n; ++k) {
        const double weight = call.is_transposed ? w.at(k, column) : w.at(column, k);
        sum += inputs[k] * weight, magnitude += std::fabs(inputs[k] * weight),
            squares += weight * weight;
      }
      const bool rotates = kind.layout.is_rotated && !call.is_transposed;
      for (Index k = n; rotates && k < w.width(); ++k) squares += std::pow(w.at(column, k), 2);
      // A rotated row meets the padding's weights too, in terms that cancel.
      if (rotates && n < kRotated && !rounds) magnitude = std::sqrt(input_squares * squares);
      // Inputs below 1 are rounded by at most 1/127, and independently: this is 7 deviations.
      // Rotated, they are near normal, and the largest is about twice as large.
      const double steps = kind.layout.is_rotated ? 8 : 4;
      const double got = y.at({row, column}), allowed = rounds * steps * std::sqrt(squares) / 127;
      if (!is_close(got, sum, magnitude, y.view.type) && !(std::fabs(got - sum) <= allowed))
        return false;
    }
  }
  return true;
}

// Consecutive numbers give every kind with every count of rows that has a tile of its own.
bool quantized_case_is_right(const InstructionSet& set, int number) {
  constexpr Index kRows[] = {1, 2, 4, 3, 17, 50};
  constexpr Arithmetic kCovered[] = {Arithmetic::integers, Arithmetic::floats};
  const QuantizedKind& kind = kQuantizedKinds[number % kQuantizedKindCount];
  number /= kQuantizedKindCount;
  if (number < 12)
    return quantized_is_right(set, kind, kCovered[number / 6], kRows[number % 6], true);
  return quantized_is_right(set, kind, static_cast<Arithmetic>(generator() % 4),
                            1 + generator() % 20, number % 2);
}

constexpr int kCoveringQuantizedCases = 12 * kQuantizedKindCount;

}  // namespace
