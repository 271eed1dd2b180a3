// A layer's transform, of any size N = 64 * height, with what comes before it in a decoder block folded in. One launch
// serves up to three layers, and one block a row of one of them. Results have 16 bits.
//
// A row is a matrix X [height, 64], and M x is left · X · Sylvester(64) / sqrt(N). Warp w makes rows 16 w ... 16 w + 15:
//
//   load 8 neighbours a thread -> float16 -> left · X on tensor cores
//     -> butterflies on bits 3-5, which number a thread's own accumulators -> store 8 neighbours a thread
//
// The butterflies on bits 0-2 go where a thread has its neighbours in float32: first on the way in, last on the way out.
// X is divided by the power of two that brings its largest entry into [0.5, 1), so any finite row fits float16. A
// float16 product is copied as it is.
//
// INWARD: X is the scales times the input, and leaves still divided; the divisor goes to `row_scale`. With GATED the
// input is silu(gate) * up, of the two halves of x. With ADDS it is residual + ALPHA * x, which also goes to
// `total`. With NORMS it is then RMS-normalised, the row's own factor going to `row_scale` too.
// Outward: `row_scale`, the scales and the bias are applied last.
//
// Also defined by the launcher: TILES (of 16 rows, in the tallest X), EPS, the types In, Out, Scale and Extra (of the
// norm or the bias), and FEW: there are few rows, so each takes a block for every four tiles, and `left` is read before
// the wait.

constexpr int THREADS = 32 * TILES, PITCH = 9;      // in 16 bytes: the spare one keeps ldmatrix free of bank conflicts
constexpr bool ROOMY = FEW && TILES <= 16;          // in registers
constexpr int SPARE = ROOMY ? 16 : INWARD ? 2 : 8;  // for fragments of `left`, as measured
constexpr int EARLY = TILES > 16 ? 0 : TILES < SPARE ? TILES : SPARE;  // those that are read in advance

template <class T>
struct alignas(16) Eight {
  u32 word[2 * sizeof(T)];
};

struct Part {
  const Eight<In>* x;
  Eight<Out>* out;
  const Eight<Scale>* scales;
  const Eight<Extra>* extra;
  const uint4* left;  // A fragments: [tile of rows][tile of columns][lane]
  float* row_scale;
  i64 height;
};

struct Job {
  const Eight<In>* residual;
  Eight<In>* total;
  i64 x_pitch, out_pitch, parts;
  i64 chunk_pitch;  // if not 0, INWARD leaves its result as tall.cu reads it
  Part part[3];
};

template <class T>
__device__ __forceinline__ void load(const Eight<T>* from, float (&v)[8]) {
  const Eight<T> values = *from;
  for (int i = 0; i < 8; ++i)
    if constexpr (same_type<T, f32>)
      v[i] = __uint_as_float(values.word[i]);
    else if constexpr (same_type<T, bf16>)
      v[i] = __uint_as_float(i % 2 ? values.word[i / 2] & 0xFFFF0000 : values.word[i / 2] << 16);
    else
      v[i] = widen(f16{static_cast<unsigned short>(values.word[i / 2] >> 16 * (i % 2))});
}

template <class T>
__device__ __forceinline__ Eight<T> narrowed(const float (&v)[8]) {
  Eight<T> values;
  for (int i = 0; i < 4; ++i) values.word[i] = pair_of<T>(v[2 * i], v[2 * i + 1]);
  return values;
}

template <int STRIDE>
__device__ __forceinline__ void butterflies(float* v) {
#pragma unroll
  for (int bit = 1; bit < 8; bit *= 2)
    for (int i = 0; i < 8; ++i)
      if (!(i & bit)) {
        const float a = v[i * STRIDE], b = v[(i | bit) * STRIDE];
        v[i * STRIDE] = a + b, v[(i | bit) * STRIDE] = a - b;
      }
}

// L2 is coherent, so this may come before the wait.
__device__ __forceinline__ void prefetch(const void* start, int bytes) {
  for (int at = 128 * threadIdx.x; start && at < bytes; at += 128 * THREADS)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(start) + at));
}

