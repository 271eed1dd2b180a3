// The product and the steps after it, for a band of up to TOKENS rows that rotate.cu has prepared.
//
// A block takes a tile of a band over the chunks of its split, and each warp one strip, which it decodes to float16 in
// registers. The weights are the left operand, since only that may be in registers for wgmma. Bits and x pass through a
// ring of STAGES chunks. Each warp copies its own bits. With WGMMA the copy engine brings x, and no step stops the whole
// block; otherwise all threads copy it.

constexpr int THREADS = 256, PITCH = 132;  // with which the four lanes of a quad write to different banks
using Sums = float[TOKENS / 2];

struct Shared {
  union {
    struct {
      uint4 x[STAGES][TOKENS][8];
      u32 bits[STAGES][8][CHUNK_WORDS];
    } ring;
    float sums[TOKENS][PITCH];
  };
  float factors[TOKENS];
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "plans.py must mirror Shared");

struct Stage {
  u32 index = 0, parity = 0;
  DEVICE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

DEVICE void decode(u32 (&left)[4], const LaneBits& bits, int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) left[i] = bits.pair(4 * step + i % 2 * 2 + i / 2);
}

// Rows past the band's end keep whatever shared memory held: they reach only sums that are never stored.
struct Product {
  Shared& shared;
  const uint4 *bits, *x;  // of the next chunk to fetch
  const i64 x_step;
  const int chunks, rows, warp, lane = threadIdx.x % 32;

  DEVICE void fetch_bits(u32 stage, bool wanted) {
    const u32 to = address(shared.ring.bits[0][warp]) + stage * sizeof(shared.ring.bits[0]);
#pragma unroll
    for (int i = 0; i < 8 * K; i += 32) copy_async(to + 16 * (i + lane), bits + i + lane, wanted && i + lane < 8 * K);
    bits += 8 * K;
  }

  DEVICE LaneBits own_bits(u32 stage) const {
    struct alignas(K % 4 == 0 ? 16 : K % 2 == 0 ? 8 : 4) Words {
      u32 words[K];
    };
    const Words* all = reinterpret_cast<const Words*>(shared.ring.bits[stage][warp]);
    const Words own = all[lane];
    return LaneBits(own.words, all[lane_before()].words[K - 1]);
  }

#ifdef WGMMA
  DEVICE void fetch_x(Stage& stage) {
    if (warp == 0) {
      const u32 full = address(&shared.full[stage.index]);
      barrier_wait(address(&shared.empty[stage.index]), stage.parity ^ 1);
      if (lane == 0) arrive_expecting(full, 128 * rows), copy_bulk(address(shared.ring.x[stage.index]), x, 128 * rows, full);
      __syncwarp();
    }
    x += x_step, stage.advance();
  }

  DEVICE void run(Sums& sums) {
    Stage next, stage;
    for (int i = 0; i < STAGES - 1; ++i) fetch_bits(i, i < chunks), commit_copies();
    for (int i = 0; i < min(STAGES - 1, chunks); ++i) fetch_x(next);
    u32 left[2][2][4];  // one half of a chunk is decoded while the tensor cores read the one before
    u32 last = STAGES - 1;
    pin(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, last = stage.index, stage.advance()) {
      wait_for_copies<STAGES - 2>(), __syncwarp();
      const LaneBits own = own_bits(stage.index);
      fetch_bits(last, chunk + STAGES - 1 < chunks), commit_copies();
      barrier_wait(address(&shared.full[stage.index]), stage.parity);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wgmma_wait<1>();
        if (half == 1 && chunk && lane == 0) barrier_arrive(address(&shared.empty[last]));
        decode(left[half][0], own, 2 * half), decode(left[half][1], own, 2 * half + 1);
        pin(left[half]);
        wgmma_begin();
        for (int j = 0; j < 2; ++j) wgmma(sums, left[half][j], address(shared.ring.x[stage.index]) + 64 * half + 32 * j);
        wgmma_commit();
      }
      if (chunk && chunk + STAGES - 2 < chunks) fetch_x(next);  // into the stage that was left a whole chunk ago
    }
    wgmma_wait<0>();
    pin(sums);
  }
