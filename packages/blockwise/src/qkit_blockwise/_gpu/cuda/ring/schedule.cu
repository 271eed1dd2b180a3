// The problem, and how it is cut into tiles: up to GROUPS groups of features by up to TOKENS rows of one expert.

struct Problem {
  const uint4* x;  // [tokens, PLANES, k] of NUMBER
  const int *counts, *gather;
  const BIAS* bias;
  const GATE* gate_weights;
  OUT* out;
  int tokens, rows, experts, n, k, top_k;
  float alpha, limit;

  DEVICE int chunks() const { return (k + 63) / 64; }
};

enum { PLAIN, HALVES, INTERLEAVED };  // ACTIVATION, by where an output's gate and up rows are

// A group is 16 features, and a chunk 64 inputs: one warp's operand for four steps of the tensor cores.
constexpr int GROUPS = 4 * FEATURE_TEAMS * WARP_GROUPS, CONSUMERS = 128 * FEATURE_TEAMS * DEPTH_TEAMS;

struct Tile {
  int expert, first_row, rows, first_group, groups;

  // With HALVES, groups of gates alternate with their groups of ups.
  DEVICE int group(const Problem& p, int slot) const {
    const int own = first_group + slot;
    return ACTIVATION == HALVES ? own % 2 * (p.n / 32) + own / 2 : own;
  }

  // The row of x that a row of the tile reads, or -1 if `gather` points outside x.
  DEVICE int token(const Problem& p, int row) const {
    if (!p.gather) return first_row + row;
    const u32 gate = p.gather[first_row + row], token = gate / p.top_k;
    return int(gate) >= 0 && token < p.tokens ? int(token) : -1;
  }
};

// 32 experts, one in each lane: where its rows and its bands of TOKENS rows end. No counts can lead outside the rows.
struct Experts {
  u32 end, bands_end;
  u32 origin;  // band b starts at row origin + b * TOKENS

  static DEVICE u32 saturating_scan(u32 own, u32 most) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const u32 other = __shfl_up_sync(WARP, own, step);
      if (threadIdx.x % 32 >= step) own = min(own + other, most);
    }
    return own;
  }

  template <bool EARLY>
  static DEVICE Experts scan(const Problem& p, int first, u32 rows_before, u32 bands_before) {
    const int lane = threadIdx.x % 32, expert = first + lane;
    const int count = expert >= p.experts ? 0 : EARLY ? __ldcv(p.counts + expert) : p.counts[expert];
    const u32 rows = p.rows, end = min(rows_before + saturating_scan(min(max(count, 0), p.rows), rows), rows);
    const u32 previous = __shfl_up_sync(WARP, end, 1), start = lane ? previous : rows_before;
    const u32 bands = (end - start + TOKENS - 1) / TOKENS, bands_end = bands_before + saturating_scan(bands, rows);
    return {end, bands_end, start - (bands_end - bands) * TOKENS};
  }
};

// The tiles of a block, which each of its warps works out alone. Blocks take tiles in turn, so that those running
// together share L2. When memory sets the pace, a thin last wave would leave it idle, so bands are cut into as many
// equal tiles as fill the waves: they are BALANCED.
template <bool EARLY = false>  // reads the counts past L1, as they may not be final yet
struct Schedule {
  static constexpr u32 UNIT = !BALANCED ? GROUPS : ACTIVATION == HALVES ? 2 : 1;  // groups that stay together
  const Problem& p;
  const u32 groups = (p.n + 15) / 16, units = (groups + UNIT - 1) / UNIT;
  u32 live_rows = p.rows, across = (groups + GROUPS - 1) / GROUPS, index = blockIdx.x, tiles;
  u32 first_expert = 0;
  Experts held;  // the 32 from `first_expert`

  DEVICE Schedule(const Problem& p) : p(p) {
    u32 bands = (live_rows + TOKENS - 1) / TOKENS;
    if (p.counts) live_rows = bands = 0;
#pragma unroll 1
    for (int first = 0; p.counts && first < p.experts; first += 32) {
      const Experts own = Experts::scan<EARLY>(p, first, live_rows, bands);
      live_rows = __shfl_sync(WARP, own.end, 31), bands = __shfl_sync(WARP, own.bands_end, 31);
      if (first == 0) held = own;
    }
    if (BALANCED && bands) across = min((bands * across + gridDim.x - 1) / gridDim.x * gridDim.x / bands, units);
    tiles = bands * across;
  }

  DEVICE bool next(Tile& tile) {
    if (index >= tiles) return false;
    const u32 band = index / across, column = index % across;
    const u32 share = BALANCED ? units / across : 1, extra = units - share * across;
    tile.first_group = UNIT * (column * share + min(column, extra));
    tile.groups = min(UNIT * (share + (column < extra)), groups - tile.first_group);
    index += gridDim.x;
    if (!p.counts) {
      tile.expert = 0, tile.first_row = band * TOKENS, tile.rows = min(TOKENS, p.rows - tile.first_row);
      return true;
    }
#pragma unroll 1
    while (true) {
      if (const u32 reached = __ballot_sync(WARP, held.bands_end > band)) {
        const int owner = __ffs(reached) - 1;
        tile.expert = first_expert + owner;
        tile.first_row = __shfl_sync(WARP, held.origin + band * TOKENS, owner);
        tile.rows = min(TOKENS, __shfl_sync(WARP, held.end, owner) - tile.first_row);
        return true;
      }
      if ((first_expert += 32) >= p.experts) return false;
      held =
          Experts::scan<EARLY>(p, first_expert, __shfl_sync(WARP, held.end, 31), __shfl_sync(WARP, held.bands_end, 31));
    }
  }
};
