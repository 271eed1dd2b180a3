// From values to the codes of a table, and back.
#pragma once
#include <algorithm>

#include "elements.h"

namespace qkit {

// Magnitudes order like their bit patterns, with NaN on top; a float maximum would drop NaN.
inline float largest(const float* x, int n, float so_far = 0) {
  int32_t top = bits_of(so_far);
  for (int i = 0; i < n; ++i) top = std::max(top, int32_t(magnitude(x[i])));
  return float_of(top);
}

// u = x / scale, as the format rounds it. All of a block is 0 if its scale is 0 or not finite.
inline void normalize(const float* x, int n, float scale, float* __restrict u) {
  const float inverse = 1 / scale;
  if (scale == 0 || !is_finite(scale))
    std::fill_n(u, n, 0.f);
  else if (!is_finite(inverse))
    for (int i = 0; i < n; ++i) u[i] = x[i] / scale;
  else
    for (int i = 0; i < n; ++i) u[i] = std::min(std::max(x[i] * inverse, -1.f), 1.f);
}

// The nearest 8-bit codes of up to kPiece values, by one lookup each. `_cpu/search.py` explains the buckets.
inline void nearest_by_bucket(const uint32_t* buckets, const float* u, int n, uint8_t* __restrict codes) {
  alignas(64) uint32_t key[kPiece], bucket[kPiece], entry[kPiece];
  for (int i = 0; i < n; ++i) {
    key[i] = bits_of(u[i]) ^ (uint32_t(int32_t(bits_of(u[i])) >> 31) | kSign);
    bucket[i] = key[i] >> 16;
  }
  look_up(buckets, bucket, n, entry);
  for (int i = 0; i < n; ++i) codes[i] = (entry[i] + key[i]) >> 16;
}

// A coded tensor, as in `_coded.py`.
struct Coded {
  const uint8_t* codes;
  const float* table;
  const void* absmax;
  const float *nested_absmax, *nested_table, *offset;
  int64_t blocksize, nested_blocksize, low_first;

  // The scales of `count` blocks: the stored ones, or nested ones decoded into `buffer`.
  const float* scales(int64_t first, int count, float* buffer) const {
    if (!nested_absmax) return static_cast<const float*>(absmax) + first;
    for (int64_t done = 0, group = first / nested_blocksize; done < count; ++group) {
      const int n = std::min(count - done, (group + 1) * nested_blocksize - first - done);
      decode_bytes(nested_table, static_cast<const uint8_t*>(absmax) + first + done, n, nested_absmax[group],
                   buffer + done);
      done += n;
    }
    const float mean = *offset;
    for (int i = 0; i < count; ++i) buffer[i] += mean;
    return buffer;
  }
};

// The most 4-bit values that one call below takes.
constexpr int kSpan = 4096;

// The scales of n 4-bit values, whose blocks are a power of two.
class SpanScales {
  float buffer_[kSpan / kRun + 1];
  const int shift_, skipped_;
  const float* scales_;

 public:
  SpanScales(const Coded& w, int64_t first, int n)
      : shift_(__builtin_ctzll(w.blocksize)), skipped_(first & (w.blocksize - 1)) {
    scales_ = w.scales(first >> shift_, ((skipped_ + n - 1) >> shift_) + 1, buffer_);
  }
  float of(int i) const { return scales_[(skipped_ + i) >> shift_]; }
};

// Decodes n 4-bit values, which may start and end anywhere.
inline void decode_nibbles(const Coded& w, const Nibbles& nibbles, int64_t first, int n, float* __restrict out) {
  const SpanScales scales(w, first, n);
  const auto one = [&](int i) {
    const int byte = w.codes[(first + i) / 2];
    out[i] = w.table[((first + i) & 1) == w.low_first ? byte >> 4 : byte & 15] * scales.of(i);
  };
  int i = 0;
  for (; i < n && (first + i) % kRun; ++i) one(i);
  for (const uint8_t* bytes = w.codes + (first + i) / 2; i + kRun <= n; i += kRun, bytes += kRun / 2) {
    Floats values[kRunVectors];
    nibbles.decode(bytes, values);
    const float scale = scales.of(i);
    for (int j = 0; j < kRunVectors; ++j) store(out + i + j * kLanes, values[j] * scale);
  }
  for (; i < n; ++i) one(i);
}

}  // namespace qkit
