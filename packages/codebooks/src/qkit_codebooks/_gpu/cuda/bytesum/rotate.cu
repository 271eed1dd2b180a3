// The steps before a product of many rows. A block takes one split of a row for one matrix, and each warp up to RUNS of
// its runs. The result has a scale for each block, which its `Unit` undoes.
//
// FOR_LIBRARY it is float16, [matrix][row][input]. Otherwise it is [matrix][chunk][column][128 bytes] in whole runs, as
// many_rows.cu copies it. A row is one column of float16 (bfloat16 would cost three bits), or two `Framed` ones. A
// chunk's inputs are in the order of a lane's weights, and its 16-byte piece i lies at i ^ c % 8 in a band's column c.

enum { FOR_LIBRARY, FOR_FLOATS, FOR_INTEGERS };

extern "C" __global__ void __launch_bounds__(1024) rotate(const __grid_constant__ Job job) {
  u32* tops = reinterpret_cast<u32*>(shared_memory);
  float* all_squares = reinterpret_cast<float*>(tops + 32);
  int* centres = reinterpret_cast<int*>(tops + 64);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, row = blockIdx.x;
  const int number = blockIdx.y / job.splits, split = blockIdx.y % job.splits;
  const int begin = first_run(job, split), end = first_run(job, split + 1);
  const Matrix& matrix = job.matrix[number];
  if (!GROUPED && row == 0 && threadIdx.x == 0) {
    const int count = min(128 * end, job.inputs) - 128 * begin;
    prefetch(matrix.su + 128 * begin, count * sizeof(InScale));
    prefetch(job.norm + 128 * begin, NORMS * count * sizeof(Norm));
  }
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
  constexpr int TOGETHER = RUNS <= 4 ? RUNS : 2;  // runs whose loads overlap
#pragma unroll
  for (int first = 0; first < RUNS; first += TOGETHER) {
    Inputs<1> inputs[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      const int run = begin + (first + i) * warps + warp;  // one past the inputs gives zeros
      inputs[i].load(job, matrix.su + i64(band.expert) * job.inputs, token, run < end ? run : job.inputs);
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      X* total = number ? nullptr : job.total + i64(row) * job.inputs;
      inputs[i].rotate(v[first + i], job, 0, matrix.in_block, total, squares);
      top = max(top, largest(v[first + i]));
    }
  }
  tops[warp] = __reduce_max_sync(WARP, top);
  if (NORMS) all_squares[warp] = warp_sum(squares);
  __syncthreads();
  // For the library's product, whose sums are float16 too, the limit is one that no weights can take past its range.
  const float limit = FOR == FOR_LIBRARY ? 8188.0f / job.inputs : FOR == FOR_FLOATS ? 16384 : Framed::LIMIT;
  const float peak = __uint_as_float(__reduce_max_sync(WARP, tops[min(lane, warps - 1)])), grow = limit / peak;

  int centre = 0;
#pragma unroll
  for (int i = 0; i < RUNS; ++i) {
    const int run = begin + i * warps + warp, chunk = 2 * run + lane / 16;
    if (run >= end) continue;
    const auto pair = [&](int j) { return pair_of<f16>(v[i][2 * j] * grow, v[i][2 * j + 1] * grow); };
    if constexpr (FOR == FOR_LIBRARY) {
      uint2* to = reinterpret_cast<uint2*>(job.rotated + (i64(number) * job.rows + row) * (job.inputs / 2));
      if (64 * chunk < job.inputs) to[16 * chunk + lane % 16] = {pair(0), pair(1)};
    } else {
      constexpr int WIDE = FOR == FOR_INTEGERS ? 2 : 1;
      const int chunks = (job.inputs + 127) / 128 * 2;
      u32* to = job.rotated + (i64(number * chunks + chunk) * job.rows + row) * 32 * WIDE + lane / 4 % 4;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int piece = (lane % 2 * 4 + 2 * j + lane / 2 % 2) ^ WIDE * band.before % 8;
        if constexpr (FOR == FOR_INTEGERS) {
          const Framed framed(v[i][2 * j] * grow, v[i][2 * j + 1] * grow);
          to[4 * piece] = framed.high, to[32 + 4 * (piece ^ 1)] = framed.low, centre += framed.centre;
        } else {
          to[4 * piece] = pair(j);
        }
      }
    }
  }
  if (FOR == FOR_INTEGERS) centres[warp] = __reduce_add_sync(WARP, centre), __syncthreads();
  if (warp) return;
  if (FOR == FOR_INTEGERS) centre = __reduce_add_sync(WARP, lane < warps ? centres[lane] : 0);
  if (NORMS) squares = warp_sum(lane < warps ? all_squares[lane] : 0);
  const float step = peak / limit * (FOR == FOR_LIBRARY ? 1 : FOR == FOR_FLOATS ? LaneBits::PAIR_UNIT : Framed::UNIT);
  if (lane == 0)
    units_of(job, number, split)[row] = {token < 0 ? kInfinity - kInfinity : step, 255.0f * centre, squares};
}
