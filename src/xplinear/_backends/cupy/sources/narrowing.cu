// From float32 to float16 under one power of two. This text follows kernels.cu.

// The largest finite magnitude that each block meets.
extern "C" __global__ void find_peaks(float* peaks, const float* x, Index size) {
  Real peak = 0;
  for (Index i = thread_index(); i < size; i += (Index)gridDim.x * blockDim.x)
    peak = higher_finite(peak, x[i]);
  peak = block_peak(peak);
  if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

// x = out * factor. There are no more peaks than a block has threads.
extern "C" __global__ void narrow(Element* out, float* factor, const float* x, const float* peaks,
                                  Index count, Index size) {
  const float gain = gain_for(block_peak(threadIdx.x < count ? peaks[threadIdx.x] : 0));
  if (thread_index() == 0) *factor = 1 / gain;
  for (Index i = thread_index(); i < size; i += (Index)gridDim.x * blockDim.x)
    out[i].write(x[i] * gain);
}
