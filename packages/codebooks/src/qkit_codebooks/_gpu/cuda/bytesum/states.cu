// From stored bits to hashes and weights. Defines: L, V, HALF_BITS (of a weight), KIND, MULTIPLIER, INCREMENT, and
// FRAME_0 and FRAME_1 as four signed bytes.
//
// A strip is 16 outputs, and a chunk 64 inputs of it, in K words for each lane. Lane 4g + t holds outputs g and g + 8
// at inputs 16t to 16t + 15. Its weight 8q + 4h + 2p + i is that of output g + 8h at input 16t + 8p + 2q + i.

constexpr u32 WARP = 0xFFFFFFFF;
enum { BYTESUM, MUL1, HALVES_ADDED };  // the last is for `3inst` and `mcg`
// At half a width a lane has words of 16 bits, and K is rounded up.
constexpr int K = (HALF_BITS + 1) / 2, CHUNK_WORDS = 16 * HALF_BITS, CHUNK_PIECES = CHUNK_WORDS / 4;

DEVICE constexpr int frame(int row, int column) { return (signed char)((row ? FRAME_1 : FRAME_0) >> 8 * column); }
DEVICE constexpr int frame_sum(int row) { return frame(row, 0) + frame(row, 1) + frame(row, 2) + frame(row, 3); }

DEVICE constexpr int widest_column(int i = 0) {
  const int a = frame(0, i % 4), b = frame(1, i % 4), own = (a < 0 ? -a : a) + (b < 0 ? -b : b);
  return i == 4 ? 0 : own > widest_column(i + 1) ? own : widest_column(i + 1);
}

// w·x = b·(Fᵀx) for a hash's bytes b. So the frame can move to the activations, and the hashes are an integer product's
// left operand as they are. Fᵀx has 16 bits, and takes two int8 columns: the high bytes and the low.
struct Framed {
  static constexpr float LIMIT = 32000 / widest_column(), UNIT = KIND == MUL1 ? 1774.0f / (1 << 18) : 1.0f / (128 * V);
  u32 high, low;
  int centre;  // 255 of these make up for the 127.5 that each byte is too large

  // Those 255 times the sum of `centre`. `mul1` is zero where its bytes add up to a little over 510.
  static DEVICE int excess(int centres) { return 255 * centres + (KIND == MUL1 ? __float2int_rn(0.13416f * centres) : 0); }

  // Of a state's V activations, which must be within LIMIT.
  DEVICE Framed(float first, float second) {
    const int a = __float2int_rn(first), b = V == 2 ? __float2int_rn(second) : 0;
    u32 q[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) q[j] = frame(0, j) * a + frame(1, j) * b + 128;
    const u32 front = pick_bytes(q[0], q[1], 0x5140), back = pick_bytes(q[2], q[3], 0x5140);
    high = pick_bytes(front, back, 0x7632), low = pick_bytes(front, back, 0x5410) ^ 0x80808080;
    centre = frame_sum(0) / 2 * a + frame_sum(1) / 2 * b;
  }
};

// The two float16 whose sum is the weight.
DEVICE u32 halves_of(u32 hash) { return masked(hash, 0x8FFF8FFF, 0x3B603B60); }

// The lane whose last word comes before this lane's first in their ring.
DEVICE int lane_before() { return (threadIdx.x + 28) % 32; }

struct LaneBits {
  u32 words[K + 2];  // as one long number, the lowest word first

  DEVICE LaneBits(const u32* own, u32 before) {
#pragma unroll
    for (int i = 0; i < K; ++i) words[i] = own[K - 1 - i];
    words[K] = before, words[K + 1] = 0;
  }
  DEVICE explicit LaneBits(const u32* own) : LaneBits(own, __shfl_sync(WARP, own[K - 1], lane_before())) {}