#else
  DEVICE void fetch(u32 stage, bool wanted) {
    fetch_bits(stage, wanted);
#pragma unroll
    for (int first = 0; first < 8 * TOKENS; first += THREADS) {
      const int i = first + threadIdx.x;
      copy_async(address(shared.ring.x[stage]) + 16 * i, x + i, wanted && i < 8 * rows);
    }
    x += x_step, commit_copies();
  }

  DEVICE void run(Sums& sums) {
    Stage stage;
    for (int i = 0; i < STAGES - 1; ++i) fetch(i, i < chunks);
    u32 last = STAGES - 1;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, last = stage.index, stage.advance()) {
      wait_for_copies<STAGES - 2>(), __syncthreads();
      const LaneBits own = own_bits(stage.index);
      fetch(last, chunk + STAGES - 1 < chunks);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 left[2][4], right[4];
        decode(left[0], own, 2 * half), decode(left[1], own, 2 * half + 1);
#pragma unroll
        for (int first = 0; first < TOKENS; first += 8) {
          load_right(right, address(&shared.ring.x[stage.index][first + lane % 8][(4 * half + lane / 8) ^ lane % 8]));
          for (int j = 0; j < 2; ++j) mma<f16>(sums + first / 2, left[j], right[2 * j], right[2 * j + 1]);
        }
      }
    }
  }
#endif
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) many_rows(const __grid_constant__ Job job) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  // The shuffle shows the compiler that a warp agrees on it, which keeps addresses in uniform registers.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
  // Blocks that run together share their weights, or for experts their rows.
  const int across = GROUPED ? job.tiles : gridDim.x / job.tiles, slow = blockIdx.x / across, fast = blockIdx.x % across;
  const int chunks = job.inputs / 64, begin = chunks * blockIdx.y / job.splits, end = chunks * (blockIdx.y + 1) / job.splits;
  const Tile tile(job, GROUPED ? fast : slow);
#ifdef WGMMA
  if (threadIdx.x < STAGES)
    barrier_init(address(&shared.full[threadIdx.x]), 1), barrier_init(address(&shared.empty[threadIdx.x]), THREADS / 32);
  publish_barriers(), __syncthreads();
#endif
  if (!GROUPED && fast == 0 && lane == 0)
    prefetch(tile.strip(job, 0, warp) + begin * CHUNK_WORDS, min((end - begin) * 4 * CHUNK_WORDS, job.prefetched));
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const Band band(job, GROUPED ? slow : fast, TOKENS);
  if (!band.rows) return;
  if (threadIdx.x < band.rows)
    copy_float(address(shared.factors + threadIdx.x), job.factors + i64(tile.matrix) * job.rows + band.first + threadIdx.x);
  const uint4* bits = reinterpret_cast<const uint4*>(tile.strip(job, band.expert, warp) + begin * CHUNK_WORDS);
  const uint4* x = reinterpret_cast<const uint4*>(job.rotated) + 8 * ((i64(tile.matrix) * chunks + begin) * job.rows + band.first);
  Sums sums = {};
  Product{shared, bits, x, 8 * i64(job.rows), end - begin, band.rows, warp}.run(sums);

  const Outputs outputs(job, tile, band.expert);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i)
    shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][16 * warp + i / 2 % 2 * 8 + lane / 4] = sums[i];
  __syncthreads();
  constexpr int TOGETHER = TOKENS < 32 ? TOKENS / 8 : 4;  // rows whose latencies overlap
#pragma unroll 1
  for (int first = warp; first < band.rows; first += 8 * TOGETHER) {
    float v[TOGETHER][4] = {};
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) add_four(v[i], shared.sums[first + 8 * i] + 4 * lane);
    if (job.splits > 1) {
#pragma unroll
      for (int i = 0, row = first; i < TOGETHER; ++i, row += 8)
        if (row < band.rows) outputs.share(job, band.first + row, v[i]);
    } else {
#pragma unroll
      for (int i = 0, row = first; i < TOGETHER; ++i, row += 8)
        outputs.finish(job, band.first + row, v[i], shared.factors[row] * LaneBits::PAIR_UNIT, row < band.rows);
    }
  }
}
