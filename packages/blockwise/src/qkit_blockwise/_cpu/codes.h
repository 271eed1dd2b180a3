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

// Values that lie in [-1, 1], or within rounding of it, once they are multiplied by `factor`.
struct Scaled {
  const float* values;
  float factor;
};

// x / scale, as the format rounds it. All of a block is 0 if its scale is 0 or not finite.
inline Scaled normalize(const float* x, int n, float scale, float* spare) {
  if (is_finite(scale) && is_finite(1 / scale)) return {x, 1 / scale};
  for (int i = 0; i < n; ++i) spare[i] = scale > 0 && is_finite(scale) ? x[i] / scale : 0;
  return {spare, 1};
}

// The nearest 8-bit codes of up to kPiece values, by one lookup each. `_tables.py` explains the buckets.
inline void nearest_by_bucket(const uint32_t* buckets, Scaled u, int n, uint8_t* __restrict codes, Ahead ahead) {
  int i = 0;
#if defined(__AVX512F__)
  for (; kFastGather && i + kLanes <= n; i += kLanes) {
    ahead.touch(i);
    const Ints bits = Ints(load<Floats>(u.values + i) * u.factor);
    const Words key = Words(bits) ^ (Words(bits >> 31) | kSign);
    store_third_bytes(codes + i, Words(hardware_gather(buckets, __m512i(key >> 16))) + key);
  }
#endif
  alignas(64) uint32_t keys[kPiece];
  for (int j = i; j < n; ++j) {
    const uint32_t bits = bits_of(u.values[j] * u.factor);
    keys[j] = bits ^ (uint32_t(int32_t(bits) >> 31) | kSign);
  }
  constexpr int kHighHalf = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 2 : 0;
  const auto entry = [&](int i) { return buckets + load<uint16_t>(reinterpret_cast<char*>(keys + i) + kHighHalf); };
  for (; i + kLanes <= n; i += kLanes) {
    ahead.touch(i);
    store_third_bytes(codes + i, Words(gather([&](int lane) { return entry(i + lane); })) + load<Words>(keys + i));
  }
  for (; i < n; ++i) codes[i] = (*entry(i) + keys[i]) >> 16;
}

inline void decode_bytes(const float* table, const uint8_t* codes, int n, float scale, float* __restrict out) {
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) store(out + i, look_up(table, codes + i) * scale);
  for (; i < n; ++i) out[i] = table[codes[i]] * scale;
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