  // At half a width.
  DEVICE explicit LaneBits(const unsigned short* chunk) : words{} {
    const unsigned short *own = chunk + threadIdx.x % 32 * HALF_BITS, *before = chunk + lane_before() * HALF_BITS;
#pragma unroll
    for (int i = 0; i <= HALF_BITS; ++i)
      words[i / 2] |= u32(i < HALF_BITS ? own[HALF_BITS - 1 - i] : before[HALF_BITS - 1]) << i % 2 * 16;
  }

  // Of a chunk in shared memory.
  static DEVICE LaneBits at(const u32* chunk) {
    if (HALF_BITS % 2) return LaneBits(reinterpret_cast<const unsigned short*>(chunk));
    struct alignas(K % 4 == 0 ? 16 : K % 2 == 0 ? 8 : 4) Words {
      u32 words[K];
    };
    const Words *all = reinterpret_cast<const Words*>(chunk), own = all[threadIdx.x % 32];
    return LaneBits(own.words, all[lane_before()].words[K - 1]);
  }

  DEVICE u32 word(int i, int shift) const { return shift ? __funnelshift_r(words[i], words[i + 1], shift) : words[i]; }

  // Where many states start on the bytes of one shifted word, each costs one instruction instead of two.
  DEVICE u32 state(int step) const {
    const int low = 16 * HALF_BITS - (step + 1) * HALF_BITS * V / 2, byte = low / 8, shift = low % 8;
    const bool on_bytes = L > 8 && (shift == 0 || (HALF_BITS % 2 == 0 && (K * V <= 2 || K * V == 4)));
    if (on_bytes && L < 16) {
      const u32 tops = word((byte + 1) / 4, shift) & (((1 << L) - 1) >> 8) * 0x01010101u;
      return pick_bytes(word(byte / 4, shift), tops, 0xCC40 | (byte + 1) % 4 << 4 | byte % 4);
    }
    if (on_bytes && byte % 4 < 3) return pick_bytes(word(byte / 4, shift), 0, 0x4410 + 0x11 * (byte % 4));
    return word(low / 32, low % 32) & ((1 << L) - 1);
  }

  DEVICE u32 hash(int step) const { return state(step) * MULTIPLIER + INCREMENT; }

  // Weights 2n and 2n + 1 as float16, exactly, in units of PAIR_UNIT. An integer below 2048, read as float16, is
  // 2^-24 of itself, so no conversion is needed.
  static constexpr float PAIR_UNIT = KIND == BYTESUM ? 4.0f / V : 1;
  DEVICE u32 pair(int n) const {
    if (KIND == MUL1) {  // 0x6400 plus a sum is 1024 plus that sum
      const u32 sums = pick_bytes(dot(hash(2 * n), FRAME_0, 0x6400), dot(hash(2 * n + 1), FRAME_0, 0x6400), 0x5410);
      return fma_halves(sums, 0x1EEE1EEE, 0xC931C931);
    }
    if (KIND == HALVES_ADDED) {
      const u32 a = halves_of(hash(2 * n)), b = halves_of(hash(2 * n + 1));
      return fma_halves(pick_bytes(a, b, 0x5410), 0x3C003C00, pick_bytes(a, b, 0x7632));
    }
    const int low = dot(hash(2 * n / V), FRAME_0, 1020 - 255 * frame_sum(0) / 2);
    const int high = dot(hash((2 * n + 1) / V), V == 2 ? FRAME_1 : FRAME_0, 1020 - 255 * frame_sum(V - 1) / 2);
    return fma_halves(pick_bytes(low, high, 0x5410), 0x78007800, 0xBFF8BFF8);  // times 2^15, less 1020 / 2^9
  }
};

// A warp starts to copy up to MOST chunks of a strip. `to` and `from` are those of the lane's first 16 bytes.
template <int MOST>
DEVICE void copy_chunks(u32 to, const uint4* from, int count) {
  const int lane = threadIdx.x % 32, pieces = CHUNK_PIECES * min(count, MOST);
#pragma unroll
  for (int i = 0; i < CHUNK_PIECES * MOST; i += 32) copy_async(to + 16 * i, from + i, i + lane < pieces);
}
