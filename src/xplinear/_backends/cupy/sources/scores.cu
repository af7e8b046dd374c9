// What attention's kernels share. This text follows elements.cu.

// An operand: its address, and its strides in bytes along two batch axes, heads, rows and columns.
#define OPERAND(x) const char *x, Index x##_0, Index x##_1, Index x##_h, Index x##_r, Index x##_c
#define MATRIX(x, head) (x + outer * x##_0 + inner * x##_1 + (head) * x##_h)

__device__ inline Real hidden() { return __uint_as_float(0xFF800000u); }
__device__ inline Real shift_for(Real peak) { return peak == hidden() ? Real(0) : peak; }

// For operands that are read too seldom to deserve a compilation for each type. A finite float64
// stays finite, since -inf would hide its key.
__device__ inline Real read_any(const char* at, Index type) {
  if (type == 0) return reinterpret_cast<const float32*>(at)->read();
  if (type == 1) return reinterpret_cast<const float16*>(at)->read();
  if (type == 2) return reinterpret_cast<const bfloat16*>(at)->read();
  const double x = reinterpret_cast<const float64*>(at)->read(), most = 3.4028234663852886e38;
  if (sizeof(Real) == 8 || x - x != 0) return x;
  return x > most ? most : x < -most ? -most : x;
}

__device__ inline Real capped(Real score, double softcap) {
  return softcap > 0 ? Real(softcap) * tanh(score / Real(softcap)) : score;
}

// A sum whose error does not grow with its terms (Knuth's two-sum).
struct ExactSum {
  Real high = 0, low = 0;
  __device__ void add(Real term) {
    const Real sum = high + term, taken = sum - high;
    low += (high - (sum - taken)) + (term - taken);
    high = sum;
  }
  __device__ Real value() const { return low == low ? high + low : high; }  // NaN after an infinity
};

// One query's attention to some of the keys, for one element of the values.
struct Part {
  Real average, peak, total;  // the total is that of exp(score - peak)
};

// The average over `part(0)` to `part(count - 1)` and the sink.
template <typename Parts>
__device__ inline Real joined(Index count, Real sink, Parts part) {
  Real peak = sink;
  for (Index s = 0; s < count; ++s) peak = higher(peak, part(s).peak);
  const Real shift = shift_for(peak);
  const auto weight = [&](Index s) { return part(s).total * exp(part(s).peak - shift); };
  ExactSum total, average;
  total.add(exp(sink - shift));
  for (Index s = 0; s < count; ++s) total.add(weight(s));
  const Real divisor = total.value() == 0 ? Real(1) : total.value();
  for (Index s = 0; s < count; ++s) average.add(weight(s) / divisor * part(s).average);
  return average.value();
}
