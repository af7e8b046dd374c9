// The formats of frozen weights. This text follows kernels.cu, and frozen.py defines the tables of
// levels before both.
//
// A format is a struct whose `read` gives an octet: 8 consecutive weights of a row, from a multiple
// of 8 on. No format changes its scale inside one. `kBytes` is what the values of 256 weights take.

typedef unsigned char Byte;
typedef unsigned long long Octet;  // 8 bytes, the first in the lowest bits
constexpr Octet EACH = 0x0101010101010101ull;

// One row of a format's parts, of which only `values` is always there, and its parameters.
struct Row {
  const Byte* values;
  const float* scales;
  const float* offsets;
  const float *multipliers, *centres;  // one for each input, or null
  unsigned n, group;
  int zero;
  unsigned first;  // the weight at which `values` starts: a multiple of 256
};

struct int8 {
  signed char value;
  __device__ float read() const { return value; }
};

// 8 elements from `first` on, with zeros for those beyond the `left` that its row has.
template <typename T, typename Out>
__device__ inline void read_elements(const T* first, unsigned left, Out (&out)[8]) {
  constexpr int ALIGNMENT = sizeof(T) == 1 ? 8 : 16;
  struct alignas(ALIGNMENT) Eight {
    T elements[8];
  };
  if (left >= 8 && (Index)first % ALIGNMENT == 0) {
    Eight eight = *reinterpret_cast<const Eight*>(first);
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = eight.elements[i].read();
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = i < left ? Out(first[i].read()) : Out(0);
  }
}

// In the widest loads that its alignment, that of a Word, allows.
template <typename Word>
__device__ inline Octet octet_at(const Byte* bytes) {
  Octet octet = 0;
#pragma unroll
  for (int i = 0; i < 8 / (int)sizeof(Word); ++i) {
    octet |= Octet(reinterpret_cast<const Word*>(bytes)[i]) << (8 * sizeof(Word) * i);
  }
  return octet;
}

// The `index`th field of BITS bits in each byte.
template <int BITS>
__device__ inline Octet fields(Octet bytes, int index) {
  return (bytes >> (BITS * index)) & (EACH * ((1 << BITS) - 1));
}

// Each bit of `bits` as a byte.
__device__ inline Octet spread(Byte bits) {
  return fields<1>((bits * EACH & 0x8040201008040201ull) + 0x7F * EACH, 7);
}

__device__ inline float half_at(const Byte* bytes) {
  return reinterpret_cast<const float16*>(bytes)->read();
}

__device__ inline void scaled(Octet levels, int zero, float scale, float offset, float (&w)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) w[i] = scale * (int(Byte(levels >> (8 * i))) - zero) + offset;
}

// The table is 16 signed bytes. Shifts keep it in registers.
__device__ inline void looked_up(Octet levels, Octet low, Octet high, float scale, float (&w)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int level = Byte(levels >> (8 * i));
    w[i] = scale * (signed char)((level < 8 ? low : high) >> (8 * (level & 7)));
  }
}

template <typename T>
struct Elements {
  static constexpr int kBytes = 256 * sizeof(T);
  __device__ static void read(const Row& W, unsigned k, float (&w)[8]) {
    read_elements(reinterpret_cast<const T*>(W.values) + (k - W.first), W.n - k, w);
  }
};
struct from_float32 : Elements<float32> {};
struct from_float16 : Elements<float16> {};
struct from_bfloat16 : Elements<bfloat16> {};

// Turns stored levels into weights.
__device__ inline void by_group(const Row& W, unsigned k, float (&w)[8]) {
  unsigned at = k / W.group;
  float scale = W.scales[at], offset = W.offsets ? W.offsets[at] : 0, zero = W.zero;
#pragma unroll
  for (int i = 0; i < 8; ++i) w[i] = scale * (w[i] - zero) + offset;
}

