// Decodes the weights of a stage into registers, and multiplies them with its x.

struct Consumer {
  const Arguments& p;
  Shared& shared;
  Ring& ring;
  const Tile& tile;
  const int lane, slot, depth;
  Reader reader{p, tile, lane, table_address(shared)};

  template <bool USUAL>
  using Codes = decltype(reader.read<USUAL>(*shared.weights, 0, 0, 0));

  template <bool USUAL>
  DEVICE void load(Codes<USUAL> (&codes)[WARP_GROUPS], int first, int chunk) {
#pragma unroll
    for (int m = 0; m < WARP_GROUPS; ++m)
      codes[m] = reader.read<USUAL>(shared.weights[ring.stage], slot + m, first, chunk);
  }

  template <int N, bool USUAL>
  DEVICE void mma_chunk(float (&sums)[WARP_GROUPS][N / 2], int first, int chunk) {
    Codes<USUAL> codes[WARP_GROUPS];
    load<USUAL>(codes, first, chunk);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      u32 left[2][WARP_GROUPS][4], right[4];
#pragma unroll
      for (int i = 0; i < 2 * WARP_GROUPS; ++i) codes[i / 2].decode(2 * block + i % 2, left[i % 2][i / 2]);
      const int piece = (4 * block + lane / 8) ^ lane % 8;
#pragma unroll
      for (int i = 0; i < N / 8 * PLANES; ++i) {
        load_right(right, address(&shared.x[ring.stage][chunk][i % PLANES][i / PLANES * 8 + lane % 8][piece]));
#pragma unroll
        for (int step = 0; step < 2; ++step)
#pragma unroll
          for (int m = 0; m < WARP_GROUPS; ++m)
            mma<NUMBER>(&sums[m][i / PLANES * 4], left[step][m], right[2 * step], right[2 * step + 1]);
      }
    }
  }

  // For cards with no wgmma, and for few rows, where a wgmma costs as much as it would for 48.
  template <int N>
  DEVICE void by_mma(float (&sums)[WARP_GROUPS][N / 2]) {
#pragma unroll 1
    for (int first = 0; 64 * first < p.k; first += STAGE_CHUNKS, ring.advance()) {
      wait_for_phase(address(&shared.full[ring.stage]), ring.parity);
      u32 unusual = 0;
#pragma unroll
      for (int turn = 0; turn < STAGE_CHUNKS; turn += DEPTH_TEAMS)
#pragma unroll
        for (int m = 0; m < WARP_GROUPS; ++m)
          unusual |= reader.unusual(shared.weights[ring.stage], slot + m, first, turn + depth);
      const int chunks = slot < tile.groups ? min(STAGE_CHUNKS, p.chunks() - first) : 0;
      if (!BALANCED || chunks < STAGE_CHUNKS || __any_sync(WARP, unusual)) {  // two ways would spill a tall tile's sums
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
  DEVICE void by_wgmma(float (&sums)[WARP_GROUPS][N / 2]) {
    u32 left[2][2][WARP_GROUPS][4];  // one block of 32 inputs is decoded while the tensor cores read the one before
    u32 held = 0;                    // the barrier of the last stage, which they may still be reading
    pin(sums);
#pragma unroll 1
    for (int first = 0; first == 0 || 64 * first < p.k; first += STAGE_CHUNKS, ring.advance()) {
      wait_for_phase(address(&shared.full[ring.stage]), ring.parity);
      fence_for_wgmma();
#pragma unroll
      for (int turn = 0; turn < STAGE_CHUNKS; turn += DEPTH_TEAMS) {
        Codes<false> codes[WARP_GROUPS];
        load<false>(codes, first, turn + depth);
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
  DEVICE void consume(const Epilogue& epilogue) {
    if constexpr (N > TOKEN_STEP)
      if (tile.rows <= N - TOKEN_STEP) return consume<N - TOKEN_STEP>(epilogue);
    float sums[WARP_GROUPS][N / 2] = {};
    if constexpr (WGMMA)
      by_wgmma<N>(sums);
    else
      by_mma<N>(sums);
#pragma unroll
    for (int m = 0; m < WARP_GROUPS; ++m) reader.finish(sums[m], slot + m, depth);
    epilogue.finish<N>(sums);
  }
};
