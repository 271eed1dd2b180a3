// What the kernels of a layer share: the job, and the steps before and after its product.
//
// A run is 128 features, which a warp transforms with four in each lane. The last run of a side may be half of one.
// Defines: the types X, InScale, OutScale, Bias, Norm, Count and Index; GATE, ADDS, NORMS and GROUPED.

enum { NO_GATE, HALVES, INTERLEAVED };

struct Matrix {
  const u32* bits;
  const InScale* su;
  const OutScale* sv;
  const Bias* bias;
  int outputs, in_block, out_block, spare;
};

// What turns a split's sums for a row into its products, and the sum of that part of the row's squares.
struct alignas(16) Unit {
  float step, centre, squares, spare;
};

// layers.py fills it.
struct Job {
  const X *x, *residual;
  const Norm* norm;
  const Count* counts;
  const Index* gather;
  X *total, *y;
  Matrix matrix[3];  // that read one x, and whose outputs lie side by side in y
  int rows, inputs, outputs, tiles, experts, tokens, top_k;
  float alpha, eps, limit;  // without a norm `eps` is 1, so that no squares give a factor of 1
  // What one kernel leaves for the next.
  u32* rotated;
  Unit* units;             // [matrix][split][row]
  void* shares;            // [split][row][output]
  int splits, prefetched;  // in how many parts the inputs are summed, and the most bytes of a strip to fetch early
};

// Where a split's runs begin.
DEVICE int first_run(const Job& job, int split) { return u32(job.inputs + 127) / 128 * split / job.splits; }

DEVICE Unit* units_of(const Job& job, int matrix, int split) {
  return job.units + i64(matrix * job.splits + split) * job.rows;
}

// A run of outputs.
struct Tile {
  int matrix = 0, first, column;

  DEVICE Tile(const Job& job, int number) : first(128 * number), column(first) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const int outputs = job.matrix[m].outputs, spare = outputs % 128;
      if (matrix == m && first >= outputs) ++matrix, first -= outputs + spare, column -= spare;
    }
  }

  // Past the matrix, its last strip: those sums are never stored.
  DEVICE const u32* strip(const Job& job, int expert, int number) const {
    const int strips = job.matrix[matrix].outputs / 16;
    return job.matrix[matrix].bits +
           (i64(expert) * strips + min(first / 16 + number, strips - 1)) * (job.inputs / 64 * CHUNK_WORDS);
  }
};

// Up to `height` rows of one expert. A band past the last has none.
struct Band {
  int expert = 0, first, rows, before;  // the last counts the expert's rows in earlier bands

  static DEVICE u32 saturating_scan(u32 own, u32 most) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const u32 other = __shfl_up_sync(WARP, own, step);
      if (threadIdx.x % 32 >= step) own = min(own + other, most);
    }
    return own;
  }

  // By a whole warp. No counts can lead outside the rows.
  DEVICE Band(const Job& job, int number, int height) : first(number * height), before(first) {
    rows = GROUPED ? 0 : min(height, job.rows - first);
    u32 rows_before = 0, bands_before = 0;
#pragma unroll 1
    for (int base = 0; GROUPED && base < job.experts; base += 128) {
      u32 counts[4], sum = 0, bands = 0;
      const u32 most = job.rows, own = base + threadIdx.x % 32 * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const i64 count = own + i < job.experts ? __ldcv(job.counts + own + i) : 0;
        counts[i] = min(max(count, 0ll), i64(most)), sum = min(sum + counts[i], most);
      }
      const u32 end = min(rows_before + saturating_scan(sum, most), most), previous = __shfl_up_sync(WARP, end, 1);
      u32 start = threadIdx.x % 32 ? previous : rows_before, at = start;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        counts[i] = min(counts[i], end - at), at += counts[i], bands += (counts[i] + height - 1) / height;
      const u32 bands_end = height == 1 ? end : bands_before + saturating_scan(bands, most);
      if (const u32 reached = __ballot_sync(WARP, bands_end > number)) {
        u32 skipped = number - (bands_end - bands), count = counts[0], index = own;
#pragma unroll
        for (int i = 1; i < 4; ++i)
          if (const u32 taken = (count + height - 1) / height; skipped >= taken)
            skipped -= taken, start += count, count = counts[i], ++index;
        const int owner = __ffs(reached) - 1;
        expert = __shfl_sync(WARP, index, owner), before = __shfl_sync(WARP, skipped, owner) * height;
        first = __shfl_sync(WARP, start, owner) + before;
        rows = min(height, int(__shfl_sync(WARP, count, owner)) - before);
        return;
      }
      rows_before = __shfl_sync(WARP, end, 31), bands_before = __shfl_sync(WARP, bands_end, 31);
    }
  }
};

// The row of x that a row reads, or -1 if `gather` points outside x.
DEVICE int token_of(const Job& job, int row) {
  if (!GROUPED || !job.gather) return row;
  const i64 gate = job.gather[row];
  return gate >= 0 && gate < job.tokens * job.top_k ? int(gate) / job.top_k : -1;
}

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T values[4];
  DEVICE float operator[](int i) const { return widen(values[i]); }
};
template <class T>
DEVICE Four<T> four_at(const T* from) {
  return *reinterpret_cast<const Four<T>*>(from);
}
DEVICE uint2 narrowed(const float (&v)[4]) { return {pair_of<X>(v[0], v[1]), pair_of<X>(v[2], v[3])}; }

