// The MXFP4 matmul on Hopper, dense or per expert. It computes W · xᵀ, since only wgmma's left operand may be in registers.
//
// A team is a warpgroup. One team copies weights, scales and gathered rows of x into a ring of STAGES buffers, each
// STAGE_CHUNKS chunks deep. The others decode and multiply:
//
//                        chunks of a stage ─►
//     FEATURE_TEAMS  │   team 0   team 2   team 0   team 2      DEPTH_TEAMS split K, which keeps an SM busy when
//                    ▼   team 1   team 3   team 1   team 3      there are too few features for a tall tile
//
// Each warp of a team holds WARP_GROUPS groups, which share what the tensor cores read of x.

constexpr int CONSUMERS = 128 * FEATURE_TEAMS * DEPTH_TEAMS;

struct Shared {
  uint4 x[STAGES][STAGE_CHUNKS][PLANES][TOKENS][8];
  uint4 data[STAGES][GROUPS][STAGE_CHUNKS][32];
  u32 scales[STAGES][GROUPS][STAGE_CHUNKS][8];
  Staging staging[FEATURE_TEAMS];
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "Tiling.shared_bytes must mirror Shared");

DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

struct Ring {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Past the end of K, x and the scales are zeros, so whatever codes the buffer holds add nothing. Rows past the end of
// the tile are not copied: they only reach sums that are never stored.
DEVICE void produce(const Problem& p, const Tile& tile, Shared& shared, Ring& ring) {
  const int thread = thread_index() % 128, warp = thread / 32, lane = thread % 32, chunks = (p.k + 63) / 64;

  const uint4* data[GROUPS / 4];
#pragma unroll
  for (int i = 0; i < GROUPS / 4; ++i)
    data[i] = p.data + tile.expert * p.data_stride + i64(4 * tile.group(p, warp + 4 * i) + lane / 8) * 8 * chunks + lane % 8;

  static_assert(2 * GROUPS * STAGE_CHUNKS <= 128, "a thread copies at most one half of a chunk's 32 scales");
  const int scale_chunk = thread / 2 % STAGE_CHUNKS, group = tile.group(p, thread / (2 * STAGE_CHUNKS));
  const int bits = p.scale_warp_bits, scale_row = (group >> (bits + 1) << bits) + (group & ((1 << bits) - 1));
  const uint4* scales =
      p.scales + tile.expert * p.scale_stride + i64(scale_row) * 4 * chunks + (group >> bits & 1) * 2 + thread % 2;

  constexpr int PASSES = (TOKENS + 15) / 16;
  constexpr u32 NONE = 0xFFFFFFFF;
  const int row = thread / 8, piece = thread % 8, pieces = p.k / 8;
  u32 x_rows[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int token = row + 16 * i < tile.rows ? tile.token(p, row + 16 * i) : -1;
    x_rows[i] = token < 0 ? NONE : u32(token) * PLANES * pieces;
  }

#pragma unroll 1
  for (int first = 0; first < chunks; first += STAGE_CHUNKS, ring.advance()) {
    barrier_wait(address(&shared.empty[ring.stage]), ring.parity ^ 1);
#pragma unroll
    for (int i = 0; i < GROUPS / 4; ++i) {
#pragma unroll
      for (int c = 0; c < STAGE_CHUNKS; ++c)
        if (first + c < chunks) copy(address(&shared.data[ring.stage][warp + 4 * i][c][lane]), data[i] + 8 * c);
      data[i] += 8 * STAGE_CHUNKS;
    }
    if (thread < 2 * GROUPS * STAGE_CHUNKS) {
      const int chunk = first + scale_chunk;
      copy(address(shared.scales[ring.stage]) + 16 * thread, scales + 4 * min(chunk, chunks - 1), chunk < chunks);
    }
#pragma unroll
    for (int c = 0; c < STAGE_CHUNKS; ++c) {
      const int column = 8 * (first + c) + piece;
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) {
        const uint4* x = p.x + plane * pieces + min(column, pieces - 1);
        const u32 to = address(&shared.x[ring.stage][c][plane][row][piece ^ row % 8]);
#pragma unroll
        for (int i = 0; i < PASSES; ++i)
          if (x_rows[i] != NONE) copy(to + 16 * 128 * i, x + x_rows[i], column < pieces);
      }
    }
    barrier_arrive_after_copies(address(&shared.full[ring.stage]));
  }
}

// Two scale bytes, at bits 7 and 23, as bf16: 0 means 2^-127, which is a subnormal, and 255 NaN.
DEVICE u32 decode_scales(u32 bits) { return infinity_to_nan(max_halves(bits & 0x7F807F80, 0x00400040)); }

