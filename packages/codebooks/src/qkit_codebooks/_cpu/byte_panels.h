// A prompt times a byte-sum code with V = 2, through panels of 8-bit weights.
//
// Three instructions then do what takes four in 16 bits. The rounding is 0.7% of a weight, which adds about 1% to the
// squared error of a 4-bit code, and less to a narrower one's. VNNI and NEON would gain nothing, and do not use this.
#pragma once
#include "inputs.h"
#include "ratios.h"

namespace qkit::wide {

constexpr int kSpanWords = kSpan / 4;  // word 8 t + i has the inputs 32 t + 2 i and the next, and those 16 further on

// A span of x. Its product with a row of the matrix is `scale * (start + Σ sizes · (ratios · bytes)) + offset`.
struct Paired {
  uint32_t ratios[kSpanWords], sizes[kSpanWords], start;
  float scale, offset, unused;
};
using BytePanel = Shorts[kSpanWords][2];

// A weight is its byte, less 127.5, times this.
inline int byte_step(const Spec& spec, int v) {
  const int64_t* row = spec.frame[v];
  return int(std::abs(row[0]) + std::abs(row[1]) + std::abs(row[2]) + std::abs(row[3]));
}

inline void pair_span(const Spec& spec, const float* x, float factor, Paired& out) {
  float ordered[2][kSpan / 2];
  for (int i = 0; i < kSpan; i += 16) std::memcpy(ordered[i / 16 % 2] + i / 32 * 16, x + i, 64);
  const float steps[] = {float(byte_step(spec, 0)), float(byte_step(spec, 1))};
  Factors<kSpanWords> factors;
  for (int i = 0; i < 2 * factors.kVectors; ++i) {
    const Floats a = load(ordered[i % 2] + i / 2 * 2 * kLanes), b = load(ordered[i % 2] + (i / 2 * 2 + 1) * kLanes);
    factors.set(i / 2, i % 2, shuffled<every_other<0>>(a, b) * (steps[0] / 4096),
                shuffled<every_other<1>>(a, b) * (steps[1] / 4096));
  }
  const float step = factors.step(total(factors.magnitudes) / 1.6e7f);  // so that the centred sum fits 31 bits
  const auto sums = factors.round(step, out.ratios, out.sizes);
  out.start = step > 0 ? uint32_t(int64_t(-127.5 * (sums[0] + sums[1]))) : 0;
  out.scale = step * factor * (4096 / 256);
  out.offset = -(sums[0] / steps[0] + sums[1] / steps[1]) / 2 * out.scale;  // ties round up, which adds this on average
}

template <int H>
void decode_bytes(const Spec& spec, const Band& band, int64_t first, int64_t groups, BytePanel& panel) {
  const Frame frame(spec);
  Shorts lifts[2], inverses[2];
  for (int v = 0; v < 2; ++v) {
    const int64_t *row = spec.frame[v], step = byte_step(spec, v);
    lifts[v] = repeated((step - row[0] - row[1] - row[2] - row[3]) / 2 * 255 + step / 2);
    inverses[v] = repeated((65536 + step - 1) / step);
  }
  const auto keep = [&](int64_t pair, int vector, Shorts low, Shorts high) QKIT_LAMBDA {
    const auto byte = [&](int v) QKIT_LAMBDA { return high_product(frame(v, low, high) + lifts[v], inverses[v]); };
    panel[pair / 2][vector] = byte(0) | byte(1) << 8;
  };
  Hash(spec).each_state<H, 2, 0>(band, first, groups, keep);
}

}  // namespace qkit::wide
