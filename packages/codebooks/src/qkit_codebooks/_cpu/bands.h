// Byte-sum codes in the layout of blocks, as 16-bit integers. H is the half bits of a weight.
//
// A band is as many eighths of rings as a vector has words: half a strip of 16 outputs, one strip, or two. An eighth
// holds two outputs, so a band gives two vectors of sums. Each word holds the same place of two neighbouring tiles, and
// so two inputs of one output. All lanes cut their states at the same bits, and no sum runs across words.
#pragma once
#include "matrix.h"
#include "shorts.h"

namespace qkit::wide {

constexpr int kQuads = kLanes / 4;  // a quad is four eighths, and takes 16 bytes of a vector
constexpr int kPairs = 32;          // of inputs in a group. Pair 16 t + i has the inputs 32 t + i and 32 t + 16 + i
constexpr int kGroups = 4;          // that are read at a time

// Bytes that are fetched before they are needed.
constexpr int kAhead = kLanes == 16 ? 4096 : 2048;

struct Band {
  const uint8_t* quads[kQuads];  // in the first group
  const uint8_t* end;            // of the matrix
  int64_t strip_bytes;
  int to_other_quad;  // of the same strip, in bytes
};

constexpr int earlier_eighth(int lane) { return lane / 8 * 8 + (lane + 7) % 8; }

// The 16-bit words of two tiles' eighths, the lowest first, and then the lowest of the eighths before them.
template <int H>
QKIT_INLINE void read_tiles(const uint8_t* const (&quads)[kQuads], const uint8_t* other, int offset, Shorts* out) {
  Shorts words[H + 1];
  constexpr auto place = [](int stored) { return H - 1 - (H % 2 ? stored : stored ^ 1); };  // its own inverse
#pragma GCC unroll 4
  for (int first = 0; first < H; first += 4) {
    Words m[4];
#pragma GCC unroll 4
    for (int eighth = 0; eighth < 4; ++eighth) {
      const int at = offset + 8 * H * eighth + first / 8 * 16;
      const Shorts a = joined(quads, at), b = joined(quads, at + 2 * H);
      m[eighth] = Words(first % 8 ? shuffled<in_turns<8, 1, 1>>(a, b) : shuffled<in_turns<8, 1, 0>>(a, b));
    }
    const Words n[] = {shuffled<in_turns<4, 1, 0>>(m[0], m[1]), shuffled<in_turns<4, 1, 0>>(m[2], m[3]),
                       shuffled<in_turns<4, 1, 1>>(m[0], m[1]), shuffled<in_turns<4, 1, 1>>(m[2], m[3])};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      if (first + i < H)
        words[place(first + i)] =
            Shorts(i % 2 ? shuffled<in_turns<4, 2, 1>>(n[i - 1], n[i]) : shuffled<in_turns<4, 2, 0>>(n[i], n[i + 1]));
  }
  Words before = Words(words[0]);
  if constexpr (kLanes == 4) {
    const uint8_t* last = other + offset + 24 * H + 2 * place(0);
    before = Words{} + (load<uint16_t>(last) | uint32_t{load<uint16_t>(last + 2 * H)} << 16);
  }
  words[H] = Shorts(shuffled<earlier_eighth>(Words(words[0]), before));
#pragma GCC unroll 17
  for (int i = 0; i <= H; ++i) out[i] = words[i];
}

template <int H>
__attribute__((noinline)) void read_groups(const Band& band, int64_t first, int64_t groups, Shorts (*words)[H + 1]) {
  for (int64_t group = 0; group < groups; ++group) {
    const uint8_t* quads[kQuads];
    for (int q = 0; q < kQuads; ++q) quads[q] = band.quads[q] + (first + group) * 64 * H;
    const uint8_t* const other = quads[0] + band.to_other_quad;
    uint8_t spare[32 * H + 16];
    if (H % 8 && band.end - quads[kQuads - 1] < int(sizeof spare)) {  // the last load would pass the end
      std::memset(spare + 32 * H, 0, 16);
      quads[kQuads - 1] = static_cast<uint8_t*>(std::memcpy(spare, quads[kQuads - 1], 32 * H));
    }
#pragma GCC unroll 1
    for (int tiles = 0; tiles < 2; ++tiles) read_tiles<H>(quads, other, 4 * H * tiles, words[2 * group + tiles]);
  }
}

class Hash {
 public:
  explicit Hash(const Spec& spec)
      : low_(repeated(spec.index_hash)), high_(repeated(spec.index_hash >> 16)), mask_(repeated((1 << spec.L) - 1)) {}

  // For each state of up to kGroups groups, calls `use(pair, vector, low, high)` with the halves of its hash, and
  // the pair that its first weight belongs to. L is 12, or else 0 for any.
  template <int H, int V, int L, class Use>
  QKIT_INLINE void each_state(const Band& band, int64_t first, int64_t groups, Use use) const {
    Shorts words[2 * kGroups][H + 1];
    read_groups<H>(band, first, groups, words);
#pragma GCC unroll 1
    for (int64_t tiles = 0; tiles < 2 * groups; ++tiles) {
      int64_t ahead = kAhead + (2 * first + tiles) * 32 * H;
      if (kQuads == 4 && ahead >= band.strip_bytes) ahead += band.strip_bytes;  // on to the next band's two strips
#pragma GCC unroll 32
      for (int p = 0; p < 32; p += V) {
        for (int q = 0; q < kQuads && p * H % 64 < V * H; q += 2)  // a line for each strip, evenly spread
          __builtin_prefetch((const void*)(uintptr_t(band.quads[q]) + ahead + p * H));
        const Shorts state = cut<L>(words[tiles], 16 * H - (p + V) * H / 2);
        use(16 * tiles + (p & 2) * 4 + (p & 24) / 4 + p % 2, p / 4 % 2, state * low_,
            high_product(state, low_) + state * high_);
      }
    }
  }

 private:
  // A state of 12 bits is the top or the bottom of a window that another state may share.
  template <int L>
  QKIT_INLINE Shorts cut(const Shorts* words, int low) const {
    const auto window = [&](int bit) QKIT_LAMBDA {
      return bit % 16 ? words[bit / 16] >> bit % 16 | words[bit / 16 + 1] << (16 - bit % 16) : words[bit / 16];
    };
    if (L == 12 && low % 8 == 4) return window(low - 4) >> 4;
    return (L == 12 && low % 16 < 4 ? words[low / 16] >> low % 16 : window(low)) & mask_;
  }

  Shorts low_, high_, mask_;
};

// From a hash to its weights, whose bytes are not yet centred.
class Frame {
 public:
  explicit Frame(const Spec& spec) {
    for (int i = 0; i < 4; ++i)
      rows_[i / 2][i % 2] = pair_of_bytes(spec.frame[i / 2][i % 2 * 2], spec.frame[i / 2][i % 2 * 2 + 1]);
  }
  QKIT_INLINE Shorts operator()(int v, Shorts low, Shorts high) const {
    return weighed(low, rows_[v][0]) + weighed(high, rows_[v][1]);
  }

 private:
  static Shorts pair_of_bytes(int64_t low, int64_t high) { return repeated(uint8_t(low) | uint8_t(high) << 8); }
  Shorts rows_[2][2];
};

}  // namespace qkit::wide