// A word of swizzled codes as a thread's operand for one step. `upper` and `lower` scale its two features.
DEVICE void decode(u32 word, u32 upper, u32 lower, u32 (&out)[4]) {
  constexpr u32 FIELDS = 0x81C081C0, TWO_TO_126 = 0x7E807E80;
  const u32 last = (word << 1 & 0x80008000) | (word >> 3 & 0x01800180) | (word >> 7 & 0x00400040);
  const u32 tiny[4] = {word & FIELDS, word << 3 & FIELDS, word << 6 & FIELDS, last};
#pragma unroll
  for (int i = 0; i < 4; ++i) out[i] = multiply(multiply(tiny[i], TWO_TO_126), i % 2 ? lower : upper);
  pin(out);
}

// Uses the narrowest wgmma, in steps of TOKEN_STEP, that holds the tile's rows.
template <int N>
DEVICE void consume(const Problem& p, const Tile& tile, Shared& shared, Ring& ring, const Epilogue& epilogue) {
  if constexpr (N > TOKEN_STEP)
    if (tile.rows <= N - TOKEN_STEP) return consume<N - TOKEN_STEP>(p, tile, shared, ring, epilogue);

  const int lane = epilogue.thread % 32, depth = __shfl_sync(WARP, epilogue.thread / 128, 0);
  const int slot = (4 * epilogue.team + epilogue.thread / 32 % 4) * WARP_GROUPS;
  float sums[WARP_GROUPS][N / 2] = {};
  u32 left[2][2][WARP_GROUPS][4];  // one block of 32 inputs is decoded while the tensor cores read the one before
  u32 held = 0;                    // the barrier of the last stage, which they may still be reading
  pin(sums);
#pragma unroll 1
  for (int first = 0; first == 0 || 64 * first < p.k; first += STAGE_CHUNKS, ring.advance()) {
    barrier_wait(address(&shared.full[ring.stage]), ring.parity);
#if FENCE
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
#pragma unroll
    for (int turn = 0; turn < STAGE_CHUNKS / DEPTH_TEAMS; ++turn) {
      const int c = turn * DEPTH_TEAMS + (DEPTH_TEAMS > 1 ? depth : 0);
      uint4 words[WARP_GROUPS];
      u32 upper[WARP_GROUPS], lower[WARP_GROUPS];
#pragma unroll
      for (int m = 0; m < WARP_GROUPS; ++m) {
        words[m] = shared.data[ring.stage][slot + m][c][lane];
        u32 bytes = shared.scales[ring.stage][slot + m][c][lane / 4];
        if (HALF_CHUNK && 64 * (first + c) + 32 == p.k) bytes &= 0xFFFF;  // the padding may hold NaN
        upper[m] = decode_scales(bytes << 7), lower[m] = decode_scales(bytes >> 1);
      }
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        wgmma_wait<1>();
        if (turn == 0 && block == 1 && held && lane == 0) barrier_arrive(held);
#pragma unroll
        for (int m = 0; m < WARP_GROUPS; ++m) {
          const u32 a = twice(upper[m], block), b = twice(lower[m], block);
          decode(block ? words[m].z : words[m].x, a, b, left[block][0][m]);
          decode(block ? words[m].w : words[m].y, a, b, left[block][1][m]);
        }
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 2; ++step)
#pragma unroll
          for (int plane = 0; plane < PLANES; ++plane) {
            const u64 right = describe(address(shared.x[ring.stage][c][plane])) + 4 * block + 2 * step;
#pragma unroll
            for (int m = 0; m < WARP_GROUPS; ++m) wgmma<N>(sums[m], left[block][step][m], right);
          }
        wgmma_commit();
      }
    }
    held = address(&shared.empty[ring.stage]);
  }
  wgmma_wait<0>();
  if (lane == 0) barrier_arrive(held);
  pin(sums);
  epilogue.finish<N>(sums);
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, RESIDENT) matmul(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    barrier_init(address(&shared.full[threadIdx.x]), 128);
    barrier_init(address(&shared.empty[threadIdx.x]), CONSUMERS / 32);
  }
  __syncthreads();
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");

  const u32 team = __shfl_sync(WARP, threadIdx.x / 128, 0);
  Schedule schedule;
  Ring ring;
  Tile tile;
  if (team == CONSUMERS / 128) {
    if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    while (schedule.next(p, tile))
      if (tile.expert < p.experts) produce(p, tile, shared, ring);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    while (schedule.next(p, tile)) {
      const u32 feature_team = team % FEATURE_TEAMS, thread = team / FEATURE_TEAMS * 128 + thread_index() % 128;
      Epilogue epilogue{p, tile, shared.staging[feature_team], feature_team, thread};
      if (tile.expert < p.experts) {
        epilogue.prepare();
        consume<TOKENS>(p, tile, shared, ring, epilogue);
      } else {
        epilogue.store_zeros();
      }
    }
  }
}
