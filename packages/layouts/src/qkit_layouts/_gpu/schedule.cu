// The problem, and how it is cut into tiles of FEATURES output features by TOKENS rows of one expert.

struct Problem {
  const uint4 *x, *data, *scales;  // x is [tokens, PLANES, k] in bf16
  const int *counts, *gather;
  const BIAS* bias;
  const GATE* gate_weights;
  OUT* out;
  i64 data_stride, scale_stride;  // per expert, in uint4
  int tokens, rows, experts, n, k, top_k, scale_warp_bits, feature_tiles, most_tiles;
  float alpha, limit;
};

enum { PLAIN, HALVES, INTERLEAVED };  // ACTIVATION, by where an output's gate and up rows are

// A group is 16 features, and a chunk 64 inputs: one warp's operand for four wgmma steps, in 512 bytes.
constexpr int GROUPS = 4 * FEATURE_TEAMS * WARP_GROUPS, FEATURES = 16 * GROUPS;

struct Tile {
  int expert;  // `experts` for the rows that no expert has
  int first_row, rows, feature_tile;

  // With HALVES a tile alternates groups of gates with their groups of ups. Slots past the end repeat the last group.
  DEVICE int group(const Problem& p, int slot) const {
    const int plain = feature_tile * GROUPS + slot;
    return min(ACTIVATION == HALVES ? plain % 2 * (p.n / 32) + plain / 2 : plain, (p.n - 1) / 16);
  }

  // The row of x that a row of the tile reads, or -1 if `gather` points outside x.
  DEVICE int token(const Problem& p, int row) const {
    if (!p.gather) return first_row + row;
    const u32 gate = p.gather[first_row + row], token = gate / p.top_k;
    return int(gate) >= 0 && token < p.tokens ? int(token) : -1;
  }
};

// A block takes every gridDim.x-th tile. Each warp finds its tiles alone, by scanning the counts of 32 experts at a time.
struct Schedule {
  int index = blockIdx.x, first_expert = 0;
  u32 tiles_before = 0, rows_before = 0;

  // An inclusive scan that saturates, so that no counts can lead outside the rows.
  static DEVICE u32 scan(u32 own, u32 most) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const u32 other = __shfl_up_sync(WARP, own, step);
      if (threadIdx.x % 32 >= step) own = min(own + other, most);
    }
    return own;
  }

  DEVICE bool next(const Problem& p, Tile& tile) {
    if (index >= p.most_tiles) return false;
    const u32 wanted = index / p.feature_tiles, rows = p.rows, lane = threadIdx.x % 32;
    tile.feature_tile = index % p.feature_tiles;
    index += gridDim.x;
    if (!p.counts) {
      tile.expert = 0, tile.first_row = wanted * TOKENS, tile.rows = min(TOKENS, p.rows - tile.first_row);
      return true;
    }
    for (; rows_before < rows; first_expert += 32) {
      const int expert = first_expert + lane;
      const u32 count = expert < p.experts ? max(p.counts[expert], 0) : rows;
      const u32 end = min(rows_before + scan(min(count, rows), rows), rows);
      const u32 previous = __shfl_up_sync(WARP, end, 1), start = lane ? previous : rows_before;
      const u32 tiles = (end - start + TOKENS - 1) / TOKENS, tiles_end = tiles_before + scan(tiles, rows);
      if (const u32 reached = __ballot_sync(WARP, tiles_end > wanted)) {
        const int owner = __ffs(reached) - 1;
        tile.expert = first_expert + owner;
        tile.first_row = __shfl_sync(WARP, start + (wanted + tiles - tiles_end) * TOKENS, owner);
        tile.rows = min(TOKENS, __shfl_sync(WARP, end, owner) - tile.first_row);
        return true;
      }
      tiles_before = __shfl_sync(WARP, tiles_end, 31), rows_before = __shfl_sync(WARP, end, 31);
    }
    return false;
  }
};
