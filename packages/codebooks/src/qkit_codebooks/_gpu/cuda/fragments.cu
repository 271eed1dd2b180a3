// Decodes the kernel layout straight into A fragments of mma.m16n8k16.
//
// A group of 32 x 32 weights is 128 * K bytes. A lane's 4 * K bytes are four little-endian integers of 8 * K bits,
// one per tile, each holding the lane's 8 weights from the top bit down. Its last states run on into the next lane.
//
// Defined by the launcher: L, K, V, LATTICE (or else HYB), the multipliers INDEX_HASH and SIGN_HASH,
// Entry (the stored table's type) and Half (the type to decode to).

// Row i of the table is 128 bytes, one copy per bank, so a warp's 32 random lookups never conflict.
constexpr int TABLE_ROWS = 512, TABLE_BYTES = TABLE_ROWS * 128, GROUP_BYTES = 128 * K;

template <int THREADS>
__device__ __forceinline__ void fill_table(const Entry* __restrict__ tlut) {
  constexpr int TRIPS = TABLE_ROWS * 8 / THREADS;
  struct alignas(V * sizeof(Entry)) Row {
    Entry c[V];
  } rows[TRIPS];
#pragma unroll
  for (int i = 0; i < TRIPS; ++i) rows[i] = reinterpret_cast<const Row*>(tlut)[(i * THREADS + threadIdx.x) / 8];
#pragma unroll
  for (int i = 0; i < TRIPS; ++i) {
    u32 word = 0;
    for (int v = 0; v < V; ++v) {
      if constexpr (same_type<Entry, Half>)
        word |= u32(reinterpret_cast<const Half&>(rows[i].c[v]).bits) << (16 * v);
      else
        word |= u32(narrow<Half>(widen(rows[i].c[v])).bits) << (16 * v);
    }
    reinterpret_cast<uint4*>(shared_memory)[i * THREADS + threadIdx.x] = {word, word, word, word};
  }
}

struct alignas(K % 4 == 0 ? 16 : K % 2 == 0 ? 8 : 4) LaneBits {
  u32 word[K];
};

// The L-bit state whose lowest bit is bit `low` of `word`. HYB at L = 16 tolerates other bits above it.
__device__ __forceinline__ u32 state_at(u32 word, int low) {
  if (low + L == 32 || (!LATTICE && L == 16)) return word >> low;
  if (L == 16 && low == 8) return __byte_perm(word, 0, 0x4421);
  if (low == 0) return word & ((1u << L) - 1);
  // The integer pipe is the bottleneck; a multiplication shifts left on another one.
  u32 raised;
  asm("mul.lo.u32 %0, %1, %2;" : "=r"(raised) : "r"(word), "r"(1u << (32 - L - low)));
  return raised >> (32 - L);
}

// (a & mask) | b and (a & mask) ^ b as one instruction each, which the compiler does not always find.
template <int TRUTH>
__device__ __forceinline__ u32 masked(u32 a, u32 mask, u32 b) {
  u32 r;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(r) : "r"(a), "r"(mask), "r"(b), "n"(TRUTH));
  return r;
}
constexpr int OR = 0xEA, XOR = 0x6A;

// A state's V values as 16-bit floats.
__device__ __forceinline__ u32 look_up(u32 s, u32 bank) {
  const u32 signs = LATTICE ? s * SIGN_HASH : s * s + s;
  const u32 row = LATTICE ? s * INDEX_HASH : signs * 2;
  const u32 entry = *reinterpret_cast<const u32*>(shared_memory + masked<OR>(row, 0xFF80, bank));
  return masked<XOR>(signs, LATTICE && V == 2 ? 0x80008000 : 0x8000, entry);
}

// A word that holds `count` bits of the lane from bit `low` on; `low` becomes their place in it.
__device__ __forceinline__ u32 word_with(const LaneBits& bits, int& low, int count) {
  const int w = low / 32;
  low %= 32;
  if (low + count <= 32) return bits.word[w];
  low -= 16;
  return __funnelshift_r(bits.word[w], bits.word[w + 1 < K ? w + 1 : w], 16);
}

// Decodes a lane's part of a group. Tile 2 * j + i is the one in row i and column j.
struct Group {
  static constexpr bool NARROW = L - K * V <= 8;
  const LaneBits own;
  u32 heads[2];  // the next lane's first 16 bits of each tile, or 8 where that is enough

  __device__ __forceinline__ explicit Group(const LaneBits& bits) : own(bits) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      int even = 8 * K * (2 * j + 1) - 16, odd = even + 8 * K;
      const u32 first = word_with(own, even, 16), second = word_with(own, odd, 16);
      heads[j] = K == 2 ? own.word[j] : __byte_perm(first, second, 0x5410 + 0x0011 * (even / 8) + 0x1100 * (odd / 8));
    }
    if (NARROW) heads[0] = __byte_perm(heads[0], heads[1], 0x7531);  // a shuffle costs as much as a lookup
#pragma unroll
    for (int j = 0; j < (NARROW ? 1 : 2); ++j) heads[j] = __shfl_sync(~0u, heads[j], threadIdx.x % 32 + 1);
  }

  __device__ __forceinline__ void decode(int tile, u32 (&a)[4]) const {
    // This lane's last 16 bits, then the next lane's first 16.
    int last = 8 * K * tile;
    const u32 tail = word_with(own, last, 16), head = NARROW ? 0x11 * tile : 0x10 + 0x22 * (tile % 2);
    const u32 seam = __byte_perm(heads[NARROW ? 0 : tile / 2], tail, head + 0x5400 + 0x1100 * (last / 8));
    u32 values[8 / V];
#pragma unroll
    for (int step = 0; step < 8 / V; ++step) {
      int at = 8 * K - step * K * V - L;
      const bool inside = at >= 0;
      at += inside ? 8 * K * tile : 16;
      const u32 word = inside ? word_with(own, at, L) : seam;
      values[step] = look_up(state_at(word, at), 4 * (threadIdx.x % 32));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = V == 2 ? values[i] : __byte_perm(values[2 * i / V], values[(2 * i + 1) / V], 0x5410);
  }
};

__device__ __forceinline__ void decode_group(const LaneBits& bits, u32 (&a)[4][4]) {
  const Group group(bits);
#pragma unroll
  for (int tile = 0; tile < 4; ++tile) group.decode(tile, a[tile]);
}
