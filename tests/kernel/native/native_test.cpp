// The kernel without Python, for emulators and sanitizers: random calls against plain loops, with
// every operand against a guard page, after every path with every format and activation.
// Usage: native_test [random cases].
#include <atomic>
#include <string>
#include <thread>

#include "native_arrays.hpp"
#include "native_pool.hpp"
#include "native_quantized.hpp"

namespace {

std::atomic<int> passed{0}, failed{0};

using Function = double (*)(double);

double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

Function reference_for(const Kernels& kernels, ActivationCode activation) {
  const std::string name = kernels.activations[static_cast<int>(activation)].name;
  if (name == "identity") return [](double z) { return z; };
  if (name == "relu") return [](double z) { return std::fmax(z, 0); };
  if (name == "gelu") return [](double z) { return z * std::erfc(-z / std::sqrt(2.0)) / 2; };
  if (name == "gelu_tanh")
    return [](double z) {
      return z * (1 + std::tanh(std::sqrt(2 / std::acos(-1.0)) * (z + 0.044715 * z * z * z))) / 2;
    };
  if (name == "silu") return [](double z) { return z * sigmoid(z); };
  if (name == "sigmoid") return sigmoid;
  if (name == "tanh") return [](double z) { return std::tanh(z); };
  if (name == "relu2") return [](double z) { return z > 0 ? z * z : 0; };
  if (name == "quick_gelu") return [](double z) { return z * sigmoid(1.702 * z); };
  if (name == "leaky_relu") return [](double z) { return std::fmax(z, 0.01 * z); };
  if (name == "softplus")
    return [](double z) { return std::fmax(z, 0) + std::log1p(std::exp(-std::fabs(z))); };
  std::printf("The activation %s has no reference.\n", name.c_str());
  std::exit(1);
}

// Random weights in a format: their parts, and those packed in two pieces.
class PackedWeights {
 public:
  PackedWeights(const FormatInfo& format, Index m, Index n)
      : format_(format),
        name_(format.name),
        m_(m),
        n_(n),
        packed_(Type::i8, {packed_bytes(format, m, n)}) {
    for (int i = 0; i < format.part_count; ++i) {
      parts_.push_back(new_part(i, generator() % 4 == 0));
      parts_[i]->fill();
    }
    const Index cut = generator() % (m + 1);
    format.pack(format, transfer(parts_, cut, m));
    format.pack(format, transfer(parts_, 0, cut));
  }

  const char* data() const { return packed_.view.data; }

  double at(Index output, Index k) const {
    if (name_ == "int8")
      return static_cast<float>(parts_[0]->at({output, k}) * parts_[1]->at({output, k / 32}));
    return parts_[0]->at({output, k});
  }

  bool unpacks_to_its_parts() const {
    Parts again;
    for (int i = 0; i < format_.part_count; ++i) again.push_back(new_part(i, false));
    const Index cut = generator() % (m_ + 1);
    format_.unpack(format_, transfer(again, 0, cut));
    format_.unpack(format_, transfer(again, cut, m_));
    for (int i = 0; i < format_.part_count; ++i)
      for (Index output = 0; output < m_; ++output)
        for (Index item = 0; item < again[i]->view.shape.length[1]; ++item)
          if (again[i]->at({output, item}) != parts_[i]->at({output, item})) return false;
    return true;
  }

 private:
  using Parts = std::vector<std::unique_ptr<Array>>;

  Type type_of_part(int part) const {
    if (name_ == "int8") return part == 0 ? Type::i8 : Type::f32;
    for (const Type type : kFloatingTypes)
      if (name_ == kTypes[static_cast<int>(type)].name) return type;
    std::printf("The format %s has no reference.\n", format_.name);
    std::exit(1);
  }

  std::unique_ptr<Array> new_part(int part, bool transposed) const {
    const std::vector<Index> shape{m_, items_in_row(format_.parts[part], n_)};
    return std::make_unique<Array>(type_of_part(part), shape, transposed);
  }

  Transfer transfer(const Parts& parts, Index first, Index end) const {
    Transfer transfer{packed_.view.data, m_, n_, first, end - first, {}};
    for (int i = 0; i < format_.part_count; ++i) {
      const View& view = parts[i]->view;
      transfer.parts[i] = {view.data + first * view.stride[0], view.stride[0], view.stride[1]};
    }
    return transfer;
  }

