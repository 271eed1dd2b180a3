// The product and the steps after it, for a band of up to TOKENS rows that rotate.cu has prepared.
//
// A block takes a tile of a band over the runs of its split, and each warp one strip. It decodes that to float16 in
// registers, or with INTEGERS only hashes it, which is less work for it and twice as much for the tensor cores. The
// weights are the left operand, since only that may be in registers for wgmma. Bits and x pass through a ring of STAGES
// times SPAN chunks. Each warp copies its own bits. With WGMMA the copy engine brings x, and no step stops the whole
// block; otherwise all threads copy it. With CLUSTERS the splits finish the rows together, and not finish.cu.

constexpr int THREADS = 256, PITCH = 132;  // with which the four lanes of a quad write to different banks
constexpr int COLUMNS = TOKENS << INTEGERS;
#if INTEGERS
using Sums = u32[COLUMNS / 2];
#else
using Sums = float[COLUMNS / 2];
#endif

struct Shared {
  union {
    struct {
      uint4 x[STAGES][SPAN][COLUMNS][8];
      u32 bits[8][STAGES][SPAN][CHUNK_WORDS];
    } ring;
    float sums[TOKENS][PITCH];
  };
  Unit units[TOKENS];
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
  for (int i = 0; i < 4; ++i) {
    const int n = 4 * step + i % 2 * 2 + i / 2;
    left[i] = INTEGERS ? bits.hash(n) : bits.pair(n);
  }
}

// Columns past the band's end keep whatever shared memory held: they reach only sums that are never stored. So do the
// bits of a last half run, which meet zeros.
struct Product {
  Shared& shared;
  const uint4 *bits, *x;  // of the next chunk to fetch
  int unfetched;          // chunks of bits
  const i64 x_step;
  const int turns, columns, warp, lane = threadIdx.x % 32;

  DEVICE void fetch_bits(u32 stage) {
    copy_chunks<SPAN>(address(shared.ring.bits[warp][stage]) + 16 * lane, bits, unfetched);
    bits += CHUNK_PIECES * SPAN, unfetched -= SPAN;
  }

#ifdef WGMMA
  static constexpr int STEPS =
      INTEGERS && BLOCKS < 4 ? 4 : 2;  // that are decoded while the tensor cores read those before
  static constexpr int BATCHES = 4 * SPAN / STEPS;
  static_assert(BATCHES % 2 == 0, "a turn must end on the second of the two sets of registers");

  DEVICE void fetch_x(Stage& stage) {
    const u32 full = address(&shared.full[stage.index]);
    barrier_wait(address(&shared.empty[stage.index]), stage.parity ^ 1);
    if (elected()) {
      arrive_expecting(full, 128 * SPAN * columns);
#pragma unroll
      for (int i = 0; i < SPAN; ++i)
        copy_bulk(address(shared.ring.x[stage.index][i]), x + i * x_step, 128 * columns, full);
    }
    x += SPAN * x_step, stage.advance();
  }

  DEVICE void run(Sums& sums) {
    Stage next, stage;
    for (int i = 0; i < STAGES - 1; ++i) fetch_bits(i), commit_copies();
    for (int i = 0; warp == 0 && i < min(STAGES - 1, turns); ++i) fetch_x(next);
    u32 left[2][STEPS][4], last = STAGES - 1;
    const u32 first_x = u32(DESCRIPTION) | address(shared.ring.x) >> 4 & 0x3FFF;
    pin(sums);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, last = stage.index, stage.advance()) {
      wait_for_copies<STAGES - 2>(), __syncwarp();
      const auto& chunks = shared.ring.bits[warp][stage.index];
      const LaneBits own[2] = {LaneBits::at(chunks[0]), LaneBits::at(chunks[SPAN - 1])};
      fetch_bits(last), commit_copies();
      barrier_wait(address(&shared.full[stage.index]), stage.parity);
#pragma unroll
      for (int batch = 0; batch < BATCHES; ++batch) {
        wgmma_wait<1>();
        // Not `elected`: a branch here makes the compiler wait for each wgmma.
        if (batch == 1 && turn && lane == 0) barrier_arrive(address(&shared.empty[last]));
#pragma unroll
        for (int j = 0; j < STEPS; ++j) decode(left[batch % 2][j], own[batch * STEPS / 4], (batch * STEPS + j) % 4);
        pin(left[batch % 2]);
        wgmma_begin();
#pragma unroll
        for (int j = 0, step = batch * STEPS; j < STEPS; ++j, ++step) {
          const u32 from = first_x + (stage.index * SPAN + step / 4) * 8 * COLUMNS + step % 4 * 2;
          wgmma_described(sums, left[batch % 2][j], DESCRIPTION >> 32 << 32 | from);
        }
        wgmma_commit();
      }
      if (warp == 0 && turn + STAGES - 1 < turns) fetch_x(next);  // into the stage of the turn before
    }
    wgmma_wait<0>();
    pin(sums);
  }