struct from_affine8 {
  static constexpr int kBytes = 256;
  __device__ static void read(const Row& W, unsigned k, float (&w)[8]) {
    Elements<int8>::read(W, k, w);
    by_group(W, k, w);
  }
};
struct from_int8 : from_affine8 {};

struct from_affine4 {
  static constexpr int kBytes = 128;
  __device__ static void read(const Row& W, unsigned k, float (&w)[8]) {
    const Byte* pairs = W.values + (k - W.first) / 2;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      int pair = k + i < W.n ? pairs[i / 2] : 0;
      w[i] = pair & 15, w[i + 1] = pair >> 4;
    }
    by_group(W, k, w);
  }
};

// signs * H(levels) * scale for blocks of 64 and runs of 256, as rotated.py defines it. H is a
// transform of 8 across the block's octets, and then the same inside the one that is wanted.
struct from_int8_rotated {
  static constexpr int kBytes = 256;
  __device__ static void read(const Row& W, unsigned k, float (&w)[8]) {
    const Byte* block = W.values + (k - W.first) / 64 * 64;
    int octet = int(k % 64) / 8;
    // Sums in 16 bits of level + 128, or of 127 - level where the sign is negative.
    constexpr Octet LOW = 0x00FF00FF00FF00FFull;
    Octet even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Octet bytes = octet_at<Octet>(block + 8 * i) ^ (is_odd(octet & i) ? 127 : 128) * EACH;
      even += bytes & LOW, odd += bytes >> 8 & LOW;
    }
    int excess = octet ? 4 * 128 + 4 * 127 : 8 * 128, sums[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i] = int((i % 2 ? odd : even) >> (i / 2 * 16) & 0xFFFF) - excess;
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i & step) continue;
        int first = sums[i], second = sums[i + step];
        sums[i] = first + second, sums[i + step] = first - second;
      }
    }
    float scale = W.scales[k / 256];
#pragma unroll
    for (int i = 0; i < 8; ++i) w[i] = (is_odd(octet & i) ? -scale : scale) * sums[i];
  }

  // Whether an odd number of these three bits is set.
  __device__ static bool is_odd(int bits) { return 0x96 >> bits & 1; }
};

// GGUF's blocks. Each `expand` gives the octet that starts at weight `j` of block `b`.
template <typename Block, int WEIGHTS, int BYTES>
struct Blocks {
  static constexpr int kBytes = 256 / WEIGHTS * BYTES;
  __device__ static void read(const Row& W, unsigned k, float (&w)[8]) {
    Index block = (k - W.first) / WEIGHTS;
    Block::expand(W.values + block * BYTES, int(k % WEIGHTS), w);
  }
};

// Of 32 levels in 16 bytes, whose low halves come first.
template <typename Word>
__device__ inline Octet nibbles(const Byte* bytes, int j) {
  return fields<4>(octet_at<Word>(bytes + j % 16), j / 16);
}

struct from_q8_0 : Blocks<from_q8_0, 32, 34> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    scaled(octet_at<unsigned short>(b + 2 + j) ^ 128 * EACH, 128, half_at(b), 0, w);
  }
};

struct from_q4_0 : Blocks<from_q4_0, 32, 18> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    scaled(nibbles<unsigned short>(b + 2, j), 8, half_at(b), 0, w);
  }
};

struct from_q4_1 : Blocks<from_q4_1, 32, 20> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    scaled(nibbles<unsigned>(b + 4, j), 0, half_at(b), half_at(b + 2), w);
  }
};

struct from_q5_0 : Blocks<from_q5_0, 32, 22> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    scaled(nibbles<unsigned short>(b + 6, j) | spread(b[2 + j / 8]) << 4, 16, half_at(b), 0, w);
  }
};

struct from_q5_1 : Blocks<from_q5_1, 32, 24> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    Octet levels = nibbles<unsigned>(b + 8, j) | spread(b[4 + j / 8]) << 4;
    scaled(levels, 0, half_at(b), half_at(b + 2), w);
  }
};

