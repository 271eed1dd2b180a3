// The transform of a power-of-two size N, in float32, with the scales and bias of a layer fused in. One block a row.
//
// A row is N / 4 float4s, eight to a thread. In each round a thread holds the eight whose indices differ in three
// neighbouring bits, and does those bits' butterflies in registers; rounds trade values through shared memory.
//
// Defined by the launcher: LOG_THREADS (N = 32 << LOG_THREADS, from 7 to 9), NORM (1 / sqrt(N)), the types In, Out,
// Scale and Bias, and INWARD. If that is set, the scales come first, and the row leaves divided by the power of two
// that brings its largest input into [0.5, 1), which goes to `row_scale`. Otherwise `row_scale`, the scales and the
// bias, each if given, are applied last.

constexpr int THREADS = 1 << LOG_THREADS, UNITS = 8 * THREADS;

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

// The j-th unit of this thread in the round that works on bits low ... low + 2.
__device__ __forceinline__ int unit(int low, int j) {
  return (threadIdx.x >> low << (low + 3)) | j << low | (threadIdx.x & ((1 << low) - 1));
}

__device__ __forceinline__ void butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b, a = sum;
}

__device__ __forceinline__ void butterflies(Four<float> (&v)[8], int first_bit) {
#pragma unroll
  for (int bit = first_bit; bit < 3; ++bit)
    for (int j = 0; j < 8; ++j)
      if (!(j >> bit & 1))
        for (int i = 0; i < 4; ++i) butterfly(v[j].at[i], v[j | 1 << bit].at[i]);
}

// A thread overwrites only what it read last, so one barrier is enough. The XOR keeps the round of bit 0 conflict-free.
__device__ __forceinline__ void trade(Four<float> (&v)[8], int from, int to) {
  Four<float>* row = reinterpret_cast<Four<float>*>(shared_memory);
  const auto place = [](int u) { return u ^ (u >> 3 & 7); };
  for (int j = 0; j < 8; ++j) row[place(unit(from, j))] = v[j];
  __syncthreads();
  for (int j = 0; j < 8; ++j) v[j] = row[place(unit(to, j))];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    transform(const Four<In>* x, const Four<Scale>* scales, const Four<Bias>* bias, float* row_scale, Four<Out>* out) {
  int* peaks = reinterpret_cast<int*>(shared_memory + 16 * UNITS);
  x += i64(blockIdx.x) * UNITS, out += i64(blockIdx.x) * UNITS;
  wait_for_earlier_kernels();
  let_next_kernel_start();  // only now: matmul.cu takes its own start as proof that earlier kernels are done

  Four<float> v[8];
  int peak = 0;  // magnitudes order like their bit patterns
  float factor = !INWARD && row_scale ? row_scale[blockIdx.x] : 1;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const Four<In> input = x[unit(LOG_THREADS, j)];
    for (int i = 0; i < 4; ++i) v[j].at[i] = widen(input.at[i]) * NORM;
    if (INWARD) {
      const Four<Scale> scale = scales[unit(LOG_THREADS, j)];
      for (int i = 0; i < 4; ++i)
        v[j].at[i] *= widen(scale.at[i]), peak = max(peak, __float_as_int(v[j].at[i]) & 0x7FFFFFFF);
    }
    butterfly(v[j].at[0], v[j].at[1]), butterfly(v[j].at[2], v[j].at[3]);
    butterfly(v[j].at[0], v[j].at[2]), butterfly(v[j].at[1], v[j].at[3]);
  }
  if (INWARD) {
    peak = __reduce_max_sync(~0u, peak);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  }
  constexpr int LAST = LOG_THREADS - 3;
  butterflies(v, 0), trade(v, LOG_THREADS, 0);
  butterflies(v, 0), trade(v, 0, 3);
  butterflies(v, 0), trade(v, 3, LAST);
  butterflies(v, 6 - LAST);

  if (INWARD) {
    peak = __reduce_max_sync(~0u, peaks[threadIdx.x % (THREADS / 32)]);
    const int exponent = min(max(__float_as_int(__int_as_float(peak) * (1 / NORM)) >> 23, 7), 252);
    factor = __int_as_float((253 - exponent) << 23);
    if (threadIdx.x == 0) row_scale[blockIdx.x] = __int_as_float((exponent + 1) << 23);
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    for (int i = 0; i < 4; ++i) v[j].at[i] *= factor;
    if (!INWARD && scales) {
      const Four<Scale> scale = scales[unit(LAST, j)];
      for (int i = 0; i < 4; ++i) v[j].at[i] *= widen(scale.at[i]);
    }
    if (!INWARD && bias) {
      const Four<Bias> offset = bias[unit(LAST, j)];
      for (int i = 0; i < 4; ++i) v[j].at[i] += widen(offset.at[i]);
    }
    Four<Out> result;
    for (int i = 0; i < 4; ++i) result.at[i] = narrow<Out>(v[j].at[i]);
    out[unit(LAST, j)] = result;
  }
}
