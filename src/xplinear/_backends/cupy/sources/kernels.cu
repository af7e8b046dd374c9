// The CuPy backend's elementwise kernels, on C-contiguous arrays. kernels.py defines ACTIVATION and
// BIAS, and puts elements.cu before this text. It includes no header, so NVRTC compiles it quickly.

// Each activation gives its value and dy times its slope. All keep NaN, as fmax would not. Where
// an exponential overflows, it does so in a denominator, and the quotient is rightly zero.

__device__ inline Real logistic(Real z) { return 1 / (1 + exp(-z)); }

// Beyond this every gate is exactly 0 or 1, and powers of z cannot overflow.
__device__ inline Real bounded(Real z) {
  return z < -1024 ? Real(-1024) : z > 1024 ? Real(1024) : z;
}

// What a gate multiplies: at minus infinity the gate is 0, and the product must be too.
__device__ inline Real gated(Real z) { return z < -1024 ? Real(-1024) : z; }

struct Identity {
  __device__ static Real value(Real z) { return z; }
  __device__ static Real pull_back(Real, Real dy) { return dy; }
};

struct Relu {
  __device__ static Real value(Real z) { return z <= 0 ? Real(0) : z; }
  __device__ static Real pull_back(Real z, Real dy) { return z <= 0 ? Real(0) : dy; }
};

struct Gelu {
  __device__ static Real gate(Real z) {
    return Real(0.5) + Real(0.5) * erf(z * Real(0.70710678118654752));  // z / sqrt(2)
  }
  __device__ static Real value(Real z) { return gated(z) * gate(z); }
  __device__ static Real pull_back(Real z, Real dy) {
    z = bounded(z);
    Real density = exp(Real(-0.5) * z * z) * Real(0.39894228040143268);  // 1 / sqrt(2 pi)
    return dy * (gate(z) + z * density);
  }
};

// (1 + tanh u) / 2 = logistic(2u)
struct GeluTanh {
  __device__ static Real polynomial(Real z, Real cubic) {
    return Real(1.5957691216057307) * z * (1 + cubic * z * z);  // 2 sqrt(2 / pi)
  }
  __device__ static Real value(Real z) {
    return gated(z) / (1 + exp(-polynomial(z, Real(0.044715))));
  }
  __device__ static Real pull_back(Real z, Real dy) {
    z = bounded(z);
    Real u = polynomial(z, Real(0.044715));
    return dy * (logistic(u) * (1 + polynomial(z, Real(3 * 0.044715)) * logistic(-u)));
  }
};

struct Silu {
  __device__ static Real value(Real z) { return gated(z) / (1 + exp(-z)); }
  __device__ static Real pull_back(Real z, Real dy) {
    z = bounded(z);
    return dy * (logistic(z) * (1 + z * logistic(-z)));
  }
};

struct Sigmoid {
  __device__ static Real value(Real z) { return logistic(z); }
  __device__ static Real pull_back(Real z, Real dy) { return dy * (logistic(z) * logistic(-z)); }
};

struct Tanh {
  __device__ static Real value(Real z) { return tanh(z); }
  __device__ static Real pull_back(Real z, Real dy) {
    Real y = tanh(z);
    return dy * (1 - y * y);
  }
};

struct Relu2 {
  __device__ static Real value(Real z) { return z <= 0 ? Real(0) : z * z; }
  __device__ static Real pull_back(Real z, Real dy) { return z <= 0 ? Real(0) : dy * z * 2; }
};

struct QuickGelu {
  __device__ static Real value(Real z) { return gated(z) / (1 + exp(Real(-1.702) * z)); }
  __device__ static Real pull_back(Real z, Real dy) { return Silu::pull_back(Real(1.702) * z, dy); }
};

struct LeakyRelu {
  __device__ static Real value(Real z) { return z <= 0 ? Real(0.01) * z : z; }
  __device__ static Real pull_back(Real z, Real dy) { return z <= 0 ? Real(0.01) * dy : dy; }
};

struct Softplus {
  __device__ static Real value(Real z) { return Relu::value(z) + log1p(exp(-fabs(z))); }
  __device__ static Real pull_back(Real z, Real dy) { return dy * logistic(z); }
};

typedef ACTIVATION Activation;

__device__ inline Index thread_index() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// The widest load and store that a thread has.
constexpr int LANES = 16 / sizeof(Element);
struct alignas(16) Pack {
  Element lanes[LANES];
};

// Y = activation(Y + b) in place, a Pack to a thread; Y is 16-byte aligned. The `period` values of
// b repeat along Y. Where b is null, `number` is added instead.
extern "C" __global__ void finish(Element* Y, const Element* __restrict__ b, double number,
                                  Index period, Index size) {
  Index first = thread_index() * LANES;
  if (first >= size) return;
  Index column = b ? first % period : 0;
  auto update = [&](Element& y) {
    y.write(Activation::value(y.read() + (b ? b[column].read() : Real(number))));
    column = column + 1 == period ? 0 : column + 1;
  };
  if (first + LANES <= size) {
    Pack pack = *reinterpret_cast<Pack*>(Y + first);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) update(pack.lanes[lane]);
    *reinterpret_cast<Pack*>(Y + first) = pack;
  } else {
#pragma unroll 1
    for (Index i = first; i < size; ++i) update(Y[i]);
  }
}

// The same, from float32 sums to a half-precision Y. Unless `factors` is null, they repeat as b
// does, and multiply the sums.
extern "C" __global__ void finish_rounded(Element* Y, const float* Z, const float* factors,
                                          const BIAS* b, double number, Index period, Index size) {
  const Index i = thread_index(), column = i % period;
  if (i >= size) return;
  const float z = factors ? Z[i] * factors[column] : Z[i];
  Y[i].write(Activation::value(z + (b ? b[column].read() : Real(number))));
}

extern "C" __global__ void pull_back(Element* dZ, const Element* Z, const Element* dY, Index size) {
  Index i = thread_index();
  if (i < size) dZ[i].write(Activation::pull_back(Z[i].read(), dY[i].read()));
}
