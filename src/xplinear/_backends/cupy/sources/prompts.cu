// Attention for many queries: the kernels between and after cuBLAS's two products. This text
// follows scores.cu, and prompts.py defines WEIGHT, the type of the products' operands.
//
// A block has some queries of some matrices of K. A matrix has a row for each of those queries and
// each head that shares it, the heads innermost.

#define PLACES \
  Index inners, Index shared_heads, Index group, Index first_matrix, Index first_query, Index rows

// What a row of a block stands for.
#define FIND_PLACE(row)                                                 \
  const Index matrix = first_matrix + (row) / rows, own = (row) % rows; \
  const Index head = matrix % shared_heads * group + own % group;       \
  const Index query = first_query + own / group, batch = matrix / shared_heads

// Of one row's weights over one block of keys.
struct Weighed {
  Real peak, total;  // the highest score, and the sum of exp(score - peak)
  Real rounded;      // the sum of the weights as they were written
};

// Turns products into weights that add up to about `sum`, a row to a warp. Rows are `stride` apart,
// and `weights` may be `products`.
extern "C" __global__ void weigh(WEIGHT* weights, Real* products, Weighed* weighed, OPERAND(mask),
                                 OPERAND(bias), Index bias_type, PLACES, Index all_rows,
                                 Index first_key, Index keys, Index stride, Index lowest,
                                 Index highest, double scale, double softcap, double sum) {
  const Index row = ((Index)blockIdx.x * blockDim.x + threadIdx.x) / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (row >= all_rows) return;
  FIND_PLACE(row);
  const Index outer = batch / inners, inner = batch % inners;
  const char* seen = MATRIX(mask, head) + query * mask_r + first_key * mask_c;
  const char* added = MATRIX(bias, head) + query * bias_r + first_key * bias_c;
  const Index first = query + lowest - first_key, last = query + highest - first_key;
  Real* scores = products + row * stride;

  Real peak = hidden(), total = 0, rounded = 0;
  for (int j = lane; j < keys; j += kWarp) {
    Real score = hidden();
    if (first <= j && j <= last && (!mask || seen[j * mask_c])) {
      score = capped(scores[j] * Real(scale), softcap);
      if (bias) score += read_any(added + j * bias_c, bias_type);
    }
    peak = higher(peak, scores[j] = score);
  }
  peak = warp_peak(peak);
  for (int j = lane; j < keys; j += kWarp) total += scores[j] = exp(scores[j] - shift_for(peak));
  total = warp_sum(total);
  const Real factor = total == 0 ? Real(0) : Real(sum) / total;
  for (int j = lane; j < keys; j += kWarp) {
    WEIGHT weight;
    weight.write(scores[j] * factor);
    weights[row * stride + j] = weight;
    rounded += weight.read();
  }
  rounded = warp_sum(rounded);
  if (lane == 0) weighed[row] = {peak, total, rounded};
}

// A thread for each element of a block's results. `sums` is (splits, all_rows, value_depth), and
// `weighed` is (splits, all_rows).
extern "C" __global__ void join_blocks(Element* y, const Real* sums, const Weighed* weighed,
                                       const char* sinks, Index sinks_h, Index sinks_type, PLACES,
                                       Index all_rows, Index queries, Index value_depth,
                                       Index splits) {
  const Index element = (Index)blockIdx.x * blockDim.x + threadIdx.x, row = element / value_depth;
  if (row >= all_rows) return;
  FIND_PLACE(row);
  const Real sink = sinks ? read_any(sinks + head * sinks_h, sinks_type) : hidden();
  const auto part = [&](Index s) {
    const Weighed& of = weighed[s * all_rows + row];
    // Dividing by the rounded weights' own sum takes out the error that they have in common.
    const Real sum = sums[s * all_rows * value_depth + element];
    return Part{of.rounded == 0 ? sum : sum / of.rounded, of.peak, of.total};
  };
  const Index place = (batch * shared_heads * group + head) * queries + query;
  y[place * value_depth + element % value_depth].write(joined(splits, sink, part));
}
