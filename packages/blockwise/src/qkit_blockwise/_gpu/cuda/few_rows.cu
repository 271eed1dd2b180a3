// y = x Wᵀ + bias for a few rows of x, decoding W from the checkpoint's own layout into the tensor cores.
//
// A block owns 16 * TILES rows of W and 8 * OCTETS rows of x. Its warps take turns along k, 128 columns at a time:
//
//     columns ->  | warp 0 | warp 1 | ... | warp 0 | ...          one warp:  | lane 0 | lane 1 | lane 2 | lane 3 |  row 0
//                                                                            | lane 4 | ...                         row 1
//
// A lane's 16 bytes are a *run*: 32 weights with one scale. `mma` wants other columns from that lane, but a sum does not
// care about order, so the lane simply takes the same columns of x. A byte becomes two weights by one lookup in shared
// memory, where each lane has a bank to itself. The warps' sums meet at the end in a fixed order.
//
// Defined by the launcher: BFLOAT, WARPS, TILES, OCTETS, RESIDENT, NESTED, GROUPED, Count, Index.

using Half = unsigned short;

struct Arguments {
  const uint4* codes;
  const float *table, *absmax, *nested_absmax, *nested_table, *offset;
  const uint4* x;
  const Half* bias;
  const Count* counts;
  const Index* gather;
  Half* y;
  int rows, gates, top_k, experts, N, runs, block_shift, nested_shift,
      low_first;  // the shifts are from runs and from blocks
};

constexpr int THREADS = 32 * WARPS, HEIGHT = 16 * TILES, TOKENS = 8 * OCTETS, PITCH = HEIGHT + 4;
// Whether a tile's registers are loaded again as soon as it is done. Elsewhere that was slower, or spilled.
constexpr bool REFILL_EARLY = TILES == 2 && OCTETS == 1 && !NESTED;

#if BFLOAT
#define HALF "bf16"
using Number = bf16;
#else
#define HALF "f16"
using Number = f16;
#endif

__device__ __forceinline__ u32 times(u32 a, u32 b) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

// The pair for one byte of a word. A dot product of bytes picks it, scales it and adds the base in one instruction.
__device__ __forceinline__ u32 look_up(u32 bank, u32 word, int byte) {
  u32 address, both;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(address) : "r"(word), "r"(128u << 8 * byte), "r"(bank));
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(both) : "r"(address));
  return both;
}

// Each byte of codes is read once, so it should not push x and the scales out of L1.
__device__ __forceinline__ void load_once(u32 (&to)[4], const uint4* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

// A block's rows of x, and their expert. The rows after all experts count as one more.
struct Tile {
  int expert, begin, end;
};

// The sum over this lane and those before it, cut to `most`.
__device__ __forceinline__ u32 running_sum(u32 value, u32 most, int lane) {
  for (int d = 1; d < 32; d *= 2) value = min(value + __shfl_up_sync(~0u, value, d) * (lane >= d), most);
  return value;
}

__device__ __forceinline__ Tile find_tile(const Arguments& a, int tile, int lane) {
  if (!GROUPED) return {0, tile * TOKENS, a.rows};
  for (int base = 0, taken = 0; base <= a.experts; base += 32) {
    const int left = a.rows - taken;
    const int count = base + lane < a.experts ? min(max(i64(a.counts[base + lane]), 0ll), i64(left)) : left;
    const int end = taken + running_sum(count, left, lane), before = __shfl_up_sync(~0u, end, 1);
    const int begin = lane ? before : taken, tiles = (end - begin + TOKENS - 1) / TOKENS;
    const int through = running_sum(tiles, a.rows, lane);
    if (const u32 past = __ballot_sync(~0u, through > tile)) {
      const int owner = __ffs(past) - 1, mine = begin + (tile - through + tiles) * TOKENS;
      return {base + owner, __shfl_sync(~0u, mine, owner), __shfl_sync(~0u, end, owner)};
    }
    tile -= __shfl_sync(~0u, through, 31), taken = __shfl_sync(~0u, end, 31);
  }
  return {a.experts, 0, 0};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) few_rows(const __grid_constant__ Arguments a) {
  __shared__ union {
    uint4 fill[256 * 8];
    u32 pairs[256][32];
    float partial[WARPS][8][PITCH];
  } shared;
  __shared__ float nested_table[NESTED ? 256 : 1];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, strips = (a.N + HEIGHT - 1) / HEIGHT;
  const int first_row = blockIdx.x % strips * HEIGHT;

#if __CUDA_ARCH__ >= 900
  // This launch may begin while the one before it runs. Until that ends we may read nothing, but can warm the L2 cache.
  if (!GROUPED && threadIdx.x < min(HEIGHT, a.N - first_row))
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(a.codes + i64(first_row + threadIdx.x) * a.runs),
                 "r"(16 * min(4 * WARPS, a.runs)));
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif

  const float entry = a.table[lane % 16];
  const Tile tile = find_tile(a, blockIdx.x / strips, lane);
  const int tokens = min(tile.end - tile.begin, TOKENS);
  if (tile.expert >= a.experts) {
    for (int i = threadIdx.x; i < tokens * HEIGHT; i += THREADS)
      if (first_row + i % HEIGHT < a.N) a.y[i64(tile.begin + i / HEIGHT) * a.N + first_row + i % HEIGHT] = 0;
    return;
  }

  const uint4* x[OCTETS];  // null if there is no such row
  for (int o = 0; o < OCTETS; ++o) {
    const int token = 8 * o + lane / 4;
    const i64 gate = token >= tokens ? -1 : GROUPED && a.gather ? a.gather[tile.begin + token] : tile.begin + token;
    x[o] = gate >= 0 && gate < a.gates ? a.x + i64(GROUPED ? u32(gate) / a.top_k : gate) * a.runs * 4 : nullptr;
  }
  // Runs are counted in 32 bits, from the start of the codes. Rows and runs past the end repeat the last, against x = 0.
  const u32 matrix = u32(tile.expert) * a.N, top = (matrix + first_row + lane / 4) * a.runs;
  const u32 last = (matrix + a.N - 1) * a.runs;
  const float mean = NESTED ? *a.offset : 0;
  u32 codes[2 * TILES][4], scale_codes[2 * TILES];
  float scales[2 * TILES];
  uint4 inputs[OCTETS][4];
  const auto load_tile = [&](int t, int run) {
#pragma unroll
    for (int r = 2 * t; r < 2 * t + 2; ++r) {
      const u32 at = min(top + 8 * r * a.runs, last) + min(run, a.runs - 1), block = at >> a.block_shift;
      load_once(codes[r], a.codes + at);
      scales[r] = NESTED ? a.nested_absmax[block >> a.nested_shift] : a.absmax[block];
      if (NESTED) scale_codes[r] = reinterpret_cast<const unsigned char*>(a.absmax)[block];
    }
  };
  const auto load_x = [&](int run) {
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
      const u32 other = GROUPED && !x[o] ? 0x7FFF7FFF : 0;  // NaN, which is stored only for an index outside x
#pragma unroll
      for (int i = 0; i < 4; ++i)
        inputs[o][i] = x[o] && run < a.runs ? x[o][4 * run + i] : uint4{other, other, other, other};
    }
  };