// Eight entries of X. Adds their share to the sum of squares that the norm needs.
__device__ __forceinline__ void read(const Job& job, const Part& part, i64 row, int unit, float (&v)[8], Eight<In>& sum,
                                     float& squares) {
  const int units = 8 * part.height;
  float other[8];
  load(part.x + row * job.x_pitch + unit, v);
  if (!INWARD) return;
  if (GATED) {
    load(part.x + row * job.x_pitch + units + unit, other);
    for (int i = 0; i < 8; ++i) v[i] = __fdividef(v[i], 1 + __expf(-v[i])) * other[i];
  } else if (ADDS) {
    load(job.residual + row * units + unit, other);
    for (int i = 0; i < 8; ++i) v[i] = v[i] * ALPHA + other[i];
    sum = narrowed<In>(v);
    load(&sum, v);
  }
  if (NORMS) {
    load(part.extra + unit, other);
    for (int i = 0; i < 8; ++i) squares += v[i] * v[i], v[i] *= other[i];
  }
  load(part.scales + unit, other);
  for (int i = 0; i < 8; ++i) v[i] *= other[i];
}

// Fills X, and returns what it was divided by. In thread 0 that includes the norm's factor.
__device__ __forceinline__ float scale_row(const Job& job, const Part& part, i64 row, bool stores_total,
                                           Eight<f16>* X) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, units = 8 * part.height;
  int* peaks = reinterpret_cast<int*>(X + 16 * TILES * PITCH);
  float* partial_squares = reinterpret_cast<float*>(peaks + 32);
  float v[4][8], squares = 0;
  Eight<In> total[4];
  int peak = 0;  // magnitudes order like their bit patterns
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    // A thread past the end reads the last unit again, so that no branch holds the loads back.
    const int unit = j * THREADS + threadIdx.x;
    float own = 0;
    read(job, part, row, min(unit, units - 1), v[j], total[j], own);
    if (unit < units) squares += own;
    for (int i = 0; i < 8; ++i) peak = max(peak, __float_as_int(v[j][i]) & 0x7FFFFFFF);
  }
  for (int j = 0; j < 4; ++j)
    if (const int unit = j * THREADS + threadIdx.x; ADDS && unit < units && stores_total)
      job.total[row * units + unit] = total[j];
  peak = __reduce_max_sync(~0u, peak);
  if (NORMS)
    for (int apart = 16; apart; apart /= 2) squares += __shfl_xor_sync(~0u, squares, apart);
  if (lane == 0) peaks[warp] = peak, partial_squares[warp] = squares;
  __syncthreads();
  const int exponent = min(max(__reduce_max_sync(~0u, peaks[lane % TILES]) >> 23, 7), 252);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int unit = j * THREADS + threadIdx.x;
    for (int i = 0; i < 8; ++i) v[j][i] = unit < units ? v[j][i] * __int_as_float((253 - exponent) << 23) : 0;
    if (INWARD) butterflies<1>(v[j]);
    X[unit / 8 * PITCH + unit % 8] = narrowed<f16>(v[j]);
  }
  const float divisor = __int_as_float((exponent + 1) << 23);
  if (!NORMS || threadIdx.x) return divisor;
  squares = 0;
  for (int w = 0; w < TILES; ++w) squares += partial_squares[w];
  return divisor * rsqrtf(squares / (8 * units) + EPS);
}

