// A row of x as the integers that the byte-sum products take.
#pragma once
#include <array>

#include "bands.h"

namespace qkit::wide {

constexpr int kSpan = 64 * kGroups;  // inputs

// Rounded to 16 bits. Its product with a row of the matrix is `scale * (start + Σ pairs · weights) + offset`.
struct Span {
  uint32_t pairs[kGroups * kPairs], start;
  float scale, offset, unused;
};

// For a lone row and V = 2, the frame is applied to x, which then meets the hash's own bytes. That leaves a third of
// the instructions out. Each two bytes need two real factors, and get a 16-bit size times two small integers whose
// ratio is nearest to theirs. That is right to about 4 parts in 10,000, as float16 is.
struct Framed {
  uint16_t ratios[2][kPairs], sizes[2][kPairs];  // by the half of the hash, and then by two tiles, state and tile
  uint32_t start;
  float scale, offset, unused;
};

template <int kStride = 1>
QKIT_INLINE Floats butterflies(Floats x) {
  Floats signs;
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kStride ? -1 : 1;
  x = x * signs + shuffled<across<kStride>>(x, x);
  if constexpr (2 * kStride < kLanes) return butterflies<2 * kStride>(x);
  return x;
}

// Sylvester's matrix of order 64 or 128, without its factor.
inline void hadamard(float* x, int64_t order) {
  with_count<2>(order / 64, [&](auto count) {
    constexpr int kVectors = count() * 64 / kLanes;
    Floats v[kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) v[i] = butterflies(load(x + i * kLanes));
#pragma GCC unroll 5
    for (int level = 0; 1 << level < kVectors; ++level)
#pragma GCC unroll 32
      for (int i = 0; i < kVectors; ++i)
        if (!(i >> level & 1)) {
          const Floats a = v[i], b = v[i + (1 << level)];
          v[i] = a + b, v[i + (1 << level)] = a - b;
        }
    std::memcpy(x, v, sizeof v);
  });
}

// Leaves what the rounding has missed in x. A value that is not finite makes the span's scale NaN.
inline void round_span(const Spec& spec, float* x, float factor, Span& span) {
  constexpr float kLargestSum = 2e6;  // of the magnitudes. A weight is at most 1020, so a sum fits 31 bits
  Floats largest = {}, magnitudes = {}, sum = {};
  for (int i = 0; i < kSpan; i += kLanes) {
    const Floats size = Floats(load<Words>(x + i) & 0x7FFFFFFF);
    largest = larger(largest, size), magnitudes += size * (1.0f / kSpan);
  }
  const float mean = total(magnitudes), top = reduced(largest, larger);
  const float step = std::max({top / 32767, mean * (kSpan / kLargestSum), 1e-37f}) + 0 * mean;
  Words rounded[kSpan / kLanes], sums = {};
  for (int i = 0; i < kSpan / kLanes; ++i) {
    const Floats value = load(x + i * kLanes), lifted = value * (1 / step) + kRounder;
    rounded[i] = Words(lifted) - Words(Floats{} + kRounder), sums += rounded[i], sum += lifted - kRounder;
    store(x + i * kLanes, value - (lifted - kRounder) * step);
  }
  for (int pair = 0; pair < kSpan / 2; pair += kLanes) {
    const int low = (pair / 16 * 32 + pair % 16) / kLanes;
    store(span.pairs + pair, (rounded[low] & 0xFFFF) | rounded[low + 16 / kLanes] << 16);
  }
  span.start = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t* frame = spec.frame[lane % spec.V];
    span.start -= sums[lane] * uint32_t((frame[0] + frame[1] + frame[2] + frame[3]) / 2 * 255);
  }
  span.scale = step * factor * (spec.mode == kMul1 ? kMul1Unit : 1 / float(128 * spec.V));
  span.offset = spec.mode == kMul1 ? step * factor * kMul1Offset * total(sum) : 0;
}

constexpr int kRatios = 4096;

