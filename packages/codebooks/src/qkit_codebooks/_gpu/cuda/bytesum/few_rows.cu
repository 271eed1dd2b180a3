// A whole layer for up to ROWS ≤ 4 rows, in one launch and with no weight ever decoded.
//
// w·x = b·(Fᵀx) for a hash's bytes b, so the frame moves to the activations and the hashes are mma's left operand as
// they are. Fᵀx has 16 bits, at a scale for each run, and takes two int8 columns: the high bytes and the low.
//
// A block takes a tile, or for experts a tile of one row, over the runs of its split. Each warp transforms its own runs,
// and has AHEAD strips of one on their way. With CLUSTERS the splits meet in the first block; otherwise in finish.cu.

constexpr int MOST_WARPS = 8, MOST_SPLITS = 8, RUN_WORDS = 128 / V, STEPS = 8 / V;  // of mma, in a chunk

struct Share {
  float sums[128], squares, spare[7];
};
struct Shared {
  u32 columns[MOST_WARPS][2 * ROWS][RUN_WORDS + 4];  // the spare words keep the columns on different banks
  Share of_warp[MOST_WARPS][ROWS], of_split[MOST_SPLITS][ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "plans.py must mirror Shared");

// What turns a row's integer sums over a run into its products.
struct Unit {
  float step;
  int centre;
};

DEVICE constexpr int widest_column(int i = 0) {
  const int a = frame(0, i % 4), b = frame(1, i % 4), own = (a < 0 ? -a : a) + (b < 0 ? -b : b);
  return i == 4 ? 0 : own > widest_column(i + 1) ? own : widest_column(i + 1);
}

// Writes a row's two columns. A row that is not finite gets a step that is not, and so do all its outputs.
DEVICE Unit spread(const float (&v)[4], u32* high, u32* low) {
  constexpr float LIMIT = 32000 / widest_column();  // with which a run's sum fits 32 bits
  const float top = __uint_as_float(__reduce_max_sync(WARP, largest(v))), grow = __fdividef(LIMIT, top);
  const int lane = threadIdx.x % 32, first_pair = lane / 4 * 8 + lane % 2 * 4 + lane / 2 % 2;
  int total = 0;
#pragma unroll
  for (int i = 0; i < 4; i += V) {
    const int a = __float2int_rn(v[i] * grow), b = V == 2 ? __float2int_rn(v[i + V - 1] * grow) : 0;
    u32 q[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) q[j] = frame(0, j) * a + frame(1, j) * b + 128;
    const u32 front = pick_bytes(q[0], q[1], 0x5140), back = pick_bytes(q[2], q[3], 0x5140);
    const int at = (2 * (first_pair + i / 2 * 2) + i % 2) / V;
    high[at] = pick_bytes(front, back, 0x7632), low[at] = pick_bytes(front, back, 0x5410) ^ 0x80808080;
    total += frame_sum(0) / 2 * a + frame_sum(1) / 2 * b;
  }
  return {top * (1 / (LIMIT * 128 * V)), 255 * __reduce_add_sync(WARP, total)};
}

DEVICE void multiply(int (&c)[4], const LaneBits& bits, const u32* right) {
#pragma unroll
  for (int m = 0; m < STEPS; ++m) {
    const int first = V == 2 ? 4 * m : m / 2 * 8 + m % 2 * 2, down = 4 / V;
    const u32 left[4] = {bits.hash(first), bits.hash(first + down), bits.hash(first + 1), bits.hash(first + down + 1)};
    mma_bytes(c, left, right[2 * m], right[2 * m + 1]);
  }
}

DEVICE void add_shares(float (&v)[4], float& squares, const Share (*shares)[ROWS], int count, int row) {
  v[0] = v[1] = v[2] = v[3] = squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (i < count) add_four(v, shares[i][row].sums + threadIdx.x % 32 * 4), squares += NORMS ? shares[i][row].squares : 0;
}

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, BLOCKS) few_rows(const __grid_constant__ Job job) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  const int row = GROUPED ? blockIdx.x / job.tiles : 0, number = blockIdx.x - row * job.tiles;
  const int chunks = job.inputs / 64, runs = (chunks + 1) / 2;
  const int begin = runs * blockIdx.y / job.splits, end = runs * (blockIdx.y + 1) / job.splits;
  const bool meets = CLUSTERS && job.splits > 1;
  const Tile tile(job, number);
  const Matrix& matrix = job.matrix[tile.matrix];
  if (meets) cluster_started();

  if (job.prefetched) {  // the counts may not be final yet, but a wrong guess only wastes the prefetch
    const int expert = Band(job, row, 1).expert, own = min(2 * end, chunks) - 2 * begin;
    for (int strip = warp; strip < 8 && lane == 0; strip += warps)
      prefetch(tile.strip(job, expert, strip) + 2 * begin * CHUNK_WORDS, min(own * 4 * CHUNK_WORDS, job.prefetched));
    if (threadIdx.x == 0) {
      prefetch(matrix.su + i64(expert) * job.inputs + 128 * begin, own * 64 * sizeof(InScale));
      prefetch(job.norm + 128 * begin, NORMS * own * 64 * sizeof(Norm));
    }
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const int token = token_of(job, row);
  const Band band(job, row, ROWS);
  const int last = band.rows ? end : begin;
  const u32* bits = tile.strip(job, band.expert, 0) + lane * K;
  const InScale* su = matrix.su + i64(band.expert) * job.inputs;
  const int pitch = chunks * CHUNK_WORDS, upper = tile.first + 128 <= matrix.outputs ? 4 * pitch : 0;
  u32 ring[AHEAD][2][K];
  const auto fetch = [&](int strip, int run) {  // past the end of either side it repeats, and no sum keeps that
    const u32* from = bits + (strip / 4 * upper + strip % 4 * pitch + 2 * run * CHUNK_WORDS);
    load_words<K>(ring[strip % AHEAD][0], from);
    load_words<K>(ring[strip % AHEAD][1], from + (2 * run + 1 < chunks ? CHUNK_WORDS : 0));
  };
  Inputs<ROWS> inputs;
  if (begin + warp < last) {
    inputs.load(job, su, token, begin + warp);
#pragma unroll
    for (int strip = 0; strip < AHEAD; ++strip) fetch(strip, begin + warp);
  }
  if (threadIdx.x == 0) prefetch(matrix.sv + i64(band.expert) * matrix.outputs + tile.first, (upper ? 128 : 64) * sizeof(OutScale));

  float sums[8][2] = {}, squares[ROWS] = {};
#pragma unroll 1
  for (int run = begin + warp; run < last; run += warps) {
    auto& columns = shared.columns[warp];
    Unit unit;  // of the row whose sums this lane gets
    __syncwarp();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      float v[4];
      inputs.rotate(v, job, r, matrix.in_block, number == 0 && r < band.rows ? job.total + r * job.inputs : nullptr, squares[r]);
      const Unit own = spread(v, columns[2 * r], columns[2 * r + 1]);
      if (r == 0 || lane % 4 == r) unit = own;
    }
    __syncwarp();
    const bool goes_on = run + warps < last;
    if (goes_on) inputs.load(job, su, token, run + warps);
    alignas(16) u32 right[2][2 * STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      const int chunk = 2 * i / STEPS, at = 4 * i % (2 * STEPS);
      const u32* from = columns[lane / 4 % (2 * ROWS)] + (4 * chunk + lane % 4) * 2 * STEPS + at;
      *reinterpret_cast<uint4*>(right[chunk] + at) = *reinterpret_cast<const uint4*>(from);
    }
#pragma unroll
    for (int strip = 0; strip < 8; ++strip) {
      int c[4] = {0, -unit.centre, 0, -unit.centre};
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) multiply(c, LaneBits(ring[strip % AHEAD][chunk]), right[chunk]);
      if (strip + AHEAD < 8)
        fetch(strip + AHEAD, run);
      else if (goes_on)
        fetch(strip + AHEAD - 8, run + warps);
#pragma unroll
      for (int h = 0; h < 2; ++h) sums[strip][h] += int(256u * c[2 * h] + c[2 * h + 1]) * unit.step;
    }
  }

  const Outputs outputs(job, tile, band.expert);
