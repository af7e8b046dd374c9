// The kernel without Python, for emulators and sanitizers: random calls against plain loops, with
// every operand against a guard page. Usage: native_test [cases].
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "cpu.hpp"
#include "views.hpp"

using namespace xplinear;

namespace {

thread_local std::mt19937 generator;
std::atomic<int> passed{0}, failed{0};

template <class Value>
Value one_of(std::initializer_list<Value> values) {
  return values.begin()[generator() % values.size()];
}

Type floating_type(bool in_double) {
  return in_double && generator() % 2 ? Type::f64
                                      : one_of({Type::f32, Type::f32, Type::f16, Type::bf16});
}

// An array that ends, or else starts, at an inaccessible page.
class Array {
 public:
  View view{};

  Array(Type type, std::vector<Index> shape, bool transposed = false) {
    view.type = type;
    view.shape.ndim = static_cast<int>(shape.size());
    bytes_ = size_of(type);
    for (int i = view.shape.ndim - 1; i >= 0; --i) {
      const int last = view.shape.ndim - 1;
      const int axis = transposed && i >= last - 1 ? 2 * last - 1 - i : i;
      view.shape.length[axis] = shape[axis], view.stride[axis] = bytes_;
      bytes_ *= shape[axis];
    }
    const Index page = sysconf(_SC_PAGESIZE), inner = round_up(bytes_, page);
    mapped_ = inner + 2 * page;
    memory_ =
        static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(memory_ + page, inner, PROT_READ | PROT_WRITE);
    view.data = memory_ + page + (generator() % 4 ? inner - bytes_ : 0);
  }
  Array(const Array&) = delete;
  ~Array() { munmap(memory_, mapped_); }

  // Random signs and fractions with magnitudes from 1/16 to 1, in any of the types.
  Array& fill() {
    for (char* p = view.data; p < view.data + bytes_; p += size_of(view.type)) {
      const std::uint32_t bits = generator(), sign = bits >> 31, exponent = bits >> 29 & 3;
      const std::uint32_t single = sign << 31 | (123 + exponent) << 23 | (bits & 0x7fffff);
      float value;
      std::memcpy(&value, &single, 4);
      const double wide = value;
      const std::uint16_t half = sign << 15 | (11 + exponent) << 10 | (bits & 0x3ff);
      const std::uint16_t brain = single >> 16;
      const std::uint8_t byte = bits, flag = exponent > 0;
      const void* const sources[] = {&value, &wide, &half, &brain, &byte, &flag};
      std::memcpy(p, sources[static_cast<int>(view.type)], size_of(view.type));
    }
    return *this;
  }

  double at(std::initializer_list<Index> index) const {
    const char* p = view.data;
    for (int axis = 0; axis < view.shape.ndim; ++axis)
      if (view.shape.length[axis] > 1) p += index.begin()[axis] * view.stride[axis];
    std::uint64_t bits = 0;
    std::memcpy(&bits, p, size_of(view.type));
    if (view.type == Type::f16) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      const double magnitude =
          std::ldexp(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
      return bits >> 15 ? -magnitude : magnitude;
    }
    if (size_of(view.type) == 1) return static_cast<std::int8_t>(bits);
    if (view.type == Type::bf16) bits <<= 16;
    float single;
    double wide;
    std::memcpy(&single, &bits, 4), std::memcpy(&wide, &bits, 8);
    return view.type == Type::f64 ? wide : single;
  }

  bool has_the_bits_of(const Array& other) const {
    return std::memcmp(view.data, other.view.data, bytes_) == 0;
  }

 private:
  char* memory_;
  Index bytes_, mapped_;
};

double activated(double z, Activation activation) {
  const double sigmoid = 1 / (1 + std::exp(-z));
  const double inner = std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z);
  const double values[] = {z,
                           std::fmax(z, 0),
                           z * std::erfc(-z / std::sqrt(2.0)) / 2,
                           z * (1 + std::tanh(inner)) / 2,
                           z * sigmoid,
                           sigmoid,
                           std::tanh(z)};
  return values[static_cast<int>(activation)];
}