// For each ratio from 0 to 1, the nearest small / large whose sum is from 65 to 128, as two bytes.
inline std::array<uint16_t, kRatios + 1> nearest_ratios() {
  std::array<uint16_t, kRatios + 1> table{};
  for (int i = 0; i <= kRatios; ++i) {
    float least = 1;
    for (int large = 33; large < 128; ++large) {
      const int small = (i * large + kRatios / 2) / kRatios;
      const float miss = std::abs(float(small) / float(large) - float(i) / kRatios);
      if (small + large > 64 && small + large <= 128 && miss < least) least = miss, table[i] = uint16_t(small << 8 | large);
    }
  }
  return table;
}

template <int kParity>
constexpr int of_both(int lane) {
  return lane % 2 * kLanes + lane / 2 * 2 + kParity;
}

inline void frame_group(const Spec& spec, const float* x, float factor, Framed& out) {
  constexpr int kVectors = kPairs / kLanes;
  static const auto table = nearest_ratios();
  const auto size = [](Floats value) { return Floats(Words(value) & 0x7FFFFFFF); };
  float frame[2][4];  // small, so that the sums below cannot overflow
  for (int i = 0; i < 8; ++i) frame[i / 4][i % 4] = float(spec.frame[i / 4][i % 4]) / 4096;
  Floats factors[2 * kVectors][2], largest = {}, sum = {};
  for (int i = 0; i < 2 * kVectors; ++i) {
    const int pair = i % kVectors * kLanes;
    const Floats a = load(x + pair / 16 * 32 + pair % 16), b = load(x + pair / 16 * 32 + pair % 16 + 16);
    for (int byte = 0; byte < 2; ++byte)
      factors[i][byte] = shuffled<of_both<0>>(a, b) * frame[0][i / kVectors * 2 + byte] +
                         shuffled<of_both<1>>(a, b) * frame[1][i / kVectors * 2 + byte];
    const Floats both = size(factors[i][0]) + size(factors[i][1]);
    largest = larger(largest, both), sum += both;
  }
  // A centred byte is at most 127.5, so the whole sum fits 31 bits.
  const float all = total(sum), step = std::max({all / 1.6e7f, reduced(largest, larger) / (65 * 32000), 1e-37f}) + 0 * all;
  uint32_t places[2 * kPairs];
  for (int i = 0; i < 2 * kVectors; ++i) {
    const Floats a = size(factors[i][0] *= 1 / step), b = size(factors[i][1] *= 1 / step);
    const Floats ratio = (a < b ? a : b) / (larger(a, b) + 1e-3f);
    store(places + i * kLanes, Words((ratio <= 1 ? ratio : 0) * kRatios + kRounder) & (2 * kRatios - 1));
  }
#pragma GCC unroll 64
  for (uint32_t& place : places) {
    place = table[place];
    asm("" : "+m"(place));  // plain loads and stores are faster than filling vectors lane by lane
  }
  Words totals = {};
  for (int i = 0; i < 2 * kVectors; ++i) {
    const Floats a = size(factors[i][0]), b = size(factors[i][1]);
    const Ints entries = load<Ints>(places + i * kLanes);
    Ints first = a < b ? entries >> 8 : entries & 255, second = a < b ? entries & 255 : entries >> 8;
    const Floats u = __builtin_convertvector(first, Floats), v = __builtin_convertvector(second, Floats);
    const Words sizes = Words((a * u + b * v) / (u * u + v * v) + kRounder) & 0x7FFF;
    first = factors[i][0] < 0 ? -first : first, second = factors[i][1] < 0 ? -second : second;
    totals += sizes * Words(first + second);
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    const int half = i / kVectors, at = i % kVectors * kLanes;
    store(out.ratios[half] + at, __builtin_convertvector((Words(first) & 255) | Words(second) << 8, Narrow));
    store(out.sizes[half] + at, __builtin_convertvector(sizes, Narrow));
  }
  int64_t weight = 0;
  for (int lane = 0; lane < kLanes; ++lane) weight += int32_t(totals[lane]);
  out.start = uint32_t(-weight * 255 / 2), out.scale = step * factor * (4096 / 256), out.offset = 0;
}

}  // namespace qkit::wide
