// The transform of a block, and a row of x as the 16-bit integers that meet decoded weights.
#pragma once
#include "bands.h"

namespace qkit::wide {

constexpr int kSpan = 64 * kGroups;  // inputs

// Rounded to 16 bits. Its product with a row of the matrix is `scale * (start + Σ pairs · weights) + offset`.
struct Span {
  uint32_t pairs[kGroups * kPairs], start;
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

}  // namespace qkit::wide
