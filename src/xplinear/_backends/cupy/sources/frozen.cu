// The kernels that read frozen weights, on C-contiguous arrays. This text follows weights.cu, and
// frozen.py defines FORMAT, INPUT, BIAS, MOST_ROWS and THREADS before both. Only the kernel that it
// names is compiled, since a first call waits for that.

#define PARTS                                                                              \
  const Byte *values, const float *scales, const float *offsets, const float *multipliers, \
      const float *centres
#define SIZES Index row_bytes, Index row_scales, Index n, Index group, Index zero, Index m
#define ROW(row) \
  row_of(row, values, scales, offsets, multipliers, centres, row_bytes, row_scales, n, group, zero)

__device__ inline Row row_of(Index row, PARTS, Index row_bytes, Index row_scales, unsigned n,
                             unsigned group, int zero) {
  offsets = offsets ? offsets + row * row_scales : nullptr;
  return {values + row * row_bytes,
          scales + row * row_scales,
          offsets,
          multipliers,
          centres,
          n,
          group,
          zero,
          0};
}

// In the caller's terms, with zeros beyond the row, whose padding may hold anything.
__device__ inline void read_octet(const Row& W, unsigned k, float (&w)[8]) {
  FORMAT::read(W, k, w);
#pragma unroll
  for (int i = 0; i < 8; ++i) w[i] = k + i < W.n ? w[i] : 0;
  if (!W.multipliers) return;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (k + i < W.n) w[i] = w[i] * W.multipliers[k + i] + W.centres[k + i];
}

#ifdef KERNEL_expand
// The `m` stored rows as float32, an octet to a thread.
extern "C" __global__ void expand(float* out, PARTS, SIZES) {
  Index octets = (n + 7) / 8, row = thread_index() / octets, k = thread_index() % octets * 8;
  if (row >= m) return;
  float w[8];
  FORMAT::read(ROW(row), k, w);
  out += row * n + k;
  if (n % 8 == 0) {
    reinterpret_cast<float4*>(out)[0] = make_float4(w[0], w[1], w[2], w[3]);
    reinterpret_cast<float4*>(out)[1] = make_float4(w[4], w[5], w[6], w[7]);
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (k + i < n) out[i] = w[i];
  }
}
#endif

#ifdef KERNEL_expand_to_half
// The same in half precision, a row to a block, with rows of whole octets. Unless `factors` is
// null, each row is scaled to suit float16, and gets the factor that restores it.
extern "C" __global__ void expand_to_half(Pack* out, float* factors, PARTS, SIZES) {
  const Index row = blockIdx.x;
  const Row W = ROW(row);
  float w[8], gain = 1;
  if (factors) {
    float peak = 0;
#pragma unroll 1
    for (unsigned k = threadIdx.x * 8; k < W.n; k += THREADS * 8) {
      read_octet(W, k, w);
#pragma unroll
      for (int i = 0; i < 8; ++i) peak = higher_finite(peak, w[i]);
    }
    gain = gain_for(block_peak(peak));
    if (threadIdx.x == 0) factors[row] = 1 / gain;
  }
#pragma unroll 1
  for (unsigned k = threadIdx.x * 8; k < W.n; k += THREADS * 8) {
    read_octet(W, k, w);
    Pack pack;
#pragma unroll
    for (int i = 0; i < 8; ++i) pack.lanes[i].write(w[i] * gain);
    out[row * ((n + 7) / 8) + k / 8] = pack;
  }
}
#endif

// A warp copies its row to shared memory, about 2 KiB at a time, and decodes it from there. So
// every format is loaded 16 bytes to a lane, although GGUF's blocks may be aligned to only 1 or 2.
constexpr int kStagedRuns = 2048 / FORMAT::kBytes, kStagedBytes = kStagedRuns * FORMAT::kBytes;
constexpr int kPieces = (15 + kStagedBytes + 15) / 16, kLoads = (kPieces + kWarp - 1) / kWarp;

