// MXFP4 in the Hopper layouts, as the ring's matmul reads it. `ring/matmul.cu` says what a format must define.

constexpr bool FLOAT16 = same_type<NUMBER, f16>;
constexpr int TABLE_BYTES = 0;

struct Arguments : Problem {
  const uint4 *data, *scales;
  i64 data_stride, scale_stride;  // per expert, in uint4
  int scale_warp_bits;

  // A group's codes are four lines, which each run the whole length of K.
  DEVICE const uint4* line(const Tile& tile, int slot, int index) const {
    return data + tile.expert * data_stride + i64(4 * tile.group(*this, slot) + index) * 8 * chunks();
  }

  // A group's 32 scales of its first chunk. Those of each further chunk lie 64 bytes on.
  DEVICE const uint4* first_scales(const Tile& tile, int slot) const {
    const int group = tile.group(*this, slot), bits = scale_warp_bits;
    const int row = (group >> (bits + 1) << bits) + (group & ((1 << bits) - 1));
    return scales + tile.expert * scale_stride + i64(row) * chunks() * 4 + (group >> bits & 1) * 2;
  }

  DEVICE u32 without_padding(u32 scale_bytes, int chunk) const {  // which may hold NaN
    return HALF_CHUNK && 64 * chunk + 32 == k ? scale_bytes & 0xFFFF : scale_bytes;
  }
};

struct Weights {
  uint4 data[GROUPS][STAGE_CHUNKS][32];
  u32 scales[GROUPS][STAGE_CHUNKS][8];
};

struct Fetcher {
  static_assert(2 * GROUPS * STAGE_CHUNKS <= 128, "a thread copies at most one half of a chunk's 32 scales");
  const uint4 *data[GROUPS / 4], *scales;
  u32 to_data, to_scales;
  int own_groups, scale_chunk, has_scales;

  DEVICE Fetcher(const Arguments& p, const Tile& tile, Weights& first, int thread) {
    const int warp = thread / 32, lane = thread % 32, slot = thread / (2 * STAGE_CHUNKS);
#pragma unroll
    for (int i = 0; i < GROUPS / 4; ++i) data[i] = p.line(tile, warp + 4 * i, lane / 8) + lane % 8;
    to_data = settled(address(&first.data[warp][0][lane])), to_scales = settled(address(first.scales) + 16 * thread);
    own_groups = settled(tile.groups - warp), has_scales = settled(slot < tile.groups);
    scale_chunk = settled(thread / 2 % STAGE_CHUNKS);
    scales = p.first_scales(tile, slot) + 4 * scale_chunk + thread % 2;
  }

  DEVICE void fetch(const Arguments&, u32 stage, int left) {
#pragma unroll
    for (int i = 0; i < GROUPS / 4; ++i) {
#pragma unroll
      for (int c = 0; c < STAGE_CHUNKS; ++c) {
        const u32 to = to_data + stage * sizeof(Weights) + (4 * i * STAGE_CHUNKS + c) * 512;
        const bool wanted = 4 * i < own_groups && (c == 0 || c < left);
        if (BALANCED)
          copy_once(to, data[i] + 8 * c, wanted);
        else
          copy(to, data[i] + 8 * c, wanted, true);
      }
      data[i] += 8 * STAGE_CHUNKS;
    }
    copy(to_scales + stage * sizeof(Weights), scales, has_scales, scale_chunk < left);
    scales += 4 * STAGE_CHUNKS;
  }

  // More than 20 chunks delay the real copies.
  static DEVICE void warm(const Arguments& p, const Tile& tile, int thread) {
    if (thread < 4 * tile.groups) prefetch(p.line(tile, thread / 4, thread % 4), 128 * min(p.chunks(), 20));
  }
};

// A thread's part of one chunk of one group: four steps, each of two features.
struct Part {
  uint4 words;
  u32 upper, lower;  // each feature's two scales

  DEVICE u32 word(int step) const { return step == 0 ? words.x : step == 1 ? words.y : step == 2 ? words.z : words.w; }
  DEVICE u32 scale(int step, int i) const { return twice(i % 2 ? lower : upper, step / 2); }
};

// Shifts and masks give each code as a bf16 2^-126 of its value. If every scale byte is SMALL, below 128, the scales
// can take up the 2^126.
template <bool SMALL>
struct BfloatCodes : Part {
  // From bytes at bits 7 and 23: 0 means 2^-127, which is a subnormal, and 255 NaN.
  static DEVICE u32 scale_pair(u32 bits) {
    bits &= 0x7F807F80;
    return SMALL ? bits : infinity_to_nan(larger_halves(bits, 0x00400040));
  }

  DEVICE BfloatCodes& with_scales(u32 bytes) {
    if (SMALL) bytes += 126 * 0x01010101;
    upper = scale_pair(bytes << 7), lower = scale_pair(bytes >> 1);
    return *this;
  }

  DEVICE void decode(int step, u32 (&out)[4]) const {
    constexpr u32 FIELDS = 0x81C081C0, TWO_TO_126 = 0x7E807E80;
    const u32 w = word(step), last = (w << 1 & 0x80008000) | (w >> 3 & 0x01800180) | (w >> 7 & 0x00400040);
    const u32 tiny[4] = {w & FIELDS, w << 3 & FIELDS, w << 6 & FIELDS, last};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = multiply<bf16>(SMALL ? tiny[i] : multiply<bf16>(tiny[i], TWO_TO_126), scale(step, i));
  }
};

