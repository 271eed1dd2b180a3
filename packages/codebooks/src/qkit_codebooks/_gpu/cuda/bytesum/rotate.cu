// The steps before a product of many rows. A block takes one row for one matrix, and each warp up to RUNS of its runs.
//
// The result is float16, at a scale for each row that `factors` undoes: bfloat16 would cost three bits. If CHUNKED it
// is [matrix][chunk][row][64], as many_rows.cu copies it: a chunk's inputs are in the order of a lane's weights, and
// its 16-byte piece i lies at i ^ r % 8 in an expert's row r. Otherwise it is [matrix][row][input].

extern "C" __global__ void __launch_bounds__(1024) rotate(const __grid_constant__ Job job) {
  u32* tops = reinterpret_cast<u32*>(shared_memory);
  float* all_squares = reinterpret_cast<float*>(tops + 32);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, row = blockIdx.x;
  const Matrix& matrix = job.matrix[blockIdx.y];
  if (!GROUPED && row == 0 && threadIdx.x == 0)
    prefetch(matrix.su, job.inputs * sizeof(InScale)), prefetch(job.norm, NORMS * job.inputs * sizeof(Norm));
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const int token = token_of(job, row);
  const Band band(job, row, 1);
  if (!band.rows) {  // no product will write it
    for (int i = threadIdx.x; i < job.outputs / 4; i += blockDim.x)
      reinterpret_cast<uint2*>(job.y + i64(row) * job.outputs)[i] = {0, 0};
    return;
  }
  float v[RUNS][4], squares = 0;
  u32 top = 0;
  constexpr int TOGETHER = RUNS < 4 ? RUNS : RUNS == 4 ? 4 : 2;  // runs whose loads overlap
#pragma unroll
  for (int first = 0; first < RUNS; first += TOGETHER) {
    Inputs<1> inputs[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i)
      inputs[i].load(job, matrix.su + i64(band.expert) * job.inputs, token, (first + i) * warps + warp);
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      X* total = blockIdx.y ? nullptr : job.total + i64(row) * job.inputs;
      inputs[i].rotate(v[first + i], job, 0, matrix.in_block, total, squares);
      top = max(top, largest(v[first + i]));
    }
  }
  tops[warp] = __reduce_max_sync(WARP, top);
  if (NORMS) all_squares[warp] = warp_sum(squares);
  __syncthreads();
  // For the library's product, whose sums are float16 too, the limit is one that no weights can take past its range.
  const float limit = CHUNKED ? 16384.0f : 8188.0f / job.inputs;
  const float peak = __uint_as_float(__reduce_max_sync(WARP, tops[min(lane, warps - 1)])), grow = limit / peak;
  if (warp == 0) {
    const float factor = peak / limit * norm_factor(job, NORMS ? warp_sum(lane < warps ? all_squares[lane] : 0) : 0);
    if (lane == 0) job.factors[i64(blockIdx.y) * job.rows + row] = token < 0 ? kInfinity - kInfinity : factor;
  }

  u32* out = job.rotated + i64(blockIdx.y) * job.rows * (job.inputs / 2);
#pragma unroll
  for (int i = 0; i < RUNS; ++i) {
    const int chunk = 2 * (i * warps + warp) + lane / 16;
    if (64 * chunk >= job.inputs) continue;
    const u32 pairs[] = {pair_of<f16>(v[i][0] * grow, v[i][1] * grow), pair_of<f16>(v[i][2] * grow, v[i][3] * grow)};
    if (CHUNKED) {
      u32* to = out + (i64(chunk) * job.rows + row) * 32 + lane / 4 % 4;
#pragma unroll
      for (int j = 0; j < 2; ++j) to[4 * ((lane % 2 * 4 + 2 * j + lane / 2 % 2) ^ band.before % 8)] = pairs[j];
    } else {
      reinterpret_cast<uint2*>(out + i64(row) * (job.inputs / 2))[16 * chunk + lane % 16] = {pairs[0], pairs[1]};
    }
  }
}