  const FormatInfo& format_;
  const std::string name_;
  const Index m_, n_;
  const Array packed_;
  Parts parts_;
};

struct ProductCase {
  Index batches, rows, n, m;
  const FormatInfo* format;  // null for weights that are not packed, which the next two describe
  Type w_type;
  bool is_in_out, in_double;
  ActivationCode activation;
  const char* path;  // null for any
};

bool product_is_right(const Kernels& kernels, const ProductCase& c) {
  const Index batches = c.batches, rows = c.rows, n = c.n, m = c.m;
  Array x(floating_type(c.in_double), {batches, rows, n}, generator() % 4 == 0);
  Array w(c.w_type, {c.format ? 0 : batches, m, n}, c.is_in_out);
  const auto packed = c.format ? std::make_unique<PackedWeights>(*c.format, m, n) : nullptr;
  Array b(floating_type(c.in_double), {1, one_of<Index>({1, 1, rows}), one_of<Index>({1, m, m})});
  const Array y(c.in_double ? Type::f64 : floating_type(false), {batches, rows, m});
  const bool has_bias = generator() % 4;
  const View bias = has_bias ? b.fill().view : View{};

  Product call;
  call.activation = c.activation;
  call.pairs = !packed && x.view.type == Type::bf16 && c.w_type == Type::bf16 &&
               kMachine.multiplies_bfloat16;
  if (packed) {
    call.packed = packed->data(), call.format = static_cast<FormatCode>(c.format - kernels.formats);
    if (!packed->unpacks_to_its_parts() || !describe_inputs(x.fill().view, bias, y.view, 0, call))
      return false;
  } else if (!describe(x.fill().view, w.fill().view, bias, y.view, 1, call)) {
    return false;
  }
  if (!runs_alike(kernels.multiply, call, y, c.path)) return false;

  const Function activated = reference_for(kernels, c.activation);
  std::vector<double> inputs(rows * n), weights(n);
  for (Index batch = 0; batch < batches; ++batch) {
    for (Index i = 0; i < rows * n; ++i) inputs[i] = x.at({batch, i / n, i % n});
    for (Index column = 0; column < m; ++column) {
      for (Index k = 0; k < n; ++k)
        weights[k] = packed ? packed->at(column, k) : w.at({batch, column, k});
      for (Index row = 0; row < rows; ++row) {
        double sum = has_bias ? b.at({0, row, column}) : 0, magnitude = 0;
        for (Index k = 0; k < n; ++k) {
          const double term = inputs[row * n + k] * weights[k];
          sum += term, magnitude += std::fabs(term);
        }
        // The steep slope of relu2 magnifies the error of the sum.
        magnitude *= std::fmax(1, (activated(sum + 0.5) - activated(sum - 0.5)) / 2);
        if (!is_close(y.at({batch, row, column}), activated(sum), magnitude, y.view.type))
          return false;
      }
    }
  }
  return true;
}

ActivationCode any_activation(const Kernels& kernels) {
  return static_cast<ActivationCode>(generator() % kernels.activation_count);
}

bool random_product_is_right(const Kernels& kernels) {
  ProductCase c{};
  if (generator() % 3 == 0) c.format = kernels.formats + generator() % kernels.format_count;
  c.in_double = generator() % 5 == 0;
  c.batches = c.format ? 1 : one_of({1, 1, 1, 3});
  c.rows = one_of({1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 25, 49, 101, 200});
  c.n =
      one_of({0, 1, 3, 16, 33, 64, 127, 129, 300, c.rows < 30 ? 1100 : 20, c.rows < 10 ? 8500 : 7});
  c.m = one_of({1, 2, 5, 16, 17, 40, 63, 64, 65, 130, c.rows < 30 ? 333 : 96});
  c.w_type = floating_type(c.in_double), c.is_in_out = generator() % 2;
  c.activation = any_activation(kernels);
  return product_is_right(kernels, c);
}

// A case for each path, kind of weights and activation. If retuning moves a shape to another
// path, choose a new shape.
std::vector<ProductCase> covering_cases(const Kernels& kernels) {
  std::vector<ProductCase> cases;
  for (int code = 0; code < kernels.activation_count; ++code) {
    const auto activation = static_cast<ActivationCode>(code);
    for (const Type type : kFloatingTypes) {
      const bool wide = type == Type::f64;
      cases.push_back({1, 3, 150, 21, nullptr, type, false, wide, activation, "dot"});
      cases.push_back({1, 9, 150, 2, nullptr, type, false, wide, activation, "narrow"});
      cases.push_back({1, 3, 37, 70, nullptr, type, true, wide, activation, "in_place"});
      if (size_of(type) >= 4)
        cases.push_back(
            {2, 1 + code % 4, 1 + code, 70, nullptr, type, false, wide, activation, "short"});
      cases.push_back({1, 40, 37, 70, nullptr, type, true, wide, activation, "staged"});
    }
    for (int i = 0; i < kernels.format_count; ++i) {
      const FormatInfo* format = kernels.formats + i;
      const bool wide = format->parts[0].item_bytes == 8;
      cases.push_back({1, 3, 70, 70, format, {}, false, wide, activation, "streamed"});
      cases.push_back({1, 3, 70, 70, format, {}, false, !wide, activation, "staged"});
      if (format->parts[0].item_bytes < 4)
        cases.push_back({1, 130, 37, 21, format, {}, false, false, activation, "staged"});
    }
  }
  return cases;
}

bool elementwise_is_right(const Kernels& kernels) {
  const Index rows = one_of({1, 3, 70}), columns = one_of({1, 7, 16, 100, 2100});
  const Type type = floating_type(true);
  Array z(type, {rows, columns}, generator() % 2), other(type, {one_of<Index>({1, rows}), columns});
  const Array y(type, {rows, columns});
  Elementwise call;
  call.activation = any_activation(kernels), call.gradient = generator() % 2;
  const Function activated = reference_for(kernels, call.activation);
  if (!describe(z.fill().view, other.fill().view, y.view, call) ||
      !runs_alike(kernels.map, call, y))
    return false;
  for (Index i = 0; i < rows * columns; ++i) {
    const double first = z.at({i / columns, i % columns}),
                 second = other.at({i / columns, i % columns});
    const double step = 1e-5;  // of a central difference, which is good to 1e-10
    const double slope = (activated(first + step) - activated(first - step)) / (2 * step);
    const double wanted = call.gradient ? second * slope : activated(first + second);
    const double magnitude = call.gradient && type == Type::f64 ? 1e5 : 0;
    if (!is_close(y.at({i / columns, i % columns}), wanted, magnitude, type)) return false;
  }
  return true;
}

// Runs of keys that are all seen or all hidden, which change now and then from query to query.
void fill_with_rectangles(const View& mask) {
  const Index height = one_of({1, 32, 45}), width = one_of({7, 64, 150, 500});
  const Index* n = mask.shape.length;
  for (Index head = 0; head < n[0]; ++head) {
    const Index phase = generator() % 3;
    for (Index i = 0; i < n[1]; ++i)
      for (Index j = 0; j < n[2]; ++j)
        mask.data[head * mask.stride[0] + i * mask.stride[1] + j * mask.stride[2]] =
            (i / height + j / width) % 3 == phase;
  }
}

// Every option at random: forward, rounded and backward.
bool attention_is_right(const InstructionSet& set) {
  const Kernels& kernels = *set.kernels;
  const Index heads = one_of({1, 3, 5}), queries = one_of({1, 2, 6, 7, 17, 64, 70, 135});
  const Index keys = one_of({0, 1, 5, 96, 97, 270, queries < 20 ? 1600 : 9}),
              depth = one_of({1, 8, 19, 32});
  const Index value_depth = one_of({1, 16, 21, queries < 100 ? 80 : 3});
  const Index k_heads = one_of<Index>({1, heads}), v_heads = one_of<Index>({k_heads, heads});
  const bool in_double = generator() % 4 == 0, has_mask = generator() % 2,
             has_bias = generator() % 2, has_sinks = generator() % 2;
  const std::vector<Index> bias_shape{one_of<Index>({1, heads}), one_of<Index>({1, queries}),
                                      one_of<Index>({1, keys, keys})};
  Array q(floating_type(in_double), {heads, queries, depth}, generator() % 4 == 0);
  Array k(floating_type(in_double), {k_heads, keys, depth}, generator() % 4 == 0);
  Array v(floating_type(in_double), {v_heads, keys, value_depth}, generator() % 4 == 0);
  Array mask(Type::boolean, {one_of<Index>({1, heads}), one_of<Index>({1, queries}), keys},
             generator() % 4 == 0);
  Array bias(floating_type(true), bias_shape), sinks(floating_type(true), {heads, 1, 1});
  Array dy(floating_type(in_double), {heads, queries, value_depth}, generator() % 4 == 0);
  const Array y(in_double ? Type::f64 : floating_type(false), {heads, queries, value_depth});
  const Type wide = sums_type(y.view.type);
  const Array saved(wide, {heads, queries, value_depth + kSavedBesideResult});

  AttentionGradients call;
  const Index diagonal = one_of<Index>({keys, 0, keys - queries});
  const Index lowest = one_of<Index>({-queries, -queries, diagonal - 40, diagonal - 900, diagonal});
  call.scale = 0.75, call.softcap = one_of({0.0, 1.5});
  call.lowest = lowest, call.highest = diagonal;
  const View absent{};
  const auto views = [&](const View& kept) {
    return AttentionViews{q.view,
                          k.view,
                          v.view,
                          has_mask ? mask.view : absent,
                          has_bias ? bias.view : absent,
                          has_sinks ? sinks.view : absent,
                          kept};
  };
  for (Array* array : {&q, &k, &v, &mask, &bias, &sinks, &dy}) array->fill();
  if (generator() % 2) fill_with_rectangles(mask.view);
  const Output result{y.view.data, y.view.type};
  const char* path = queries <= 6 ? "few_queries" : "many_queries";
  if (!describe(views(absent), y.view, result, call) ||
      !runs_alike<Attention>(kernels.attend, call, y, path))
    return false;

  const Array rounded_y(y.view.type, {heads, queries, value_depth});
  Attention rounded = call;
  rounded.y.data = rounded_y.view.data, rounded.integer_tiles = set.integer_tiles;
  const bool rounds = set.integer_tiles->attention && !in_double && smaller(queries, keys) >= 16 &&
                      smaller(depth, value_depth) >= 8;
  if (!runs_alike(kernels.attend, rounded, rounded_y, rounds ? "rounded" : path)) return false;

  const Array other_y(y.view.type, {heads, queries, value_depth});
  if (!describe(views(saved.view), y.view, {other_y.view.data, result.type}, call)) return false;
  kernels.attend(call, {2, nullptr, nullptr});
  // Of q, k, v, the bias and the sinks: on one thread, and on several.
  const std::vector<Index> shapes[] = {{heads, queries, depth},
                                       {k_heads, keys, depth},
                                       {v_heads, keys, value_depth},
                                       bias_shape,
                                       {heads, queries, 1}};
  std::unique_ptr<Array> found[2][5];
  for (auto& d : found) {
    for (int i = 0; i < 5; ++i) (d[i] = std::make_unique<Array>(wide, shapes[i]))->fill();
    const GradientViews gradients{d[0]->view, d[1]->view, d[2]->view,
                                  has_bias && keys ? d[3]->view : absent,
                                  has_sinks ? d[4]->view : absent};
    if (!describe(views(saved.view), dy.view, gradients, call)) return false;
    const Outcome outcome = kernels.attend_backward(call, {&d == found ? 1 : 3, nullptr, nullptr});
    if (outcome.status != Status::done) return false;
  }

  struct Sum {
    double value, magnitude;
  };
  std::vector<Sum> wanted[5];
  for (int i = 0; i < 5; ++i) wanted[i].resize(shapes[i][0] * shapes[i][1] * shapes[i][2]);
  const auto add = [&](int i, Index head, Index row, Index column, double term, double magnitude) {
    const std::vector<Index>& n = shapes[i];
    Sum& sum = wanted[i][(head % n[0] * n[1] + row % n[1]) * n[2] + column % n[2]];
    sum.value += term, sum.magnitude += magnitude;
  };
  for (Index head = 0; head < heads; ++head) {
    for (Index i = 0; i < queries; ++i) {
      std::vector<double> sums(value_depth), weights(keys), slopes(keys, 1), pulls(keys);
      const double sink = has_sinks ? std::exp(sinks.at({head, 0, 0})) : 0;
      double total = sink, mean_pull = 0;
      for (Index j = larger(i + lowest, 0); j < keys && j <= i + diagonal; ++j) {
        if (has_mask && !mask.at({head, i, j})) continue;
        double score = 0;
        for (Index d = 0; d < depth; ++d)
          score += call.scale * q.at({head, i, d}) * k.at({head, j, d});
        if (call.softcap > 0) {
          const double fraction = std::tanh(score / call.softcap);
          score = call.softcap * fraction, slopes[j] = 1 - fraction * fraction;
        }
        total += weights[j] = std::exp(score + (has_bias ? bias.at({head, i, j}) : 0));
        for (Index e = 0; e < value_depth; ++e) {
          const double value = v.at({head, j, e});
          sums[e] += weights[j] * value, pulls[j] += dy.at({head, i, e}) * value;
        }
        mean_pull += weights[j] * pulls[j];
      }
      total = total ? total : 1, mean_pull /= total;
      for (Index e = 0; e < value_depth; ++e)
        if (!is_close(y.at({head, i, e}), sums[e] / total, 1, y.view.type) ||
            !is_close(rounded_y.at({head, i, e}), sums[e] / total, rounds ? 2e3 : 1, y.view.type))
          return false;
      add(4, head, i, 0, -sink / total * mean_pull, 1);
      for (Index j = 0; j < keys; ++j) {
        if (!weights[j]) continue;
        const double p = weights[j] / total, ds = p * (pulls[j] - mean_pull);
        const double product = ds * slopes[j] * call.scale;
        add(3, head, i, j, ds, p);
        for (Index e = 0; e < value_depth; ++e) add(2, head, j, e, p * dy.at({head, i, e}), p);
        for (Index d = 0; d < depth; ++d) {
          add(0, head, i, d, product * k.at({head, j, d}), p);
          add(1, head, j, d, product * q.at({head, i, d}), p);
        }
      }
    }
  }
  for (int i = 0; i < 5; ++i) {
    if ((i == 3 && !(has_bias && keys)) || (i == 4 && !has_sinks)) continue;
    if (!found[0][i]->has_the_bits_of(*found[1][i])) return false;
    const Index rows = shapes[i][1], columns = shapes[i][2];
    for (Index n = 0; n < static_cast<Index>(wanted[i].size()); ++n) {
      const double got = found[0][i]->at({n / columns / rows, n / columns % rows, n % columns});
      if (!is_close(got, wanted[i][n].value, wanted[i][n].magnitude, wide)) return false;
    }
  }
  return true;
}

void record(bool right, InstructionSet set, const char* kind, int seed) {
  ++(right ? passed : failed);
  if (!right) std::printf("%s: %s case %d FAILED\n", set.name, kind, seed);
}

void run_case(InstructionSet set, int seed) {
  generator.seed(seed);
  const bool is_right = seed % 8 == 0  ? elementwise_is_right(*set.kernels)
                        : seed % 8 < 3 ? attention_is_right(set)
                                       : random_product_is_right(*set.kernels);
  record(is_right, set, "random", seed);
}

}  // namespace

