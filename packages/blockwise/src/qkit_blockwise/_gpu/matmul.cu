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
// Defined by the launcher: BFLOAT, WARPS, TILES, OCTETS, RESIDENT, NESTED, GROUPED, Offset, Index.

using u32 = unsigned;
using i64 = long long;
using Half = unsigned short;

struct Arguments {
  const uint4* codes;
  const float *table, *absmax, *nested_absmax, *nested_table, *offset;
  const uint4* x;
  const Half* bias;
  const Offset* offsets;
  const Index* gather;
  Half* y;
  int rows, x_rows, experts, N, runs, block_shift, nested_shift, low_first;  // the shifts are from runs and from blocks
};

constexpr int THREADS = 32 * WARPS, HEIGHT = 16 * TILES, TOKENS = 8 * OCTETS, PITCH = HEIGHT + 4;

#if BFLOAT
#define HALF "bf16"
__device__ __forceinline__ float widen(Half x) { return __uint_as_float(u32(x) << 16); }
#else
#define HALF "f16"
__device__ __forceinline__ float widen(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
#endif

__device__ __forceinline__ u32 pair(float low, float high) {
  u32 both;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

__device__ __forceinline__ u32 times(u32 a, u32 b) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

__device__ __forceinline__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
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

// A block's rows of x, and their expert. Rows before and after all experts count as experts -1 and `experts`.
struct Tile {
  int expert, begin, end;
};

__device__ __forceinline__ Tile find_tile(const Arguments& a, int tile, int lane) {
  if (!GROUPED) return {0, tile * TOKENS, a.rows};
  const auto bound = [&](int i) { return i > a.experts ? a.rows : int(min(max(i64(a.offsets[i]), 0ll), i64(a.rows))); };
  const int first = bound(0);
  if (tile * TOKENS < first) return {-1, tile * TOKENS, first};
  tile -= (first + TOKENS - 1) / TOKENS;
  for (int base = 0; base <= a.experts; base += 32) {
    const int begin = bound(base + lane), end = bound(base + lane + 1), tiles = (max(end - begin, 0) + TOKENS - 1) / TOKENS;
    int through = tiles;
    for (int d = 1; d < 32; d *= 2) through += __shfl_up_sync(~0u, through, d) * (lane >= d);
    if (const u32 past = __ballot_sync(~0u, through > tile)) {
      const int owner = __ffs(past) - 1, mine = begin + (tile - through + tiles) * TOKENS;
      return {base + owner, __shfl_sync(~0u, mine, owner), __shfl_sync(~0u, end, owner)};
    }
    tile -= __shfl_sync(~0u, through, 31);
  }
  return {-1, 0, 0};
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) matmul(const __grid_constant__ Arguments a) {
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
  const auto prefetch = [&](i64 matrix, int run) {
    if (threadIdx.x < min(HEIGHT, a.N - first_row) && run < a.runs)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(a.codes + (matrix + first_row + threadIdx.x) * a.runs + run),
                   "r"(16 * min(4 * WARPS, a.runs - run)));
  };
  if (AHEAD && !GROUPED) prefetch(0, 0);
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (TRIGGER == 1) asm volatile("griddepcontrol.launch_dependents;");
#endif

  const float entry = a.table[lane % 16];
  const Tile tile = find_tile(a, blockIdx.x / strips, lane);
  const int tokens = min(tile.end - tile.begin, TOKENS);
  if (tile.expert < 0 || tile.expert >= a.experts) {
    for (int i = threadIdx.x; i < tokens * HEIGHT; i += THREADS)
      if (first_row + i % HEIGHT < a.N) a.y[i64(tile.begin + i / HEIGHT) * a.N + first_row + i % HEIGHT] = 0;
    return;
  }

  const uint4* x[OCTETS];  // null for a row of zeros
  for (int o = 0; o < OCTETS; ++o) {
    const int token = 8 * o + lane / 4;
    const i64 source = token >= tokens ? -1 : GROUPED && a.gather ? a.gather[tile.begin + token] : tile.begin + token;
    x[o] = source >= 0 && source < a.x_rows ? a.x + source * a.runs * 4 : nullptr;
  }
  // Runs are counted in 32 bits, from the start of the codes. Rows and runs past the end repeat the last, against x = 0.
  const u32 matrix = u32(tile.expert) * a.N, top = (matrix + first_row + lane / 4) * a.runs;
  const u32 last = (matrix + a.N - 1) * a.runs;
  const float mean = NESTED ? *a.offset : 0;
  u32 codes[2 * TILES][4], scale_codes[2 * TILES];
  float scales[2 * TILES];
  uint4 inputs[OCTETS][4];
  const auto load = [&](int run) {
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      const u32 at = min(top + 8 * r * a.runs, last) + min(run, a.runs - 1), block = at >> a.block_shift;
      load_once(codes[r], a.codes + at);
      scales[r] = NESTED ? a.nested_absmax[block >> a.nested_shift] : a.absmax[block];
      if (NESTED) scale_codes[r] = reinterpret_cast<const unsigned char*>(a.absmax)[block];
    }
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i)
      inputs[i / 4][i % 4] = x[i / 4] && run < a.runs ? x[i / 4][4 * run + i % 4] : uint4{};
#if __CUDA_ARCH__ >= 900
    if (AHEAD > 1) prefetch(matrix, run / (4 * WARPS) * (4 * WARPS) + 4 * WARPS);
#endif
  };
  load(4 * warp + lane % 4);

#pragma unroll
  for (int lap = 0; lap < 256 * 8; lap += THREADS) {
    const int i = lap + threadIdx.x;
    const float high = __shfl_sync(~0u, entry, i / 128), low = __shfl_sync(~0u, entry, i / 8 % 16);
    const u32 both = a.low_first ? pair(low, high) : pair(high, low);
    shared.fill[i] = {both, both, both, both};
  }
  for (int i = threadIdx.x; NESTED && i < 256; i += THREADS) nested_table[i] = a.nested_table[i];
  __syncthreads();

  const u32 bank = __cvta_generic_to_shared(&shared.pairs[0][lane]);
  float sums[TILES][OCTETS][4] = {};
  for (int run = 4 * warp; run < a.runs;) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      u32 scale[2];
      for (int h = 0; h < 2; ++h) {
        const int r = 2 * t + h;
        const float value = NESTED ? __fadd_rn(__fmul_rn(nested_table[scale_codes[r]], scales[r]), mean) : scales[r];
        scale[h] = pair(value, value);
      }
#pragma unroll
      for (int step = 0; step < 8; ++step) {  // two bytes of each of the lane's two rows
        u32 weights[4];
        for (int i = 0; i < 4; ++i)
          weights[i] = times(look_up(bank, codes[2 * t + i % 2][step / 2], step % 2 * 2 + i / 2), scale[i % 2]);
        for (int o = 0; o < OCTETS; ++o) {
          const uint4 in = inputs[o][step / 2];
          mma(sums[t][o], weights, step % 2 ? in.z : in.x, step % 2 ? in.w : in.y);
        }
      }
    }
    if ((run += 4 * WARPS) < a.runs) load(run + lane % 4);
  }
#if __CUDA_ARCH__ >= 900
  if (TRIGGER == 2) asm volatile("griddepcontrol.launch_dependents;");
#endif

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
      float sum = a.bias ? widen(a.bias[matrix + row]) : 0;
      for (int w = 0; w < WARPS; ++w) sum += shared.partial[w][token][i % HEIGHT];
      a.y[i64(tile.begin + 8 * o + token) * a.N + row] = pair(sum, 0);
    }
  }
}
