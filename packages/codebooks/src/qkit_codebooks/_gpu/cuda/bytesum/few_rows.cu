// A whole layer for up to ROWS ≤ 4 rows, in one launch and with no weight ever decoded. x is `Framed` at a scale for
// each run. If the code adds two halves of float16, the product does that too: both meet the same float16 of x, and the
// second column has what its rounding lost.
//
// A block takes a tile, or for experts a tile of one row, over the runs of its split. Each warp transforms its own runs
// and has AHEAD strips of one on their way to shared memory. (Loads to registers would do, but the compiler moves them
// down to their use.) With CLUSTERS the splits meet in the first block; otherwise in finish.cu.

constexpr int MOST_WARPS = 16, MOST_SPLITS = 8, RUN_WORDS = 128 / V, STEPS = 8 / V;  // of mma, in a chunk
constexpr int COPIES = 4 / ROWS;              // how many lanes of a quad get the same sums
constexpr int TOGETHER = AHEAD >= 4 ? 2 : 1;  // strips that a warp waits for at once

#if KIND == 2  // HALVES_ADDED
using Sum = float;
#else
using Sum = u32;
#endif

struct Share {
  float sums[128], squares, spare[7];
};
struct OfWarp {
  u32 bits[AHEAD][2][CHUNK_WORDS];
  union {
    u32 columns[2 * ROWS][RUN_WORDS + 4];  // the spare words keep the columns on different banks
    Share shares[ROWS];
  };
};
struct Shared {
  Share of_split[MOST_SPLITS * CLUSTERS + !CLUSTERS][ROWS];
  OfWarp of_warp[1];  // one for each
};
static_assert(sizeof(OfWarp) == WARP_BYTES && sizeof(Shared) == BLOCK_BYTES + WARP_BYTES, "plans.py must mirror these");

// What turns a row's integer sums over a run into its products.
struct RunUnit {
  float step;
  int centre;
};

// Writes a row's two columns. A row that is not finite gets a step that is not, and so do all its outputs.
DEVICE RunUnit spread(const float (&v)[4], u32* high, u32* low) {
  const float top = __uint_as_float(__reduce_max_sync(WARP, largest(v))), grow = __fdividef(Framed::LIMIT, top);
  const int lane = threadIdx.x % 32, first_pair = lane / 4 * 8 + lane % 2 * 4 + lane / 2 % 2;
  int centre = 0;
#pragma unroll
  for (int i = 0; i < 4; i += V) {
    const int at = (2 * (first_pair + i / 2 * 2) + i % 2) / V;
    if (const float x = v[i] * grow; KIND == HALVES_ADDED) {
      const u32 rounded = pair_of<f16>(x, x);
      const float lost = 256 * (x - widen(f16{(unsigned short)rounded}));
      high[at] = rounded, low[at] = pair_of<f16>(lost, lost);
    } else {
      const Framed framed(x, v[i + V - 1] * grow);
      high[at] = framed.high, low[at] = framed.low, centre += framed.centre;
    }
  }
  if (KIND == HALVES_ADDED) return {top / (256 * Framed::LIMIT), 0};
  return {top * (Framed::UNIT / Framed::LIMIT), Framed::excess(__reduce_add_sync(WARP, centre))};
}

DEVICE void multiply_hashes(u32* c, const u32 (&a)[4], u32 b0, u32 b1) { mma_bytes(c, a, b0, b1); }
DEVICE void multiply_hashes(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
  mma<f16>(c, {halves_of(a[0]), halves_of(a[1]), halves_of(a[2]), halves_of(a[3])}, b0, b1);
}

DEVICE float centred(u32 sum, int centre) { return int(sum - centre); }
DEVICE float centred(float sum, int) { return sum; }

DEVICE void multiply(Sum (&c)[4], const LaneBits& bits, const u32* right) {
#pragma unroll
  for (int m = 0; m < STEPS; ++m) {
    const int first = V == 2 ? 4 * m : m / 2 * 8 + m % 2 * 2, down = 4 / V;
    const u32 left[4] = {bits.hash(first), bits.hash(first + down), bits.hash(first + 1), bits.hash(first + down + 1)};
    multiply_hashes(c, left, right[2 * m], right[2 * m + 1]);
  }
}

DEVICE void add_share(Total& total, const Share& share) {
  total.add(share.sums + threadIdx.x % 32 * 4, {1, 0, NORMS ? share.squares : 0});
}

extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) few_rows(const __grid_constant__ Job job) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  OfWarp* of_warps = shared.of_warp;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  const int row = GROUPED ? blockIdx.x / job.tiles : 0, number = blockIdx.x - row * job.tiles;
  const int chunks = job.inputs / 64, begin = first_run(job, blockIdx.y), end = first_run(job, blockIdx.y + 1);
  const bool meets = CLUSTERS && job.splits > 1;
  const Tile tile(job, number);
  const Matrix& matrix = job.matrix[tile.matrix];
  OfWarp& own = of_warps[warp];
  if (meets) cluster_arrive_unordered();

  if (job.prefetched) {  // the counts may not be final yet, but a wrong guess only wastes the prefetch
    const int expert = Band(job, row, 1).expert, count = min(2 * end, chunks) - 2 * begin;
    for (int strip = warp; strip < 8 && lane == 0; strip += warps)
      prefetch(tile.strip(job, expert, strip) + 2 * begin * CHUNK_WORDS, min(count * 4 * CHUNK_WORDS, job.prefetched));
    if (threadIdx.x == 0) {
      prefetch(matrix.su + i64(expert) * job.inputs + 128 * begin, count * 64 * sizeof(InScale));
      prefetch(job.norm + 128 * begin, NORMS * count * 64 * sizeof(Norm));
    }
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const int token = token_of(job, row);
  const Band band(job, row, ROWS);
  const int last = band.rows ? end : begin, last_chunk = min(2 * last, chunks);
  const uint4* bits = reinterpret_cast<const uint4*>(tile.strip(job, band.expert, 0)) + lane;
  const InScale* su = matrix.su + i64(band.expert) * job.inputs;
  const u32 pitch = chunks * CHUNK_PIECES, upper = tile.first + 128 <= matrix.outputs ? 4 * pitch : 0;
  // Past the outputs' end it repeats, and no sum keeps that. Past the inputs' end the old bits stay, and meet zeros.
  const auto fetch = [&](int first, int run) {
#pragma unroll
    for (int strip = first; strip < first + TOGETHER; ++strip) {
      const uint4* from = bits + (strip / 4 * upper + strip % 4 * pitch + 2 * CHUNK_PIECES * run);
      copy_chunks<2>(address(own.bits[strip % AHEAD]) + 16 * lane, from, last_chunk - 2 * run);
    }
    commit_copies();
  };
  Inputs<ROWS> inputs;
  if (begin + warp < last) inputs.load(job, su, token, begin + warp);
#pragma unroll
  for (int strip = 0; strip < AHEAD; strip += TOGETHER) fetch(strip, begin + warp);
  if (threadIdx.x == 0) Outputs::prefetch_for(job, tile, band.expert);

  float sums[8 / COPIES][2] = {}, squares[ROWS] = {};
  const int copy = lane % 4 / ROWS;  // this lane keeps the strips that leave it as their remainder
#pragma unroll 1
  for (int run = begin + warp; run < last; run += warps) {
    RunUnit unit;  // of the row whose sums this lane gets
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      float v[4];
      X* total = number == 0 && r < band.rows ? job.total + r * job.inputs : nullptr;
      inputs.rotate(v, job, r, matrix.in_block, total, squares[r]);
      const RunUnit its = spread(v, own.columns[2 * r], own.columns[2 * r + 1]);
      if (r == 0 || lane % ROWS == r) unit = its;
    }
    if (run + warps < last) inputs.load(job, su, token, run + warps);
    __syncwarp();
    alignas(16) u32 right[2][2 * STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      const int chunk = 2 * i / STEPS, at = 4 * i % (2 * STEPS);
      const u32* from = own.columns[lane / 4 % (2 * ROWS)] + (4 * chunk + lane % 4) * 2 * STEPS + at;
      *reinterpret_cast<uint4*>(right[chunk] + at) = *reinterpret_cast<const uint4*>(from);
    }
    Sum kept[2];
#pragma unroll
    for (int strip = 0; strip < 8; ++strip) {
      if (strip % TOGETHER == 0) wait_for_copies<AHEAD / TOGETHER - 1>(), __syncwarp();
      const LaneBits words[2] = {LaneBits::at(own.bits[strip % AHEAD][0]), LaneBits::at(own.bits[strip % AHEAD][1])};
      if (const int next = strip + 1 + AHEAD - TOGETHER; next % TOGETHER == 0)
        __syncwarp(), fetch(next % 8, next < 8 ? run : run + warps);
      Sum c[4] = {};
      multiply(c, words[0], right[0]), multiply(c, words[1], right[1]);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (strip % COPIES == 0 || strip % COPIES == copy) kept[h] = 256 * c[2 * h] + c[2 * h + 1];
        if (strip % COPIES == COPIES - 1) sums[strip / COPIES][h] += centred(kept[h], unit.centre) * unit.step;
      }
    }
  }

  const Outputs outputs(job, tile, band.expert);
#pragma unroll
  for (int i = 0; i < 16 / COPIES; ++i)
    own.shares[lane % ROWS].sums[16 * (i / 2 * COPIES + copy) + i % 2 * 8 + lane / 4] = sums[i / 2][i % 2];
#pragma unroll
  for (int r = 0; r < ROWS * NORMS; ++r) own.shares[r].squares = warp_sum(squares[r]);
  __syncthreads();

  Total total;  // of the row that this warp finishes
  const bool has_row = warp < (GROUPED ? 1 : band.rows);
#pragma unroll
  for (int i = 0; i < MOST_WARPS; ++i)
    if (has_row && i < warps) add_share(total, of_warps[i].shares[warp]);
  if constexpr (CLUSTERS)
    if (meets) {
      cluster_wait();
      if (has_row && blockIdx.y) {
        Share* share = in_block(0, &shared.of_split[blockIdx.y][warp]);
        reinterpret_cast<float4*>(share->sums)[lane] = {total.v[0], total.v[1], total.v[2], total.v[3]};
        if (NORMS && lane == 0) share->squares = total.squares;
      }
      cluster_arrive();
      if (blockIdx.y) return;
      cluster_wait();
#pragma unroll
      for (int i = 1; i < MOST_SPLITS; ++i)
        if (has_row && i < job.splits) add_share(total, shared.of_split[i][warp]);
    }
  if (!has_row) return;
  if (!CLUSTERS && job.splits > 1) {
    outputs.share(job, warp, total.v);
    if (tile.first == 0) units_of(job, tile.matrix, blockIdx.y)[warp] = {1, 0, total.squares};
  } else if (band.rows) {
    const float factor = NORMS ? norm_factor(job, total.squares) : 1;
    outputs.finish(job, row + warp, total.v, token < 0 ? kInfinity - kInfinity : factor);
  } else {
    outputs.store(job, row, total.v);
  }
}