// float16 holds an eighth of each weight exactly if its scale is from 2^-20 to 2^4. Other blocks count as zeros here.
// Those below 2^-95 cannot show in a float16 result, and the rest are strays, which `Reader::finish` adds.
struct HalfCodes : Part {
  static constexpr u32 BOTH = 0x00010001, BYTES = 0x00FF00FF, FLAGS = 0x01000100;
  static constexpr float FACTOR = 8;

  // These take two scale bytes in the halves of a word, and set the FLAGS of those that pass.
  static DEVICE u32 from(u32 pair, int least) { return pair + (256 - least) * BOTH; }
  static DEVICE u32 fit(u32 pair) { return (from(pair, 107) ^ from(pair, 132)) & FLAGS; }
  static DEVICE u32 strays(u32 pair) { return from(pair, 32) & ~fit(pair) & FLAGS; }
  static DEVICE u32 any_strays(u32 bytes) { return strays(bytes & BYTES) | strays(bytes >> 8 & BYTES); }

  static DEVICE u32 scale_pair(u32 pair) { return from(pair, 101) << 10 & fit(pair) * 0x7C; }

  DEVICE HalfCodes& with_scales(u32 bytes) {
    upper = scale_pair(bytes & BYTES), lower = scale_pair(bytes >> 8 & BYTES);
    return *this;
  }

  DEVICE void decode(int step, u32 (&out)[4]) const {  // each code as 2^-14 of its value
    constexpr u32 SIGNS = 0x80008000, FIELDS = 0x0E000E00;
    const u32 w = word(step), last = (w << 1 & SIGNS) | (w & 0x0C000C00) | (w >> 4 & 0x02000200);
    const u32 tiny[4] = {(w & SIGNS) | (w << 3 & FIELDS), (w << 3 & SIGNS) | (w << 6 & FIELDS),
                         (w << 6 & SIGNS) | (w << 9 & FIELDS), last};
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = multiply<f16>(tiny[i], scale(step, i));
  }
};

struct Reader {
  const Arguments& p;
  const Tile& tile;
  const int lane;
  const u32 table;
  u32 strays = 0;

  static DEVICE void fill_table(const Arguments&, u32, int) {}

  DEVICE u32 scale_bytes(const Weights& stage, int slot, int first, int chunk) const {
    return p.without_padding(stage.scales[slot][chunk][lane / 4], first + chunk);
  }

  DEVICE u32 unusual(const Weights& stage, int slot, int first, int chunk) const {
    return FLOAT16 ? 0 : scale_bytes(stage, slot, first, chunk) & 0x80808080;
  }

  template <bool USUAL>
  DEVICE auto read(const Weights& stage, int slot, int first, int chunk) {
    const u32 bytes = scale_bytes(stage, slot, first, chunk);
    const Part part{stage.data[slot][chunk][lane]};
    if constexpr (FLOAT16) {
      strays |= HalfCodes::any_strays(bytes);
      return HalfCodes(HalfCodes{part}.with_scales(bytes));
    } else {
      return BfloatCodes<USUAL>(BfloatCodes<USUAL>{part}.with_scales(bytes));
    }
  }

  // The strays of one chunk, from global memory. They are decoded to bf16, and x is split into two planes of that.
  template <int SUMS>
  DEVICE void add_strays(float (&sums)[SUMS], int slot, int chunk) const {
    const u32* own = reinterpret_cast<const u32*>(p.first_scales(tile, slot) + 4 * chunk);
    const u32 bytes = p.without_padding(own[lane / 4], chunk);
    if (!__any_sync(WARP, HalfCodes::any_strays(bytes))) return;
    BfloatCodes<false> codes{p.line(tile, slot, lane / 8)[8 * chunk + lane % 8]};
    codes.with_scales(bytes);
    codes.upper &= (HalfCodes::strays(bytes & HalfCodes::BYTES) >> 8) * 0xFFFF;
    codes.lower &= (HalfCodes::strays(bytes >> 8 & HalfCodes::BYTES) >> 8) * 0xFFFF;
#pragma unroll 1
    for (int step = 0; step < 4 && 64 * chunk + 16 * step < p.k; ++step) {
      u32 left[4];
      codes.decode(step, left);
#pragma unroll
      for (int octet = 0; octet < SUMS / 4; ++octet) {
        const int row = 8 * octet + thread_index() % 32 / 4, token = row < tile.rows ? tile.token(p, row) : -1;
        const f16* x = reinterpret_cast<const f16*>(p.x) + i64(token) * p.k + 64 * chunk + 16 * step + lane % 4 * 2;
        u32 high[2], low[2];
        for (int i = 0; i < 2; ++i) {
          const float a = token < 0 ? 0 : widen(x[8 * i]), b = token < 0 ? 0 : widen(x[8 * i + 1]);
          high[i] = pair_of<bf16>(a, b);
          low[i] = pair_of<bf16>(a - __uint_as_float(high[i] << 16), b - __uint_as_float(high[i] & 0xFFFF0000));
        }
        mma<bf16>(&sums[4 * octet], left, high[0], high[1]);
        mma<bf16>(&sums[4 * octet], left, low[0], low[1]);
      }
    }
  }

  template <int SUMS>
  DEVICE void finish(float (&sums)[SUMS], int slot, int depth) const {
    if constexpr (FLOAT16) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] *= HalfCodes::FACTOR;
      if (slot >= tile.groups || !__any_sync(WARP, strays)) return;
#pragma unroll 1
      for (int chunk = depth; chunk < p.chunks(); chunk += DEPTH_TEAMS) add_strays(sums, slot, chunk);
    }
  }
};