__device__ __forceinline__ void copy_row(const Job& job, const Part& part, i64 row, Eight<f16>* X) {
  const Eight<In>* from = part.x + row * job.x_pitch + threadIdx.x;
  X += threadIdx.x / 8 * PITCH + threadIdx.x % 8;
#pragma unroll
  for (int j = 0; j < 4; ++j, from += THREADS, X += THREADS / 8 * PITCH) {
    const bool real = j * THREADS + threadIdx.x < 8 * int(part.height);
    copy_async(__cvta_generic_to_shared(X), from, real);
    if (!real) *X = {};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, FEW || TILES > 24 ? 1 : 24 / TILES)
    factored(const __grid_constant__ Job job) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, index = blockIdx.x % u32(job.parts);
  const i64 row = blockIdx.x / u32(job.parts);
  const Part& part = job.part[index];
  const int units = 8 * part.height, tiles = (int(part.height) + 15) / 16;
  const bool multiplies = warp < tiles && (!FEW || warp / 4 == blockIdx.y);
  Eight<f16>* X = reinterpret_cast<Eight<f16>*>(shared_memory);

  const uint4* left = part.left + warp * tiles * 32 + lane;
  uint4 early[EARLY + 1];
  const auto read_early = [&] {
    for (int k = 0; k < EARLY; ++k) early[k] = __ldg(left + min(k, tiles - 1) * 32);
  };
  if (FEW && multiplies) read_early();
  if (FEW) prefetch(part.scales, units * sizeof(Eight<Scale>)), prefetch(part.extra, units * sizeof(Eight<Extra>));
  wait_for_earlier_kernels();
  let_next_kernel_start();  // only now: matmul.cu takes its own start as proof that earlier kernels are done

  float factor = INWARD ? 1 : part.row_scale[row];
  if constexpr (!INWARD && same_type<In, f16>)
    copy_row(job, part, row, X);
  else
    factor *= scale_row(job, part, row, index + blockIdx.y == 0, X);
  if (INWARD && threadIdx.x + blockIdx.y == 0) part.row_scale[row] = factor;
  if (!FEW && multiplies) read_early();
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  float sums[32] = {};  // [tile of 8 columns][4]
  const u32 base = __cvta_generic_to_shared(X + lane % 16 * PITCH + lane / 16);
  if (multiplies) {
#pragma unroll
    for (int k = 0; k < TILES; ++k) {  // past a short X's last tile its rows are zeros
      const uint4 words = k < EARLY ? early[min(k, EARLY)] : __ldg(left + min(k, tiles - 1) * 32);
      const u32 a[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        u32 b[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                     : "r"(base + 16 * (16 * k * PITCH + 2 * pair)));
        mma<f16>(sums + 8 * pair, a, b[0], b[1]), mma<f16>(sums + 8 * pair + 4, a, b[2], b[3]);
      }
    }
  }
  const int first = 128 * warp + lane;  // the thread stores this unit, and those 32, 64 and 96 on
  Eight<Scale> scales[4];
  const auto read_scales = [&](int j) { scales[j] = part.scales[min(first + 32 * j, units - 1)]; };
  if (!INWARD && multiplies && ROOMY)
    for (int j = 0; j < 4; ++j) read_scales(j);
  __syncthreads();  // a warp's results go over its own rows of X
  if (!multiplies) return;
  const float norm = rsqrtf(8 * units);
  for (int c = 0; c < 4; ++c) butterflies<4>(sums + c);
  Eight<Out>* out = part.out + row * job.out_pitch;
  if constexpr (INWARD) {
    for (int j = 0; j < 8; ++j)
      for (int half = 0; half < 2; ++half) {
        const float* two = sums + 4 * j + 2 * half;
        X[(16 * warp + 8 * half + lane / 4) * PITCH + j].word[lane % 4] = pair_of<f16>(two[0] * norm, two[1] * norm);
      }
    __syncwarp();
    Eight<f16>* own = reinterpret_cast<Eight<f16>*>(out) + (job.chunk_pitch ? lane ^ row : lane) % 8;
    for (int unit = first, j = 0; j < 4; ++j, unit += 32)
      if (unit < units) own[unit / 8 * (job.chunk_pitch ? job.chunk_pitch : 8)] = X[unit / 8 * PITCH + unit % 8];
    return;
  }
  // In float32, so that the result is rounded once. There is room for eight rows at a time.
  Eight<f32>* wide = reinterpret_cast<Eight<f32>*>(X + 16 * warp * PITCH);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j % 2 == 0) {
      if (!ROOMY) read_scales(j), read_scales(j + 1);
      __syncwarp();
      for (int i = 0; i < 8; ++i)
        reinterpret_cast<float2*>(wide + lane / 4 * PITCH + i)[lane % 4] = {sums[4 * i + j], sums[4 * i + j + 1]};
      __syncwarp();
    }
    const int unit = first + 32 * j;
    float y[8], other[8];
    load(wide + (j % 2 * 4 + lane / 8) * PITCH + lane % 8, y);
    butterflies<1>(y);
    load(scales + j, other);
    for (int i = 0; i < 8; ++i) y[i] = y[i] * (norm * factor) * other[i];
    if (part.extra) {
      load(part.extra + min(unit, units - 1), other);
      for (int i = 0; i < 8; ++i) y[i] += other[i];
    }
    if (unit < units) out[unit] = narrowed<Out>(y);
  }
}
