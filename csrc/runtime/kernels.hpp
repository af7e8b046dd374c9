// What one instruction set offers to the bindings.
#pragma once

#include "runtime/calls.hpp"
#include "runtime/packing.hpp"
#include "runtime/rows.hpp"

namespace xplinear {

struct ActivationInfo {
  const char* name;
  int cost;  // in vector FMAs
};

// Constant data, so the tables can be read on a CPU that cannot run the functions.
struct Kernels {
  Outcome (*multiply)(const Product&, const Control&);
  Outcome (*multiply_joined)(const JoinedProducts&, const Control&);
  Outcome (*map)(const Elementwise&, const Control&);
  Outcome (*map_rows)(const RowCall&, const Control&);
  Outcome (*attend)(const Attention&, const Control&);
  Outcome (*attend_backward)(const AttentionGradients&, const Control&);
  Outcome (*look_up)(const Lookup&, const Control&);
  decltype(FormatInfo::encode_row) encode_rotated;
  const FormatInfo* formats;
  int format_count;
  const ActivationInfo* activations;
  int activation_count;
};

}  // namespace xplinear