// Sylvester's orthonormal matrix, on the run or on each of its halves.
DEVICE void hadamard(float (&v)[4], int block) {
  const float unit = block == 128 ? 0.08838834764831845f : 0.125f;
  const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
  v[0] = (a + c) * unit, v[1] = (b + d) * unit, v[2] = (a - c) * unit, v[3] = (b - d) * unit;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float mixed = fmaf(threadIdx.x & bit ? -1.0f : 1.0f, v[i], __shfl_xor_sync(WARP, v[i], bit));
      if (bit < 16 || block == 128) v[i] = mixed;
    }
}

// As bits, which order sizes as floats do, but put NaN above them all.
DEVICE u32 largest(const float (&v)[4], u32 so_far = 0x0D000000) {
#pragma unroll
  for (int i = 0; i < 4; ++i) so_far = max(so_far, __float_as_uint(v[i]) & 0x7FFFFFFF);
  return so_far;
}

DEVICE float warp_sum(float v) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) v += __shfl_xor_sync(WARP, v, bit);
  return v;
}

// An RMS norm's factor is one number a row, so it waits for the product.
DEVICE float norm_factor(const Job& job, float squares) { return rsqrtf(__fdividef(squares, job.inputs) + job.eps); }

// A lane's four features of a run, for N rows. Loading and using them are apart, so that work can lie between.
template <int N>
struct Inputs {
  Four<X> first[N], second[N];
  Four<InScale> su;
  Four<Norm> norm;
  int feature;

  DEVICE void load(const Job& job, const InScale* scales, int token, int run) {
    feature = 128 * run + threadIdx.x % 32 * 4;
    const int at = min(feature, job.inputs - 4);
    su = four_at(scales + at);
    if (NORMS) norm = four_at(job.norm + at);
#pragma unroll
    for (int r = 0; r < N; ++r) {
      const i64 row = i64(min(max(token, 0) + r, job.tokens - 1)) * job.inputs;
      const X* from = job.x + (GATE ? 2 * row : row) + (GATE == INTERLEAVED ? 2 * at : at);
      first[r] = four_at(from);
      if (GATE || ADDS) second[r] = four_at(ADDS ? job.residual + row + at : from + (GATE == HALVES ? job.inputs : 4));
    }
  }

  static DEVICE float gated(const Job& job, float gate, float up) {  // comparisons keep a NaN, which fminf would drop
    gate = gate > job.limit ? job.limit : gate, up = up > job.limit ? job.limit : up < -job.limit ? -job.limit : up;
    return __fdividef(gate, 1 + __expf(-job.alpha * gate)) * (GATE == INTERLEAVED ? up + 1 : up);
  }

  // Row r, transformed, but for the norm's factor. `total` is where its sum with the residual goes, if anywhere.
  DEVICE void rotate(float (&v)[4], const Job& job, int r, int block, X* total, float& squares) const {
    const bool is_real = feature < job.inputs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Four<X>& both = i < 2 ? first[r] : second[r];
      v[i] = GATE == INTERLEAVED ? gated(job, both[i % 2 * 2], both[i % 2 * 2 + 1])
             : GATE              ? gated(job, first[r][i], second[r][i])
             : ADDS              ? fmaf(first[r][i], job.alpha, second[r][i])
                                 : first[r][i];
    }
    if (ADDS) {
      const uint2 sum = narrowed(v);
      if (total && is_real) *reinterpret_cast<uint2*>(total + feature) = sum;
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] = widen(X{(unsigned short)((i < 2 ? sum.x : sum.y) >> i % 2 * 16)});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (NORMS && is_real) squares += v[i] * v[i];
      v[i] = is_real ? v[i] * (NORMS ? su[i] * norm[i] : su[i]) : 0;
    }
    hadamard(v, block);
  }
};

// A lane's four features of a tile.
struct Outputs {
  Four<OutScale> sv;
  Four<Bias> bias = {};
  int block, column;
  bool is_real;

  DEVICE Outputs(const Job& job, const Tile& tile, int expert) {
    const Matrix& matrix = job.matrix[tile.matrix];
    const int own = threadIdx.x % 32 * 4;
    const i64 at = i64(expert) * matrix.outputs + min(tile.first + own, matrix.outputs - 4);
    block = matrix.out_block, column = tile.column + own, is_real = tile.first + own < matrix.outputs;
    sv = four_at(matrix.sv + at);
    if (matrix.bias) bias = four_at(matrix.bias + at);
  }

  // By one thread.
  static DEVICE void prefetch_for(const Job& job, const Tile& tile, int expert) {
    const Matrix& matrix = job.matrix[tile.matrix];
    const int count = min(matrix.outputs - tile.first, 128);
    prefetch(matrix.sv + i64(expert) * matrix.outputs + tile.first, count * sizeof(OutScale));
  }

  DEVICE void store(const Job& job, int row, const float (&v)[4], bool wanted = true) const {
    if (is_real && wanted) *reinterpret_cast<uint2*>(job.y + i64(row) * job.outputs + column) = narrowed(v);
  }

  DEVICE void finish(const Job& job, int row, float (&v)[4], float factor, bool wanted = true) const {
    hadamard(v, block);
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = fmaf(v[i] * factor, sv[i], bias[i]);
    store(job, row, v, wanted);
  }

  // For finish.cu.
  DEVICE void share(const Job& job, int row, const float (&v)[4]) const {
    float* to = static_cast<float*>(job.shares) + (i64(blockIdx.y) * job.rows + row) * job.outputs + column;
    if (is_real) *reinterpret_cast<float4*>(to) = {v[0], v[1], v[2], v[3]};
  }
};

// A lane's four products of a row, as its splits come in.
struct Total {
  float v[4] = {}, squares = 0;

  template <class T>
  DEVICE void add(const T* sums, const Unit unit) {
    const Four<T> four = four_at(sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = fmaf(four[i] - unit.centre, unit.step, v[i]);
    squares += unit.squares;
  }
};
