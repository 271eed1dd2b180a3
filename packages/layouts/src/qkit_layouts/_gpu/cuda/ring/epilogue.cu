// From a tile's float32 sums to the output: adds the teams that split K, then bias, activation and gate weights.
//
// The tensor cores leave a thread with scattered rows of two features, and the output wants runs of features. So the sums cross
// shared memory, SLICE rows at a time, and each thread reads back the same four features of several rows.

constexpr int TEAM_FEATURES = 64 * WARP_GROUPS;
constexpr int PITCH = TEAM_FEATURES + 4;  // so that the four lanes of a quad write to different banks

struct Staging {  // one for each feature team
  float sums[DEPTH_TEAMS][SLICE][PITCH];
  float factors[TOKENS];
};

struct Epilogue {
  static constexpr int THREADS = 128 * DEPTH_TEAMS, ACROSS = TEAM_FEATURES / 4, DOWN = THREADS / ACROSS;
  static constexpr int OUTPUTS = ACTIVATION == PLAIN ? 4 : 2;
  struct alignas(OUTPUTS * sizeof(OUT)) Run {
    OUT values[OUTPUTS];
  };

  const Problem& p;
  const Tile& tile;
  Staging& staging;
  const u32 team, thread;  // the feature team, and the thread among all that share its features
  const u32 feature = 16 * tile.first_group + team * TEAM_FEATURES + thread % ACROSS * 4;  // gate, up, gate, up
  const u32 end = min(p.n, 16 * (tile.first_group + tile.groups));
  float bias[4] = {};

  // Runs before the main loop, so that these loads wait together with the first weights.
  DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int stored = ACTIVATION == HALVES ? i % 2 * (p.n / 2) + (feature + i) / 2 : feature + i;
      if (p.bias && feature + i < end) bias[i] = widen(p.bias[i64(tile.expert) * p.n + stored]);
    }
#pragma unroll 1
    for (int row = thread; row < tile.rows; row += THREADS) {
      const float weight = p.gate_weights ? widen(p.gate_weights[tile.first_row + row]) : 1.0f;
      staging.factors[row] = tile.token(p, row) < 0 ? __int_as_float(0x7FC00000) : weight;
    }
  }

  DEVICE float activate(float gate, float up) const {
    gate = at_most(gate, p.limit), up = at_least(at_most(up, p.limit), -p.limit);
    return gate * sigmoid(p.alpha * gate) * (ACTIVATION == INTERLEAVED ? up + 1 : up);
  }

  DEVICE Run result(int first, int row) const {
    float z[4] = {bias[0], bias[1], bias[2], bias[3]};
#pragma unroll
    for (int depth = 0; depth < DEPTH_TEAMS; ++depth) {
      const float4 part = *reinterpret_cast<const float4*>(&staging.sums[depth][row][thread % ACROSS * 4]);
      z[0] += part.x, z[1] += part.y, z[2] += part.z, z[3] += part.w;
    }
    if (ACTIVATION != PLAIN) z[0] = activate(z[0], z[1]), z[1] = activate(z[2], z[3]);
    Run run;
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) run.values[i] = narrow<OUT>(z[i] * staging.factors[first + row]);
    return run;
  }

  DEVICE void store(int row, const Run& run) const {
    const u32 width = u32(p.n) / (4 / OUTPUTS), column = feature / (4 / OUTPUTS);
    OUT* out = p.out + (u64(tile.first_row) * width + column) + u64(u32(row)) * width;
    if (WHOLE_RUNS && row < tile.rows && feature < end) *reinterpret_cast<Run*>(out) = run;
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i)
      if (!WHOLE_RUNS && row < tile.rows && feature + i * (4 / OUTPUTS) < end) out[i] = run.values[i];
  }

  template <int N>
  DEVICE void finish(const float (&sums)[WARP_GROUPS][N / 2]) const {
    constexpr int TOGETHER = SLICE < 2 * DOWN ? 1 : SLICE < 4 * DOWN ? 2 : 4;  // rows whose latencies overlap
    const int lane = thread % 32;
#pragma unroll
    for (int first = 0; first < N; first += SLICE) {
#pragma unroll
      for (int m = 0; m < WARP_GROUPS; ++m) {
        const int slot = thread / 32 % 4 * WARP_GROUPS + m;
#pragma unroll
        for (int i = 0; i < SLICE / 2 && first / 2 + i < N / 2; ++i) {
          const int own = lane / 4 + i / 2 % 2 * 8, row = i / 4 * 8 + lane % 4 * 2 + i % 2;
          const int column = ACTIVATION == HALVES ? slot / 2 * 32 + 2 * own + slot % 2 : 16 * slot + own;
          staging.sums[thread / 128][row][column] = sums[m][first / 2 + i];
        }
      }
      sync_threads(1 + team, THREADS);
#pragma unroll 1
      for (int row = thread / ACROSS; row < min(SLICE, tile.rows - first); row += TOGETHER * DOWN) {
        Run runs[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) runs[i] = result(first, row + i * DOWN);
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) store(first + row + i * DOWN, runs[i]);
      }
      sync_threads(1 + team, THREADS);
    }
  }
};

// One team of each block zeroes the rows that no expert has.
DEVICE void clear_rest(const Problem& p, u32 live_rows) {
  const int width = ACTIVATION == PLAIN ? p.n : p.n / 2;
#pragma unroll 1
  for (i64 row = live_rows + blockIdx.x; row < p.rows; row += gridDim.x)
#pragma unroll 1
    for (int column = threadIdx.x % 128; column < width; column += 128) p.out[row * width + column] = {};
}