#pragma unroll
  for (int t = 0; t < TILES; ++t) load_tile(t, 4 * warp + lane % 4);
  load_x(4 * warp + lane % 4);

#pragma unroll
  for (int lap = 0; lap < 256 * 8; lap += THREADS) {
    const int i = lap + threadIdx.x;
    const float high = __shfl_sync(~0u, entry, i / 128), low = __shfl_sync(~0u, entry, i / 8 % 16);
    const u32 both = a.low_first ? pair_of<Number>(low, high) : pair_of<Number>(high, low);
    shared.fill[i] = {both, both, both, both};
  }
  for (int i = threadIdx.x; NESTED && i < 256; i += THREADS) nested_table[i] = a.nested_table[i];
  __syncthreads();

  const u32 bank = __cvta_generic_to_shared(&shared.pairs[0][lane]);
  float sums[TILES][OCTETS][4] = {};
#pragma unroll 1
  for (int run = 4 * warp; run < a.runs;) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      u32 scale[2];
      for (int h = 0; h < 2; ++h) {
        const int r = 2 * t + h;
        const float value = NESTED ? __fadd_rn(__fmul_rn(nested_table[scale_codes[r]], scales[r]), mean) : scales[r];
        scale[h] = pair_of<Number>(value, value);
      }
#pragma unroll
      for (int step = 0; step < 8; ++step) {  // two bytes of each of the lane's two rows
        u32 weights[4];
        for (int i = 0; i < 4; ++i)
          weights[i] = times(look_up(bank, codes[2 * t + i % 2][step / 2], step % 2 * 2 + i / 2), scale[i % 2]);
        for (int o = 0; o < OCTETS; ++o) {
          const uint4 in = inputs[o][step / 2];
          mma<Number>(sums[t][o], weights, step % 2 ? in.z : in.x, step % 2 ? in.w : in.y);
        }
      }
      if (REFILL_EARLY && run + 4 * WARPS < a.runs) load_tile(t, run + 4 * WARPS + lane % 4);
    }
    if ((run += 4 * WARPS) < a.runs) {
#pragma unroll
      for (int t = 0; !REFILL_EARLY && t < TILES; ++t) load_tile(t, run + lane % 4);
      load_x(run + lane % 4);
    }
  }

#pragma unroll
  for (int o = 0; o < OCTETS; ++o) {
    if (8 * o >= tokens) break;
    __syncthreads();
    for (int i = 0; i < 4 * TILES; ++i)
      shared.partial[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][o][i % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < min(tokens - 8 * o, 8) * HEIGHT; i += THREADS) {
      const int token = i / HEIGHT, row = first_row + i % HEIGHT;
      if (row >= a.N) continue;
      float sum = a.bias ? widen(Number{a.bias[matrix + row]}) : 0;
      for (int w = 0; w < WARPS; ++w) sum += shared.partial[w][token][i % HEIGHT];
      a.y[i64(tile.begin + 8 * o + token) * a.N + row] = pair_of<Number>(sum, 0);
    }
  }
}
