// From stored bits to hashes and weights. Defines: L, K, V, MULTIPLIER, and FRAME_0 and FRAME_1 as four signed bytes.
//
// A strip is 16 outputs, and a chunk 64 inputs of it, in K words for each lane. Lane 4g + t holds outputs g and g + 8
// at inputs 16t to 16t + 15. Its weight 8q + 4h + 2p + i is that of output g + 8h at input 16t + 8p + 2q + i.

constexpr u32 WARP = 0xFFFFFFFF;
constexpr int CHUNK_WORDS = 32 * K;

DEVICE constexpr int frame(int row, int column) { return (signed char)((row ? FRAME_1 : FRAME_0) >> 8 * column); }
DEVICE constexpr int frame_sum(int row) { return frame(row, 0) + frame(row, 1) + frame(row, 2) + frame(row, 3); }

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

  DEVICE u32 word(int i, int shift) const { return shift ? __funnelshift_r(words[i], words[i + 1], shift) : words[i]; }

  // Where many states start on the bytes of one shifted word, each costs one instruction instead of two.
  DEVICE u32 state(int step) const {
    const int low = 32 * K - (step + 1) * K * V, byte = low / 8, shift = low % 8;
    const bool on_bytes = L > 8 && (shift == 0 || K * V <= 2 || K * V == 4);
    if (on_bytes && L < 16) {
      const u32 tops = word((byte + 1) / 4, shift) & (((1 << L) - 1) >> 8) * 0x01010101u;
      return pick_bytes(word(byte / 4, shift), tops, 0xCC40 | (byte + 1) % 4 << 4 | byte % 4);
    }
    if (on_bytes && byte % 4 < 3) return pick_bytes(word(byte / 4, shift), 0, 0x4410 + 0x11 * (byte % 4));
    return word(low / 32, low % 32) & ((1 << L) - 1);
  }

  DEVICE u32 hash(int step) const { return state(step) * MULTIPLIER; }

  // Weights 2n and 2n + 1 as float16, exactly, in units of PAIR_UNIT. An integer below 2048, read as float16, is
  // 2^-24 of itself, so no conversion is needed.
  static constexpr float PAIR_UNIT = 4.0f / V;
  DEVICE u32 pair(int n) const {
    const int low = dot(hash(2 * n / V), FRAME_0, 1020 - 255 * frame_sum(0) / 2);
    const int high = dot(hash((2 * n + 1) / V), V == 2 ? FRAME_1 : FRAME_0, 1020 - 255 * frame_sum(V - 1) / 2);
    return fma_halves(pick_bytes(low, high, 0x5410), 0x78007800, 0xBFF8BFF8);  // times 2^15, less 1020 / 2^9
  }
};
