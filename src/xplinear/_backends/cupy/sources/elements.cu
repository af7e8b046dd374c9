// The element types and the helpers that all kernels share. ELEMENT is defined before this text.

typedef long long Index;

// Elements are read into, and written from, a type of at least 32 bits.

template <typename T>
struct Plain {
  typedef T Real;
  T value;
  __device__ T read() const { return value; }
  __device__ void write(T x) { value = x; }
};
typedef Plain<float> float32;
typedef Plain<double> float64;

struct float16 {
  typedef float Real;
  unsigned short bits;
  __device__ float read() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  __device__ void write(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};

struct bfloat16 {
  typedef float Real;
  unsigned short bits;
  __device__ float read() const { return __uint_as_float((unsigned)bits << 16); }
  __device__ void write(float x) {
    // To nearest even. The carry could turn a NaN into an infinity or a zero.
    unsigned wide = __float_as_uint(x);
    bits = x != x ? 0x7FC0u : (wide + 0x7FFFu + ((wide >> 16) & 1u)) >> 16;
  }
};

typedef ELEMENT Element;
typedef Element::Real Real;

constexpr int kWarp = 32;

// It passes over NaN.
__device__ inline Real higher(Real peak, Real x) { return x > peak ? x : peak; }

// Every lane of the warp takes part, and gets the result.

__device__ inline Real warp_peak(Real x) {
#pragma unroll
  for (int step = kWarp / 2; step; step /= 2) x = higher(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

__device__ inline Real warp_sum(Real x) {
#pragma unroll
  for (int step = kWarp / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// float16 has too little range for gradients and for decoded weights, so they are multiplied by a
// power of two before they are rounded to it, and their products are divided by that.

__device__ inline Real higher_finite(Real peak, float x) {
  return x - x == 0 ? higher(peak, fabsf(x)) : peak;
}

// Every thread of the block takes part, and gets the result.
__device__ inline Real block_peak(Real peak) {
  __shared__ Real peaks[kWarp];
  peak = warp_peak(peak);
  if (threadIdx.x % kWarp == 0) peaks[threadIdx.x / kWarp] = peak;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) peak = higher(peak, peaks[warp]);
  return peak;
}

// It takes `peak` to between 2^14 and 2^15.
__device__ inline float gain_for(float peak) {
  const int exponent = max(int(__float_as_uint(peak) >> 23) - 127, -100);
  return __uint_as_float((127 + 14 - exponent) << 23);
}