#pragma unroll
  for (int i = 0; i < 16; ++i)
    if (lane % 4 < ROWS) shared.of_warp[warp][lane % 4].sums[8 * i + lane / 4] = sums[i / 2][i % 2];
#pragma unroll
  for (int r = 0; r < ROWS * NORMS; ++r) shared.of_warp[warp][r].squares = warp_sum(squares[r]);
  __syncthreads();

  float v[4], total;  // of the row that this warp finishes
  const bool has_row = warp < (GROUPED ? 1 : band.rows);
  if (has_row) add_shares(v, total, shared.of_warp, warps, warp);
  if constexpr (CLUSTERS)
    if (meets) {
      cluster_wait();
      if (has_row) {
        Share* share = in_first_block(&shared.of_split[blockIdx.y][warp]);
        reinterpret_cast<float4*>(share->sums)[lane] = {v[0], v[1], v[2], v[3]};
        if (NORMS && lane == 0) share->squares = total;
      }
      cluster_arrive(), cluster_wait();
      if (blockIdx.y) return;
      if (has_row) add_shares(v, total, shared.of_split, job.splits, warp);
    }
  if (!has_row) return;
  if (!CLUSTERS && job.splits > 1) {
    outputs.share(job, warp, v);
    if (NORMS && number == 0) job.factors[blockIdx.y * job.rows + warp] = total;
  } else if (band.rows) {
    outputs.finish(job, row + warp, v, token < 0 ? kInfinity - kInfinity : norm_factor(job, total));
  } else {
    outputs.store(job, row, v);
  }
}