// Of 256 fields of BITS bits, where each RUN of bytes gives all its lowest fields first.
template <typename Word, int BITS, int RUN>
__device__ inline Octet in_runs(const Byte* bytes, int j) {
  constexpr int FIELDS = 8 / BITS;
  return fields<BITS>(octet_at<Word>(bytes + j / (RUN * FIELDS) * RUN + j % RUN), j / RUN % FIELDS);
}

struct from_q2_k : Blocks<from_q2_k, 256, 84> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    int both = b[j / 16];
    float scale = half_at(b + 80) * (both & 15), minimum = half_at(b + 82) * (both >> 4);
    scaled(in_runs<unsigned, 2, 32>(b + 16, j), 0, scale, -minimum, w);
  }
};

struct from_q3_k : Blocks<from_q3_k, 256, 110> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    typedef unsigned short Word;
    int g = j / 16;
    int low = b[96 + g % 8] >> (g / 8 * 4) & 15, high = b[104 + g % 4] >> (g / 4 * 2) & 3;
    Octet levels = in_runs<Word, 2, 32>(b + 32, j) | in_runs<Word, 1, 32>(b, j) << 2;
    scaled(levels, 4, half_at(b + 108) * ((low | high << 4) - 32), 0, w);
  }
};

// Twelve bytes hold four scales and four minima whole, and four more of each in pieces.
__device__ inline void with_six_bit_scales(const Byte* b, int j, Octet levels, float (&w)[8]) {
  int g = j / 32, scale = b[4 + g % 4], minimum = b[8 + g % 4], low = b[12 + g % 4];
  scale = g < 4 ? scale & 63 : (low & 15) | scale >> 6 << 4;
  minimum = g < 4 ? minimum & 63 : low >> 4 | minimum >> 6 << 4;
  scaled(levels, 0, half_at(b) * scale, -half_at(b + 2) * minimum, w);
}

struct from_q4_k : Blocks<from_q4_k, 256, 144> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    with_six_bit_scales(b, j, in_runs<Octet, 4, 32>(b + 16, j), w);
  }
};

struct from_q5_k : Blocks<from_q5_k, 256, 176> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    Octet levels = in_runs<Octet, 4, 32>(b + 48, j) | in_runs<Octet, 1, 32>(b + 16, j) << 4;
    with_six_bit_scales(b, j, levels, w);
  }
};

struct from_q6_k : Blocks<from_q6_k, 256, 210> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    typedef unsigned short Word;
    Octet levels = in_runs<Word, 4, 64>(b, j) | in_runs<Word, 2, 32>(b + 128, j) << 4;
    scaled(levels, 32, half_at(b + 208) * (signed char)b[192 + j / 16], 0, w);
  }
};

struct from_iq4_nl : Blocks<from_iq4_nl, 32, 18> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    looked_up(nibbles<unsigned short>(b + 2, j), IQ4_LEVELS, half_at(b), w);
  }
};

struct from_iq4_xs : Blocks<from_iq4_xs, 256, 136> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    int g = j / 32;
    int low = b[4 + g / 2] >> (g % 2 * 4) & 15, high = b[2 + g / 4] >> (g % 4 * 2) & 3;
    looked_up(in_runs<Octet, 4, 16>(b + 8, j), IQ4_LEVELS, half_at(b) * ((low | high << 4) - 32),
              w);
  }
};

struct from_mxfp4 : Blocks<from_mxfp4, 32, 17> {
  __device__ static void expand(const Byte* b, int j, float (&w)[8]) {
    // 2 to the power b[0] - 128. CuPy flushes the two that are subnormal to zero.
    float scale = __uint_as_float(b[0] < 2 ? 0 : (b[0] - 1u) << 23);
    looked_up(nibbles<Byte>(b + 1, j), MXFP4_LEVELS, scale, w);
  }
};
