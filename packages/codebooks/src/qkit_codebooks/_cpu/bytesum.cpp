// Byte-sum codes and EXL3's in the layout of blocks, decoded into a dense panel of floats.
// H is the half bits of a weight.
//
// The lanes of a vector are the eighths of a tile's ring, and so eight outputs. All of them cut their states at the
// same bits, and no sum runs across lanes.
#include <utility>

#include "../_runtime/native.h"
#include "matrix.h"

namespace qkit {
namespace {

constexpr int64_t kGrainWeights = 1 << 16;  // below this, waking a thread costs more than it saves

#if defined(QKIT_AVX512) || defined(QKIT_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));
constexpr int kVectors = 16 / kLanes;  // that hold a tile's outputs

// For numbers that are zero or normal in float16.
Floats to_half(Floats x) { return Floats((Words(x) + 0xFFF + (Words(x) >> 13 & 1)) & ~0x1FFFu); }

class Code {
 public:
  // A weight is what `each_weight` gives, times `unit`, plus `offset`.
  const float unit, offset;

  explicit Code(const Spec& spec)
      : unit(spec.mode == kBytesum ? 1 / float(128 * spec.V)
             : spec.mode == kMul1  ? kMul1Unit
                                   : 1),
        offset(spec.mode == kMul1 ? kMul1Offset : 0),
        multiplier_(uint32_t(spec.index_hash)),
        increment_(uint32_t(spec.sign_hash)),
        mask_((1u << spec.L) - 1) {
    for (int v = 0; v < 2; ++v)
      for (int i = 0; i < 4; ++i) {
        frame_[v][i] = int32_t(spec.frame[v][i]), packed_[v] |= uint32_t(uint8_t(frame_[v][i])) << 8 * i;
        centre_[v] += 127.5f * float(frame_[v][i]);
      }
  }

  // Calls `use(input, vector, weights)` for all of one tile of a group.
  template <int H, int V, bool kSumsBytes, class Use>
  __attribute__((always_inline)) void each_weight(const uint8_t* group, int tile, Use use) const {
    constexpr int K = (H + 1) / 2;
    for (int first = 0; first < 8; first += kLanes) {
      Words words[K + 1];  // the lowest first: the lanes' own from last to first, and then the one before those
#pragma GCC unroll 9
      for (int w = 0; w <= K; ++w)
#pragma GCC unroll 8
        for (int lane = 0; lane < kLanes; ++lane) {
          if constexpr (H % 2) {
            const auto half = [&](int i) {  // likewise counted from the lowest
              uint16_t bits;
              std::memcpy(&bits, group + 2 * (((first + lane + 8 - i / H) % 8 * 4 + tile) * H + H - 1 - i % H), 2);
              return uint32_t{bits};
            };
            words[w][lane] = half(2 * w) | half(2 * w + 1) << 16;
          } else {
            const int eighth = (first + lane + (w == K ? 7 : 0)) % 8;
            uint32_t word;
            std::memcpy(&word, group + 4 * ((4 * eighth + tile) * K + K - 1 - w % K), 4);
            words[w][lane] = word;
          }
        }
#pragma GCC unroll 32
      for (int p = 0; p < 32; p += V) {
        const int low = 16 * H - (p + V) * H / 2, w = low / 32, shift = low % 32;
        Words state = words[w] >> shift;
        if (shift > 16) state |= words[w + 1] << (32 - shift) % 32;
        const Words hash = (state & mask_) * multiplier_;
#pragma GCC unroll 2
        for (int v = 0; v < V; ++v)
          use((p & 2) * 4 + (p & 24) / 4 + (p + v) % 2, ((p & 4) * 2 + first) / kLanes,
              kSumsBytes ? weigh(hash, v) : add_halves(hash + increment_));
      }
    }
  }

 private:
  static Floats add_halves(Words hash) {
    const Words z = (hash & 0x8FFF8FFF) ^ 0x3B603B60;
    const auto widen = [](Words h) { return Floats((h & 0x8000) << 16 | ((h & 0x7FFF) + (112 << 10)) << 13); };
    return to_half(widen(z) + widen(z >> 16));
  }

  Floats weigh(Words hash, int v) const {
#if defined(QKIT_AVX512) || defined(QKIT_AVX2)
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(hash), _mm256_set1_epi32(int32_t(packed_[v])));
    const Integers sum = Integers(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    return __builtin_convertvector(sum, Floats) - centre_[v];
#else
    Floats sum = Floats{} - centre_[v];
    for (int i = 0; i < 4; ++i)
      sum += __builtin_convertvector(Integers(hash >> 8 * i & 255), Floats) * float(frame_[v][i]);
    return sum;
#endif
  }