// `magnitude` bounds the terms that were summed.
bool is_close(double got, double wanted, double magnitude, Type type) {
  const double roundings[] = {0x1p-24, 0x1p-53, 0x1p-11, 0x1p-8};
  const double summing = 16 * roundings[type == Type::f64] * (1 + magnitude);
  return std::fabs(got - wanted) <= summing + roundings[static_cast<int>(type)] * std::fabs(wanted);
}

// Runs a call on one thread and on several, and wants the same bits.
template <class Call>
bool runs_alike(Status (*kernel)(const Call&, const Control&), Call call, const Array& y) {
  const Array again(y.view.type, {product_of(y.view.shape, 0, y.view.shape.ndim)});
  if (kernel(call, {1, nullptr, nullptr}) != Status::done) return false;
  call.y.data = again.view.data;
  return kernel(call, {one_of({2, 3, 5}), nullptr, nullptr}) == Status::done &&
         y.has_the_bits_of(again);
}

bool product_is_right(const Kernels& kernels) {
  const bool packed = generator() % 3 == 0, in_double = generator() % 5 == 0;
  const Index batches = packed ? 1 : one_of({1, 1, 1, 3});
  const Index rows = one_of({1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 25, 49, 101, 200});
  const Index n =
      one_of({0, 1, 3, 16, 33, 64, 127, 129, 300, rows < 30 ? 1100 : 20, rows < 10 ? 8500 : 7});
  const Index m = one_of({1, 2, 5, 16, 17, 40, 63, 64, 65, 130, rows < 30 ? 333 : 96});
  const Type w_type = packed && generator() % 3 == 0 ? Type::i8 : floating_type(in_double);
  const Index groups = ceil_div(n, kGroup);
  Array x(floating_type(in_double), {batches, rows, n}, generator() % 4 == 0);
  Array w = packed ? Array(w_type, {m * n + 64 / size_of(w_type)})
                   : Array(w_type, {batches, m, n}, generator() % 2);
  Array scales(Type::f32, {m * groups + 16});
  Array b(floating_type(in_double), {1, one_of<Index>({1, 1, rows}), one_of<Index>({1, m, m})});
  const Array y(in_double ? Type::f64 : floating_type(false), {batches, rows, m});
  const bool has_bias = generator() % 4;

  Product call;
  call.packed = packed;
  call.pairs = x.view.type == Type::bf16 && w_type == Type::bf16 && cpu_multiplies_bfloat16();
  call.scales = w_type == Type::i8 ? reinterpret_cast<float*>(scales.fill().view.data) : nullptr;
  call.activation = static_cast<Activation>(generator() % 7);
  const View bias = has_bias ? b.fill().view : View{};
  if (!describe(x.fill().view, w.fill().view, bias, y.view, packed ? 0 : 1, call)) return false;
  if (!runs_alike(kernels.multiply, call, y)) return false;

  const auto weight = [&](Index batch, Index column, Index k) -> double {
    if (!packed) return w.at({batch, column, k});
    const Index first = column - column % kPanel, width = smaller(kPanel, m - first);
    const double value = w.at({first * n + k * width + column - first});
    if (!call.scales) return value;
    return static_cast<float>(value *
                              scales.at({first * groups + k / kGroup * width + column - first}));
  };
  std::vector<double> inputs(rows * n), weights(n);
  for (Index batch = 0; batch < batches; ++batch) {
    for (Index i = 0; i < rows * n; ++i) inputs[i] = x.at({batch, i / n, i % n});
    for (Index column = 0; column < m; ++column) {
      for (Index k = 0; k < n; ++k) weights[k] = weight(batch, column, k);
      for (Index row = 0; row < rows; ++row) {
        double sum = has_bias ? b.at({0, row, column}) : 0, magnitude = 0;
        for (Index k = 0; k < n; ++k) {
          const double term = inputs[row * n + k] * weights[k];
          sum += term, magnitude += std::fabs(term);
        }
        if (!is_close(y.at({batch, row, column}), activated(sum, call.activation), magnitude,
                      y.view.type))
          return false;
      }
    }
  }
  return true;
}

