// The ring of stages in shared memory, and the team that fills it.

struct Shared {
  uint4 x[STAGES][STAGE_CHUNKS][PLANES][TOKENS][8];
  Weights weights[STAGES];
  Staging staging[FEATURE_TEAMS];
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) + TABLE_BYTES == SHARED_BYTES, "Tiling.stages_and_bytes must mirror Shared");

DEVICE u32 table_address(const Shared& shared) { return address(&shared) + sizeof(Shared); }

struct Ring {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Past the end of K, x and the scales are zeros, so whatever codes the buffer holds add nothing. Rows and groups past
// the end of the tile are not copied: they only reach sums that are never stored.
DEVICE void produce(const Arguments& p, const Tile& tile, Shared& shared, Ring& ring) {
  const int thread = thread_index() % 128, chunks = p.chunks();

  // One warp alone issues an instruction every few clocks, so the loop below only adds constants to these.
  Fetcher weights(p, tile, shared.weights[0], thread);
  constexpr int PASSES = (TOKENS + 15) / 16;
  constexpr u32 NONE = 0xFFFFFFFF;
  const int row = thread / 8, piece = thread % 8, pieces = p.k / 8;
  const uint4* x = p.x + piece;
  u32 x_rows[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int token = row + 16 * i < tile.rows ? tile.token(p, row + 16 * i) : -1;
    x_rows[i] = token < 0 ? NONE : u32(token) * PLANES * pieces;
  }
  const u32 to_x = settled(address(&shared.x[0][0][0][row][piece ^ row % 8]));
  const int x_slack = settled(8 * chunks - pieces + piece);

#pragma unroll 1
  for (int left = chunks; left > 0; left -= STAGE_CHUNKS, ring.advance()) {
    wait_for_phase(address(&shared.empty[ring.stage]), ring.parity ^ 1);
    weights.fetch(p, ring.stage, left);
#pragma unroll
    for (int i = 0; i < PASSES * PLANES; ++i) {
      const uint4* from = x + (x_rows[i / PLANES] + i % PLANES * pieces);
#pragma unroll
      for (int c = 0; c < STAGE_CHUNKS; ++c) {
        const u32 to =
            to_x + ring.stage * sizeof(shared.x[0]) + ((c * PLANES + i % PLANES) * TOKENS + i / PLANES * 16) * 128;
        copy(to, from + 8 * c, x_rows[i / PLANES] != NONE, 8 * c + x_slack < 8 * left);
      }
    }
    barrier_arrive_after_copies(address(&shared.full[ring.stage]));
    x += 8 * STAGE_CHUNKS;
  }
}

// Starts the first weights towards L2 while the kernel before this one finishes. That kernel may still be writing the
// counts or the weights, but a wrong guess only wastes the prefetch.
DEVICE void warm(const Arguments& p) {
#if __CUDA_ARCH__ >= 900
  if (Tile tile; Schedule<true>(p).next(tile)) Fetcher::warm(p, tile, threadIdx.x % 128);
#endif
}