  uint32_t multiplier_, increment_, mask_, packed_[2] = {};
  int32_t frame_[2][4];
  float centre_[2] = {};
};

using Tile = Floats[16][kVectors];  // by input

template <int H, int V, bool kSumsBytes>
void decode_tile(const Code& code, const uint8_t* group, int tile, Tile& out) {
  const Code own = code;  // so that no store can seem to change it
  own.each_weight<H, V, kSumsBytes>(group, tile,
                                    [&](int input, int vector, Floats weights) { out[input][vector] = weights; });
}

template <int... kLane>
Floats pick(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Integers{kLane...});
#endif
}

// Swaps the two off-diagonal blocks of side kSpan in every square of twice that side, and then the smaller ones.
template <int kSpan = kLanes / 2, int... kLane>
__attribute__((always_inline)) inline void transpose(Floats (&m)[kLanes], std::integer_sequence<int, kLane...> lanes) {
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i)
    if (!(i & kSpan)) {
      const Floats a = m[i], b = m[i + kSpan];
      m[i] = pick<(kLane & kSpan ? kLanes + kLane - kSpan : kLane)...>(a, b);
      m[i + kSpan] = pick<(kLane & kSpan ? kLanes + kLane : kLane + kSpan)...>(a, b);
    }
  if constexpr (kSpan > 1) transpose<kSpan / 2>(m, lanes);
}

using Decoder = decltype(&decode_tile<2, 1, true>);

template <int V, bool kSumsBytes, int H = 16 / V>
Decoder decoder_up_to(int64_t wanted) {
  constexpr int kNarrower = H - (V == 1 && kSumsBytes && H <= 8 ? 1 : 2);
  if constexpr (H > 2)
    if (wanted < H) return decoder_up_to<V, kSumsBytes, kNarrower>(wanted);
  return decode_tile<H, V, kSumsBytes>;
}

Decoder decoder_for(const Spec& spec) {
  if (spec.mode == k3inst || spec.mode == kMcg) return decoder_up_to<1, false>(spec.half_bits);
  return spec.V == 2 ? decoder_up_to<2, true>(spec.half_bits) : decoder_up_to<1, true>(spec.half_bits);
}

}  // namespace

// As `qkit_decode`.
QKIT_API void qkit_bytesum_decode(ParallelFor run, const Spec* spec, const uint8_t* trellis, const float*, float* out,
                                  int64_t first, int64_t count) {
  const Code code(*spec);
  const auto decode = decoder_for(*spec);
  const int64_t across = spec->across, stride = 64 * across;
  const bool rounds = spec->mode == kMul1;
  for_each_task(run, count * across, kGrainWeights / 1024, [&](int64_t g) {
    Tile tiles[4];
    for (int i = 0; i < 4; ++i) decode(code, trellis + (first * across + g) * 64 * spec->half_bits, i, tiles[i]);
    float* corner = out + g / across * 16 * stride + g % across * 64;
    for (int vector = 0; vector < kVectors; ++vector)
      for (int input = 0; input < 64; input += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = tiles[input / 16][input % 16 + i][vector] * code.unit + code.offset;
        for (int i = 0; rounds && i < kLanes; ++i) square[i] = to_half(square[i]);
        transpose(square, std::make_integer_sequence<int, kLanes>());
        for (int i = 0; i < kLanes; ++i)
          std::memcpy(corner + (vector * kLanes + i) * stride + input, &square[i], sizeof(Floats));
      }
  });
}

// Writes the rows `ids` of a `bytesum` matrix, at their padded width.
QKIT_API void qkit_bytesum_rows(ParallelFor run, const Spec* spec, const uint8_t* trellis, const int64_t* ids,
                                int64_t count, float* out) {
  const Code code(*spec);
  const auto decode = decoder_for(*spec);
  const int64_t across = spec->across;
  for_each_task(run, count * across, kGrainWeights / 1024, [&](int64_t g) {
    const int64_t id = ids[g / across];
    for (int i = 0; i < 4; ++i) {
      Tile tile;
      decode(code, trellis + (id / 16 * across + g % across) * 64 * spec->half_bits, i, tile);
      for (int input = 0; input < 16; ++input)
        out[64 * g + 16 * i + input] = tile[input][id % 16 / kLanes][id % kLanes] * code.unit;
    }
  });
}

}  // namespace qkit