// Returns where the bytes lie, which is as far past a multiple of 16 as `from` is.
__device__ inline const Byte* stage(uint4* to, const Byte* from, int bytes, int lane) {
  const int lead = int((Index)from & 15), pieces = (lead + bytes) / 16;
  from -= lead;  // still in the allocation, which is aligned to more
  uint4 loaded[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    if (i * kWarp + lane < pieces)
      loaded[i] = reinterpret_cast<const uint4*>(from)[i * kWarp + lane];
  __syncwarp();  // the last bytes have been read
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    if (i * kWarp + lane < pieces) to[i * kWarp + lane] = loaded[i];
  const int last = pieces * 16 + lane;
  if (last < lead + bytes) reinterpret_cast<Byte*>(to)[last] = from[last];
  __syncwarp();
  return reinterpret_cast<const Byte*>(to) + lead;
}

// A warp's products of one row of weights with up to ROWS rows of X. Lane r gets that of row r.
template <int ROWS>
__device__ inline Real dot(Row W, Index row_bytes, const INPUT* __restrict__ X, int rows) {
  __shared__ uint4 staged[THREADS / kWarp][kPieces];
  const int lane = threadIdx.x % kWarp;
  const Byte* next = W.values;
  Real sums[ROWS] = {};
#pragma unroll 1
  for (; W.first < W.n; W.first += kStagedRuns * 256) {
    const int bytes = row_bytes < kStagedBytes ? int(row_bytes) : kStagedBytes;
    W.values = stage(staged[threadIdx.x / kWarp], next, bytes, lane);
    next += bytes, row_bytes -= bytes;
    const unsigned end = min(W.first + kStagedRuns * 256, W.n);
#pragma unroll 1
    for (unsigned k = W.first + lane * 8; k < end; k += kWarp * 8) {
      float w[8];
      read_octet(W, k, w);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        if (row >= rows) continue;
        Real x[8], sum = 0;
        read_elements(X + (Index)row * W.n + k, W.n - k, x);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += x[i] * w[i];
        sums[row] += sum;
      }
    }
  }
  Real own = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (row >= rows) continue;
    const Real sum = warp_sum(sums[row]);
    if (lane == row) own = sum;
  }
  return own;
}

#ifdef KERNEL_multiply
// Y = activation(X W' + b) for up to MOST_ROWS rows of X, an output to a warp. b may be null.
extern "C" __global__ void multiply(Element* Y, const INPUT* __restrict__ X, const BIAS* b,
                                    Index rows, PARTS, SIZES) {
  const Index output = thread_index() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (output >= m) return;
  const Real z = dot<MOST_ROWS>(ROW(output), row_bytes, X, rows);
  if (lane < rows) Y[lane * m + output].write(Activation::value(b ? z + b[output].read() : z));
}
#endif

#ifdef KERNEL_multiply_experts
struct Expert {
  const Byte* values;
  const float *scales, *offsets, *multipliers, *centres;
  const BIAS* b;
};

// The same for rows that each choose an expert, with the grid's second axis over them. Each row of
// X serves `repeats` consecutive indices, and one that is out of range gives NaN.
extern "C" __global__ void multiply_experts(Element* Y, const INPUT* __restrict__ X,
                                            const Index* index, const Expert* experts, Index count,
                                            Index repeats, SIZES) {
  const Index output = thread_index() / kWarp, chosen = index[blockIdx.y];
  if (output >= m) return;
  Real y = __uint_as_float(0x7FC00000u);
  if (0 <= chosen && chosen < count) {
    const auto [values, scales, offsets, multipliers, centres, b] = experts[chosen];
    const Real z = dot<1>(ROW(output), row_bytes, X + blockIdx.y / unsigned(repeats) * n, 1);
    y = Activation::value(b ? z + b[output].read() : z);
  }
  if (threadIdx.x % kWarp == 0) Y[blockIdx.y * m + output].write(y);
}
#endif
