// The kernels for rows that choose their weights. They follow kernels.cu, and read no weights for
// an index that is out of range.

// A warp computes 32 / `split` outputs of one row, with `split` lanes sharing each one's inputs.
// The strides are W's, in elements. Each row of X serves `repeats` consecutive indices.
extern "C" __global__ void multiply_chosen(Element* Y, const Element* X, const Element* W,
                                           const Index* index, const Element* b, Index experts,
                                           Index rows, Index repeats, Index n, Index m,
                                           Index expert_stride, Index output_stride,
                                           Index input_stride, Index split) {
  const int lane = threadIdx.x % 32, width = 32 / (int)split, part = lane / width;
  const Index warp = thread_index() / 32, warps_in_row = (m + width - 1) / width;
  const Index row = warp / warps_in_row, output = warp % warps_in_row * width + lane % width;
  if (row >= rows) return;
  const Index expert = index[row];
  const bool is_valid = 0 <= expert && expert < experts;
  Real total = 0;
  if (is_valid && output < m) {
    const Element* x = X + row / repeats * n;
    const Element* w = W + expert * expert_stride + output * output_stride;
    // Short chains keep the digits of a long sum.
    for (Index first = part; first < n; first += 64 * split) {
      const Index end = first + 64 * split < n ? first + 64 * split : n;
      Real chain = 0;
      for (Index k = first; k < end; k += split) chain += x[k].read() * w[k * input_stride].read();
      total += chain;
    }
  }
  for (int step = 16; step >= width; step /= 2) total += __shfl_xor_sync(~0u, total, step);
  if (part > 0 || output >= m) return;
  if (is_valid && b) total += b[expert * m + output].read();
  Y[row * m + output].write(is_valid ? Activation::value(total) : __uint_as_float(0x7FC00000u));
}

// A counting sort. A thread has one key and one of `runs` runs of the rows.

extern "C" __global__ void count_keys(Index* counts, const Index* keys, Index rows, Index runs,
                                      Index size) {
  const Index own = thread_index(), key = own / runs, run = own % runs;
  if (own >= size) return;
  Index count = 0;
  for (Index row = rows * run / runs; row < rows * (run + 1) / runs; ++row)
    count += keys[row] == key;
  counts[own] = count;
}

extern "C" __global__ void place_keys(const Index* counts, Index* order, Index* places,
                                      const Index* keys, Index rows, Index runs, Index size) {
  const Index own = thread_index(), key = own / runs, run = own % runs;
  if (own >= size || counts[own] == 0) return;
  Index place = 0;
  for (Index before = 0; before < own; ++before) place += counts[before];
  for (Index row = rows * run / runs; row < rows * (run + 1) / runs; ++row)
    if (keys[row] == key) order[place] = row, places[row] = place++;
}
