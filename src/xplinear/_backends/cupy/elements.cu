// The element types that all kernels share. ELEMENT is defined before this text.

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
