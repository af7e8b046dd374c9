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

// The CPU's quickest way to add four products of bytes to each lane.
static inline Bits add_quads(Bits sum, Bits a, Bits b) {
#if defined(__AVX512VNNI__)
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__x86_64__)
  // Only the products: a real one must also add and widen them.
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
#else
  __asm__ volatile(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b"
                   : "+w"(sum)
                   : "w"(a), "w"(b));
#endif
  return sum;
}

double integer_operations_a_second(double seconds) {
  Bits sums[SUMS] = {0};
  const Bits bytes = (Bits){0} + 0x01234567;
  double start = now(), operations = 0, elapsed;
  do {
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
      for (int i = 0; i < SUMS; i++) sums[i] = add_quads(sums[i], bytes, bytes);
    }
    operations += 2.0 * STEPS * SUMS * BYTES;
  } while ((elapsed = now() - start) < seconds);
  return operations / elapsed;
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