#else
  DEVICE void fetch(u32 stage, bool wanted) {
    fetch_bits(stage);
#pragma unroll
    for (int chunk = 0; chunk < SPAN; ++chunk, x += x_step)
#pragma unroll
      for (int first = 0; first < 8 * COLUMNS; first += THREADS) {
        const int i = first + threadIdx.x;
        copy_async(address(shared.ring.x[stage][chunk]) + 16 * i, x + i, wanted && i < 8 * columns);
      }
    commit_copies();
  }

  static DEVICE void multiply(float* c, const u32 (&a)[4], u32 b0, u32 b1) { mma<f16>(c, a, b0, b1); }
  static DEVICE void multiply(u32* c, const u32 (&a)[4], u32 b0, u32 b1) { mma_bytes(c, a, b0, b1); }

  DEVICE void run(Sums& sums) {
    Stage stage;
    for (int i = 0; i < STAGES - 1; ++i) fetch(i, i < turns);
    u32 last = STAGES - 1;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, last = stage.index, stage.advance()) {
      wait_for_copies<STAGES - 2>(), __syncthreads();
      const auto& chunks = shared.ring.bits[warp][stage.index];
      const LaneBits own[2] = {LaneBits::at(chunks[0]), LaneBits::at(chunks[SPAN - 1])};
      fetch(last, turn + STAGES - 1 < turns);
#pragma unroll
      for (int batch = 0; batch < 2 * SPAN; ++batch) {
        const int chunk = batch / 2, half = batch % 2;
        const auto& columns = shared.ring.x[stage.index][chunk];
        u32 left[2][4], right[4];
        decode(left[0], own[chunk], 2 * half), decode(left[1], own[chunk], 2 * half + 1);
#pragma unroll
        for (int first = 0; first < COLUMNS; first += 8) {
          load_right(right, address(&columns[first + lane % 8][(4 * half + lane / 8) ^ lane % 8]));
          for (int j = 0; j < 2; ++j) multiply(sums + first / 2, left[j], right[2 * j], right[2 * j + 1]);
        }
      }
    }
  }
#endif
};

// A warp finishes every `stride`-th row from `first` on.
DEVICE void finish_rows(const Job& job, Shared& shared, const Band& band, const Outputs& outputs, int first,
                        int stride) {
  constexpr int TOGETHER = TOKENS <= 16 ? 1 : TOKENS < 128 || CLUSTERS ? 2 : 4;  // rows whose latencies overlap
#pragma unroll 1
  for (; first < band.rows; first += TOGETHER * stride) {
    Total totals[TOGETHER];
#pragma unroll(TOGETHER == 1 ? 4 : 2)
    for (int split = 0; split < (CLUSTERS ? job.splits : 1); ++split) {
      const Shared* from = &shared;
      if constexpr (CLUSTERS) from = in_block(split, from);
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        const int row = min(first + i * stride, TOKENS - 1);
        totals[i].add(from->sums[row] + threadIdx.x % 32 * 4, from->units[row]);
      }
    }
#pragma unroll
    for (int i = 0, row = first; i < TOGETHER; ++i, row += stride)
      outputs.finish(job, band.first + row, totals[i].v, norm_factor(job, totals[i].squares), row < band.rows);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) many_rows(const __grid_constant__ Job job) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  // The shuffle shows the compiler that a warp agrees on it, which keeps addresses in uniform registers.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
  // Blocks that run together share their weights, or for experts their rows.
  const int across = GROUPED ? job.tiles : gridDim.x / job.tiles;
  const int slow = blockIdx.x / across, fast = blockIdx.x % across;
  const int begin = 2 * first_run(job, blockIdx.y), end = 2 * first_run(job, blockIdx.y + 1);  // in chunks
  const int stored = min(end, job.inputs / 64) - begin, chunks = (job.inputs + 127) / 128 * 2;
  const Tile tile(job, GROUPED ? fast : slow);
#ifdef WGMMA
  if (threadIdx.x < STAGES)
    barrier_init(address(&shared.full[threadIdx.x]), 1),
        barrier_init(address(&shared.empty[threadIdx.x]), THREADS / 32);
  publish_barriers(), __syncthreads();
#endif
  if (!GROUPED && fast == 0 && lane == 0)
    prefetch(tile.strip(job, 0, warp) + begin * CHUNK_WORDS, min(stored * 4 * CHUNK_WORDS, job.prefetched));
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const Band band(job, GROUPED ? slow : fast, TOKENS);
  if (!band.rows) return;
  const Unit* units = units_of(job, tile.matrix, blockIdx.y) + band.first;
  copy_async(address(shared.units + threadIdx.x), units + threadIdx.x, threadIdx.x < band.rows);
  const uint4* bits = reinterpret_cast<const uint4*>(tile.strip(job, band.expert, warp) + begin * CHUNK_WORDS) + lane;
  const i64 x_step = i64(8 << INTEGERS) * job.rows;
  const uint4* x = reinterpret_cast<const uint4*>(job.rotated) + (tile.matrix * chunks + begin) * x_step;
  x += i64(8 << INTEGERS) * band.first;
  if (threadIdx.x == 0) Outputs::prefetch_for(job, tile, band.expert);
  Sums sums = {};
  Product{shared, bits, x, stored, x_step, (end - begin) / SPAN, band.rows << INTEGERS, warp}.run(sums);

  const Outputs outputs(job, tile, band.expert);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 1 + INTEGERS) {
    const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    float& to = shared.sums[column >> INTEGERS][16 * warp + i / 2 % 2 * 8 + lane / 4];
    to = INTEGERS ? fmaf(256, int(sums[i]), int(sums[i | 1])) : sums[i];
  }
  if constexpr (CLUSTERS) {
    cluster_arrive(), cluster_wait();
    finish_rows(job, shared, band, outputs, warp * job.splits + blockIdx.y, 8 * job.splits);
    cluster_arrive_unordered(), cluster_wait();  // the others may still be reading this block's memory
  } else {
    __syncthreads();
    if (job.splits == 1) return finish_rows(job, shared, band, outputs, warp, 8);
#pragma unroll 4
    for (int row = warp; row < band.rows; row += 8)
      outputs.share(job, band.first + row, four_at(shared.sums[row] + 4 * lane).values);
  }
}