int main(int count, char** arguments) {
  const int cases = count > 1 ? std::atoi(arguments[1]) : 2000;
  for (const bool right : {callers_share_the_workers(), threads_fill_near_cores_first(),
                           every_task_runs_once(1, 150, 30), every_task_runs_once(5, 24, 60)}) {
    ++(right ? passed : failed);
    if (!right) std::printf("pool: case %d FAILED\n", passed + failed);
  }
  for (const InstructionSet& set : kInstructionSets) {
    if (!set.is_usable()) continue;
    std::printf("%s\n", set.name);
    for (int number = 0; number < kCoveringQuantizedCases + cases / 4; ++number) {
      generator.seed(number);
      record(quantized_case_is_right(set, number), set, "quantized", number);
    }
    for (int seed = 0; set.integer_tiles->attention && seed < cases / 8; ++seed) {
      generator.seed(seed);
      record(attention_is_right(set), set, "attention", seed);
    }
    // A set that only adds integer tiles shares all else with the next.
    if (&set + 1 < std::end(kInstructionSets) && (&set)[1].kernels == set.kernels) continue;
    int number = 0;
    for (const ProductCase& c : covering_cases(*set.kernels)) {
      generator.seed(++number);
      record(product_is_right(*set.kernels, c), set, "covering", number);
    }
    for (int seed = 0; seed < cases / 2; ++seed) run_case(set, seed);
    // The rest from several threads at once, which contend for the pool.
    std::atomic<int> next{cases / 2};
    std::thread callers[3];
    for (std::thread& caller : callers)
      caller = std::thread([&] {
        for (int seed; (seed = next++) < cases;) run_case(set, seed);
      });
    for (std::thread& caller : callers) caller.join();
  }
  std::printf("%d passed, %d failed\n", passed.load(), failed.load());
  return failed > 0 || passed == 0;
}
