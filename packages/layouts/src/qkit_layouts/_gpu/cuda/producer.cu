// The ring of stages in shared memory, and the team that fills it.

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

// Past the end of K, x and the scales are zeros, so whatever codes the buffer holds add nothing. Rows and groups past
// the end of the tile are not copied: they only reach sums that are never stored.
DEVICE void produce(const Problem& p, const Tile& tile, Shared& shared, Ring& ring) {
  const int thread = thread_index() % 128, warp = thread / 32, lane = thread % 32, chunks = (p.k + 63) / 64;

  // One warp alone issues an instruction every few clocks, so the loop below only adds constants to these.
  const uint4* data[GROUPS / 4];
#pragma unroll
  for (int i = 0; i < GROUPS / 4; ++i) data[i] = tile.line(p, warp + 4 * i, lane / 8) + lane % 8;

  static_assert(2 * GROUPS * STAGE_CHUNKS <= 128, "a thread copies at most one half of a chunk's 32 scales");
  const int scale_chunk = thread / 2 % STAGE_CHUNKS, slot = thread / (2 * STAGE_CHUNKS), group = tile.group(p, slot);
  const int bits = p.scale_warp_bits, scale_row = (group >> (bits + 1) << bits) + (group & ((1 << bits) - 1));
  const uint4* scales = p.scales + tile.expert * p.scale_stride + (i64(scale_row) * chunks + scale_chunk) * 4 +
                        (group >> bits & 1) * 2 + thread % 2;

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
  const u32 to_data = settled(address(&shared.data[0][warp][0][lane]));
  const u32 to_scales = settled(address(shared.scales) + 16 * thread);
  const u32 to_x = settled(address(&shared.x[0][0][0][row][piece ^ row % 8]));
  const int x_slack = settled(8 * chunks - pieces + piece), own_groups = settled(tile.groups - warp);
  const int scale_slack = settled(scale_chunk), has_scales = settled(slot < tile.groups);

#pragma unroll 1
  for (int left = chunks; left > 0; left -= STAGE_CHUNKS, ring.advance()) {
    barrier_wait(address(&shared.empty[ring.stage]), ring.parity ^ 1);
#pragma unroll
    for (int i = 0; i < GROUPS / 4; ++i) {
#pragma unroll
      for (int c = 0; c < STAGE_CHUNKS; ++c) {
        const u32 to = to_data + ring.stage * sizeof(shared.data[0]) + (4 * i * STAGE_CHUNKS + c) * 512;
        const bool wanted = 4 * i < own_groups && (c == 0 || c < left);
        if (BALANCED)
          copy_once(to, data[i] + 8 * c, wanted);
        else
          copy(to, data[i] + 8 * c, wanted, true);
      }
      data[i] += 8 * STAGE_CHUNKS;
    }
    copy(to_scales + ring.stage * sizeof(shared.scales[0]), scales, has_scales, scale_slack < left);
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
    scales += 4 * STAGE_CHUNKS, x += 8 * STAGE_CHUNKS;
  }
}

// Starts the first weights towards L2 while the kernel before this one finishes. That kernel may still be writing the
// counts or the weights, but a wrong guess only wastes the prefetch. More than 20 chunks delay the real copies.
DEVICE void warm(const Problem& p) {
  Tile tile;
  const int line = threadIdx.x % 128;
  if (Schedule<true>(p).next(tile) && line < 4 * tile.groups)
    prefetch(tile.line(p, line / 4, line % 4), 128 * min((p.k + 63) / 64, 20));
}