bool elementwise_is_right(const Kernels& kernels) {
  const Index rows = one_of({1, 3, 70}), columns = one_of({1, 7, 16, 100, 2100});
  const Type type = floating_type(true);
  Array z(type, {rows, columns}, generator() % 2), other(type, {one_of<Index>({1, rows}), columns});
  const Array y(type, {rows, columns});
  Elementwise call;
  call.activation = static_cast<Activation>(generator() % 7), call.gradient = generator() % 2;
  if (!describe(z.fill().view, other.fill().view, y.view, call) ||
      !runs_alike(kernels.map, call, y))
    return false;
  for (Index i = 0; i < rows * columns; ++i) {
    const double first = z.at({i / columns, i % columns}),
                 second = other.at({i / columns, i % columns});
    const double step = 1e-5;  // of a central difference, which is good to 1e-10
    const double slope =
        (activated(first + step, call.activation) - activated(first - step, call.activation)) /
        (2 * step);
    const double wanted =
        call.gradient ? second * slope : activated(first + second, call.activation);
    const double magnitude = call.gradient && type == Type::f64 ? 1e5 : 0;
    if (!is_close(y.at({i / columns, i % columns}), wanted, magnitude, type)) return false;
  }
  return true;
}

bool attention_is_right(const Kernels& kernels) {
  const Index heads = one_of({1, 3}), queries = one_of({1, 2, 6, 7, 17, 64, 70});
  const Index keys = one_of({0, 1, 5, 96, 97, 270}), depth = one_of({1, 8, 19, 32});
  const Index value_depth = one_of({1, 16, 21, 80});
  const bool in_double = generator() % 4 == 0, has_mask = generator() % 2,
             has_bias = generator() % 2;
  Array q(floating_type(in_double), {heads, queries, depth}, generator() % 4 == 0);
  Array k(floating_type(in_double), {one_of<Index>({1, heads}), keys, depth}, generator() % 4 == 0);
  Array v(floating_type(in_double), {heads, keys, value_depth}, generator() % 4 == 0);
  Array mask(Type::boolean, {1, one_of<Index>({1, queries}), keys});
  Array bias(floating_type(true), {heads, queries, keys});
  const Array y(in_double ? Type::f64 : floating_type(false), {heads, queries, value_depth});
  Attention call;
  call.scale = 0.75, call.diagonal = one_of<Index>({keys, 0, keys - queries});
  if (!describe(q.fill().view, k.fill().view, v.fill().view, has_mask ? mask.fill().view : View{},
                has_bias ? bias.fill().view : View{}, y.view, call) ||
      !runs_alike(kernels.attend, call, y))
    return false;
  for (Index head = 0; head < heads; ++head) {
    for (Index i = 0; i < queries; ++i) {
      std::vector<double> sums(value_depth);
      double total = 0;
      for (Index j = 0; j < keys && j <= i + call.diagonal; ++j) {
        if (has_mask && !mask.at({0, i, j})) continue;
        double score = has_bias ? bias.at({head, i, j}) : 0;
        for (Index d = 0; d < depth; ++d)
          score += call.scale * q.at({head, i, d}) * k.at({head, j, d});
        const double weight = std::exp(score);
        total += weight;
        for (Index e = 0; e < value_depth; ++e) sums[e] += weight * v.at({head, j, e});
      }
      for (Index e = 0; e < value_depth; ++e)
        if (!is_close(y.at({head, i, e}), total ? sums[e] / total : 0, 1, y.view.type))
          return false;
    }
  }
  return true;
}

void run_case(InstructionSet set, int seed) {
  generator.seed(seed);
  const auto test = seed % 8 == 0  ? elementwise_is_right
                    : seed % 8 < 3 ? attention_is_right
                                   : product_is_right;
  const bool right = test(*set.kernels);
  ++(right ? passed : failed);
  if (!right) std::printf("%s: case %d FAILED\n", set.name, seed);
}

}  // namespace

int main(int count, char** arguments) {
  const int cases = count > 1 ? std::atoi(arguments[1]) : 2000;
  for_each_instruction_set([&](InstructionSet set) {
    std::printf("%s\n", set.name);
    for (int seed = 0; seed < cases / 2; ++seed) run_case(set, seed);
    // The rest from several threads at once, which contend for the pool.
    std::atomic<int> next{cases / 2};
    std::thread callers[3];
    for (std::thread& caller : callers)
      caller = std::thread([&] {
        for (int seed; (seed = next++) < cases;) run_case(set, seed);
      });
    for (std::thread& caller : callers) caller.join();
  });
  std::printf("%d passed, %d failed\n", passed.load(), failed.load());
  return failed > 0 || passed == 0;
}
