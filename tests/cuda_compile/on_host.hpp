// What the CUDA source needs to be compiled as plain C++, and a loop over a launch's threads.
#include <math.h>
#include <string.h>

#include <utility>

#define __device__
#define __global__

static struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

template <typename To, typename From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }

template <typename... Parameter, size_t... position>
void call(void (*kernel)(Parameter...), const long long* words, std::index_sequence<position...>) {
  kernel(bits_as<Parameter>(words[position])...);
}

template <typename... Parameter>
int run(void (*kernel)(Parameter...), unsigned blocks, unsigned threads, const long long* words) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
      call(kernel, words, std::index_sequence_for<Parameter...>());
  return sizeof...(Parameter);
}

#define LAUNCHER(kernel)                                                                   \
  extern "C" int run_##kernel(unsigned blocks, unsigned threads, const long long* words) { \
    return run(kernel, blocks, threads, words);                                            \
  }
