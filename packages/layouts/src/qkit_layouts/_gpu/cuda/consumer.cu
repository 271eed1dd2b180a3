// Decodes the weights of a stage into registers, and multiplies them with its x.

// A thread's part of one chunk of one group: four steps, each of two features. Shifts and masks give each code as a bf16
// 2^-126 of its value. If every scale byte is SMALL, below 128, the scales can take up the 2^126.
template <bool SMALL>
struct Codes {
  uint4 words;
  u32 upper, lower;  // each feature's two scales, as bf16

  // From bytes at bits 7 and 23: 0 means 2^-127, which is a subnormal, and 255 NaN.
  static DEVICE u32 scale_pair(u32 bits) {
    bits &= 0x7F807F80;
    return SMALL ? bits : infinity_to_nan(max_halves(bits, 0x00400040));
  }

  DEVICE void set_scales(u32 bytes) {
    if (SMALL) bytes += 126 * 0x01010101;
    upper = scale_pair(bytes << 7), lower = scale_pair(bytes >> 1);
  }

  DEVICE void decode(int step, u32 (&out)[4]) const {
    constexpr u32 FIELDS = 0x81C081C0, TWO_TO_126 = 0x7E807E80;
    const u32 word = step == 0 ? words.x : step == 1 ? words.y : step == 2 ? words.z : words.w;
    const u32 last = (word << 1 & 0x80008000) | (word >> 3 & 0x01800180) | (word >> 7 & 0x00400040);
    const u32 tiny[4] = {word & FIELDS, word << 3 & FIELDS, word << 6 & FIELDS, last};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = multiply(SMALL ? tiny[i] : multiply(tiny[i], TWO_TO_126), twice(i % 2 ? lower : upper, step / 2));
  }
};

struct Consumer {
  const Problem& p;
  Shared& shared;
  Ring& ring;
  const Tile& tile;
  const int lane, slot, depth;

  DEVICE u32 scale_bytes(int m, int first, int chunk) const {
    const u32 bytes = shared.scales[ring.stage][slot + m][chunk][lane / 4];
    return HALF_CHUNK && 64 * (first + chunk) + 32 == p.k ? bytes & 0xFFFF : bytes;  // the padding may hold NaN
  }

  template <bool SMALL>
  DEVICE void load(Codes<SMALL> (&codes)[WARP_GROUPS], int first, int chunk) const {
#pragma unroll
    for (int m = 0; m < WARP_GROUPS; ++m) {
      codes[m].words = shared.data[ring.stage][slot + m][chunk][lane];
      codes[m].set_scales(scale_bytes(m, first, chunk));
    }
  }

  template <int N, bool SMALL>
  DEVICE void mma_chunk(float (&sums)[WARP_GROUPS][N / 2], int first, int chunk) const {
    Codes<SMALL> codes[WARP_GROUPS];
    load(codes, first, chunk);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      u32 right[N / 8 * PLANES][4], left[4];
      const int piece = (4 * block + lane / 8) ^ lane % 8;
#pragma unroll
      for (int i = 0; i < N / 8 * PLANES; ++i)
        load_right(right[i], address(&shared.x[ring.stage][chunk][i % PLANES][i / PLANES * 8 + lane % 8][piece]));
#pragma unroll
      for (int step = 0; step < 2; ++step)
#pragma unroll
        for (int m = 0; m < WARP_GROUPS; ++m) {
          codes[m].decode(2 * block + step, left);
#pragma unroll
          for (int i = 0; i < N / 8 * PLANES; ++i)
            mma<bf16>(&sums[m][i / PLANES * 4], left, right[i][2 * step], right[i][2 * step + 1]);
        }
    }
  }

  // For few rows, where a wgmma costs as much as it would for 48.
  template <int N>
  DEVICE void by_mma(float (&sums)[WARP_GROUPS][N / 2]) const {
#pragma unroll 1
    for (int first = 0; 64 * first < p.k; first += STAGE_CHUNKS, ring.advance()) {
      barrier_wait(address(&shared.full[ring.stage]), ring.parity);
      u32 every = 0;
#pragma unroll
      for (int turn = 0; turn < STAGE_CHUNKS; turn += DEPTH_TEAMS)
#pragma unroll
        for (int m = 0; m < WARP_GROUPS; ++m) every |= scale_bytes(m, first, turn + depth);
      const int chunks = slot < tile.groups ? min(STAGE_CHUNKS, (p.k + 63) / 64 - first) : 0;
      if (chunks < STAGE_CHUNKS || __any_sync(WARP, every & 0x80808080)) {
#pragma unroll 1
        for (int chunk = depth; chunk < chunks; chunk += DEPTH_TEAMS) mma_chunk<N, false>(sums, first, chunk);
      } else {
#pragma unroll
        for (int turn = 0; turn < STAGE_CHUNKS; turn += DEPTH_TEAMS) mma_chunk<N, true>(sums, first, turn + depth);
      }
      __syncwarp();
      if (lane == 0) barrier_arrive(address(&shared.empty[ring.stage]));
    }
  }

  template <int N>
  DEVICE void by_wgmma(float (&sums)[WARP_GROUPS][N / 2]) const {
    u32 left[2][2][WARP_GROUPS][4];  // one block of 32 inputs is decoded while the tensor cores read the one before
    u32 held = 0;                    // the barrier of the last stage, which they may still be reading
    pin(sums);
#pragma unroll 1
    for (int first = 0; first == 0 || 64 * first < p.k; first += STAGE_CHUNKS, ring.advance()) {
      barrier_wait(address(&shared.full[ring.stage]), ring.parity);
      fence_for_wgmma();
#pragma unroll
      for (int turn = 0; turn < STAGE_CHUNKS; turn += DEPTH_TEAMS) {
        Codes<false> codes[WARP_GROUPS];
        load(codes, first, turn + depth);
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          wgmma_wait<1>();
          if (turn == 0 && block == 1 && held && lane == 0) barrier_arrive(held);
#pragma unroll
          for (int step = 0; step < 2; ++step)
#pragma unroll
            for (int m = 0; m < WARP_GROUPS; ++m) codes[m].decode(2 * block + step, left[block][step][m]);
          pin(left[block]);
          wgmma_begin();
#pragma unroll
          for (int step = 0; step < 2; ++step)
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane) {
              const u64 right = describe(address(shared.x[ring.stage][turn + depth][plane])) + 4 * block + 2 * step;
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
  }

  // Multiplies as few rows, in steps of TOKEN_STEP, as hold the tile's.
  template <int N>
  DEVICE void consume(const Epilogue& epilogue) const {
    if constexpr (N > TOKEN_STEP)
      if (tile.rows <= N - TOKEN_STEP) return consume<N - TOKEN_STEP>(epilogue);
    float sums[WARP_GROUPS][N / 2] = {};
    if constexpr (BALANCED)
      by_mma<N>(sums);
    else
      by_wgmma<N>(sums);
    epilogue.finish<N>(sums);
  }
};
