// What one thread can do at most. Compiled for this very CPU when the benchmarks run.
#include <stddef.h>
#include <time.h>

// Enough independent sums to hide the latency of a multiply-add, and few enough for the registers.
#if defined(__AVX512F__)
enum { BYTES = 64, SUMS = 24 };
#elif defined(__AVX__)
enum { BYTES = 32, SUMS = 12 };
#else
enum { BYTES = 16, SUMS = 24 };
#endif
enum { LINE = 64, STEPS = 4096 };

typedef float Vector __attribute__((vector_size(BYTES)));
typedef unsigned Bits __attribute__((vector_size(BYTES)));

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

double flops_a_second(double seconds) {
  // Volatile, so that the compiler can neither foresee the sums nor drop them.
  volatile Vector unknown = (Vector){0} + 1e-3f;
  Vector sums[SUMS];
  for (int i = 0; i < SUMS; i++) sums[i] = unknown;
  const Vector factor = unknown, term = unknown;
  double start = now(), flops = 0, elapsed;
  do {
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
      for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + term;
    }
    flops += 2.0 * STEPS * SUMS * BYTES / sizeof(float);
  } while ((elapsed = now() - start) < seconds);
  for (int i = 0; i < SUMS; i++) unknown = sums[i];
  return flops / elapsed;
}

// Reads `memory` in whole passes, as `streams` parts side by side, prefetching `ahead` bytes.
static inline double read_passes(double seconds, const char* memory, size_t size, size_t streams,
                                 size_t ahead) {
  // An odd number of lines keeps the streams out of each other's cache sets.
  const size_t part = ((size / streams / LINE - 1) | 1) * LINE;
  double start = now(), bytes = 0, elapsed;
  do {
    Bits seen = {0};
    for (size_t offset = 0; offset < part; offset += LINE) {
      Bits lines = {0};
      for (size_t stream = 0; stream < streams; stream++) {
        const char* line = memory + stream * part + offset;
        if (ahead) __builtin_prefetch(line + ahead);
        for (int i = 0; i < LINE / BYTES; i++) lines |= ((const Bits*)line)[i];
      }
      seen |= lines;
    }
    volatile Bits kept = seen;
    (void)kept;
    bytes += (double)(part * streams);
  } while ((elapsed = now() - start) < seconds);
  return bytes / elapsed;
}

double bytes_a_second(double seconds, const char* memory, size_t size, size_t streams,
                      size_t ahead) {
  // A constant lets the compiler drop the inner loop, which one stream would feel.
  return streams == 1 ? read_passes(seconds, memory, size, 1, ahead)
                      : read_passes(seconds, memory, size, streams, ahead);
}
