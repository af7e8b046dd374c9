// Attention for a few queries, in two launches. decoding.py defines KEY, VALUE, KEYS and ROWS, and
// puts scores.cu before this text.
//
// `attend_to_split` gives each block KEYS keys of one head, and up to ROWS of the queries that
// share that head, so a long cache fills the GPU and is read once. `join_splits` weighs their
// results.

constexpr int kWarps = KEYS / kWarp;

// Writes (queries of all heads, splits, value_depth + 2): an average, its peak and its total.
extern "C" __global__ void __launch_bounds__(KEYS)
    attend_to_split(Real* parts, OPERAND(q), OPERAND(k), OPERAND(v), OPERAND(mask), OPERAND(bias),
                    Index q_type, Index bias_type, Index inners, Index shared_heads, Index group,
                    Index queries, Index depth, Index value_depth, Index first_key, Index end_key,
                    Index splits, Index lowest, Index highest, double scale, double softcap) {
  // A row of the tile is one longer, so that a warp's threads read different banks.
  __shared__ Real tile[KEYS][kWarp + 1], q_tile[ROWS][kWarp], weights[ROWS][KEYS];
  const int thread = threadIdx.x, lane = thread % kWarp, warp = thread / kWarp;
  // Blocks that read the same keys are neighbours, and meet in the L2 cache.
  const Index tiles = (group * queries + ROWS - 1) / ROWS, first_row = blockIdx.x % tiles * ROWS;
  const Index split = blockIdx.x / tiles % splits, matrix = blockIdx.x / tiles / splits;
  const Index shared = matrix % shared_heads, inner = matrix / shared_heads % inners,
              outer = matrix / shared_heads / inners, key = first_key + split * KEYS;
  const int rows = min(Index(ROWS), group * queries - first_row),
            keys = min(Index(KEYS), end_key - key);
  const auto head_of = [&](int r) { return shared * group + int(first_row + r) / int(queries); };
  const auto query_of = [&](int r) { return Index(int(first_row + r) % int(queries)); };
  const auto part_of = [&](int r) {
    return parts +
           ((matrix * group * queries + first_row + r) * splits + split) * (value_depth + 2);
  };

  // A warp loads along a key, and a thread then multiplies its own key by every query.
  Real sums[ROWS] = {};
  for (Index start = 0; start < depth; start += kWarp) {
    const Index d = start + lane;
    const char* column = MATRIX(k, shared) + key * k_r + d * k_c;
#pragma unroll 8
    for (int j = warp; j < keys; j += kWarps)
      tile[j][lane] = d < depth ? Real(reinterpret_cast<const KEY*>(column + j * k_r)->read()) : 0;
    for (int r = warp; r < rows; r += kWarps) {
      const char* at = MATRIX(q, head_of(r)) + query_of(r) * q_r + d * q_c;
      q_tile[r][lane] = d < depth ? read_any(at, q_type) * Real(scale) : 0;
    }
    __syncthreads();
    for (int i = 0; thread < keys && i < kWarp && start + i < depth; ++i) {
      const Real element = tile[thread][i];
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        if (r < rows) sums[r] += element * q_tile[r][i];
    }
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) weights[r][thread] = sums[r];

#pragma unroll 1
  for (int r = 0; r < rows; ++r) {
    const Index head = head_of(r), i = query_of(r), j = key + thread;
    Real score = hidden();
    if (thread < keys && i + lowest <= j && j <= i + highest &&
        (!mask || MATRIX(mask, head)[i * mask_r + j * mask_c])) {
      score = capped(weights[r][thread], softcap);
      if (bias) score += read_any(MATRIX(bias, head) + i * bias_r + j * bias_c, bias_type);
    }
    weights[r][thread] = score;
  }
  __syncthreads();

  // The weights add up to 1 before they meet the values, which may be huge.
  for (int r = warp; r < rows; r += kWarps) {
    Real peak = hidden(), total = 0;
    for (int j = lane; j < KEYS; j += kWarp) peak = higher(peak, weights[r][j]);
    peak = warp_peak(peak);
    for (int j = lane; j < KEYS; j += kWarp)
      total += weights[r][j] = exp(weights[r][j] - shift_for(peak));
    total = warp_sum(total);
    for (int j = lane; j < KEYS && total != 0; j += kWarp) weights[r][j] /= total;
    if (lane == 0) part_of(r)[value_depth] = peak, part_of(r)[value_depth + 1] = total;
  }
  __syncthreads();

  for (Index e = thread; e < value_depth; e += KEYS) {
    const char* column = MATRIX(v, shared) + key * v_r + e * v_c;
    Real averages[ROWS] = {};
    // In short runs, since the roundings of nearly equal terms would all lean one way.
    for (int first = 0; first < keys; first += 16) {
      Real run[ROWS] = {};
#pragma unroll 4
      for (int j = first; j < min(first + 16, keys); ++j) {
        const Real value = reinterpret_cast<const VALUE*>(column + j * v_r)->read();
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          if (r < rows) run[r] += weights[r][j] * value;
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) averages[r] += run[r];
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      if (r < rows) part_of(r)[e] = averages[r];
  }
}

// A block for each query of each head.
extern "C" __global__ void join_splits(Element* y, const Real* parts, const char* sinks,
                                       Index sinks_h, Index sinks_type, Index heads, Index queries,
                                       Index value_depth, Index splits) {
  const Index row = blockIdx.x, length = value_depth + 2;
  const Real *averages = parts + row * splits * length, *peaks = averages + value_depth;
  const Real sink =
      sinks ? read_any(sinks + row / queries % heads * sinks_h, sinks_type) : hidden();
  for (Index e = threadIdx.x; e < value_depth; e += blockDim.x) {
    const auto part = [&](Index s) {
      return Part{averages[s * length + e], peaks[s * length], peaks[s * length + 1]};
    };
    y[row * value_depth + e].write(joined(splits, sink, part));
  }
}
