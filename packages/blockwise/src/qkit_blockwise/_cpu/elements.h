// Arrays of float32, float16 or bfloat16. Kernels work on float32 pieces small enough to stay in the L1 cache.
#pragma once
#include "simd.h"

namespace qkit {

constexpr int kPiece = 256;
constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7F800000;
enum Dtype : int64_t { kFloat32, kFloat16, kBfloat16 };

inline uint32_t magnitude(float x) { return bits_of(x) & ~kSign; }
inline bool is_finite(float x) { return magnitude(x) < kInfinity; }

inline float from_half(uint32_t half) {
  const uint32_t rest = half & 0x7FFF;
  const uint32_t normal = (rest << 13) + (rest >= 0x7C00 ? 224 << 23 : 112 << 23);
  return float_of((half & 0x8000) << 16 | (rest < 0x400 ? bits_of(int32_t(rest) * 0x1p-24f) : normal));
}

inline uint16_t to_half(float x) {
  const uint32_t rest = magnitude(x);
  const uint32_t normal = (rest - (112 << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
  const uint32_t subnormal = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);  // the sum rounds to a multiple of 2^-24
  const uint32_t beyond = rest > kInfinity ? 0x7E00 : 0x7C00;
  return (bits_of(x) >> 16 & 0x8000) | (rest >= 143 << 23 ? beyond : rest < 113 << 23 ? subnormal : normal);
}

// Adds `nudge` below the last kept bit, and truncates.
inline uint16_t to_bfloat(float x, uint32_t nudge) { return x != x ? 0x7FC0 : (bits_of(x) + nudge) >> 16; }

// An array that a loop prefetches as it goes. Hardware prefetchers idle while a kernel works in its buffers, and many
// requests at once would stall it. The addresses need not exist.
class Ahead {
  uintptr_t address_, bits_;

 public:
  Ahead(const void* data, int bits, int64_t first) : address_(uintptr_t(data) + first * bits / 8), bits_(bits) {}
  Ahead operator+(int64_t i) const { return Ahead(reinterpret_cast<void*>(address_), bits_, i); }
  void touch(uintptr_t i) const { __builtin_prefetch(reinterpret_cast<void*>(address_ + i * bits_ / 8), 0, 2); }
};

struct Elements {
  void* data;
  Dtype dtype;

  uint16_t* halves(int64_t first) const { return static_cast<uint16_t*>(data) + first; }

  // Where to work on the values from `first` on: in place if they are float32, and otherwise in `buffer`.
  float* place(int64_t first, float* buffer) const {
    return dtype == kFloat32 ? static_cast<float*>(data) + first : buffer;
  }

  float* read(int64_t first, int n, float* __restrict buffer) const {
    if (dtype == kFloat32) return place(first, buffer);
    const uint16_t* from = halves(first);
    if (dtype == kFloat16)
      for (int i = widen_halves(from, n, buffer); i < n; ++i) buffer[i] = from_half(from[i]);
    else
      for (int i = 0; i < n; ++i) buffer[i] = float_of(uint32_t(from[i]) << 16);
    return buffer;
  }

  // Rounds the values at `place(first, ...)` to nearest even.
  void write(int64_t first, int n, const float* values) const {
    if (dtype == kFloat32) return;
    uint16_t* to = halves(first);
    if (dtype == kFloat16)
      for (int i = narrow_halves(values, n, to); i < n; ++i) to[i] = to_half(values[i]);
    else
      for (int i = 0; i < n; ++i) to[i] = to_bfloat(values[i], 0x7FFF + (bits_of(values[i]) >> 16 & 1));
  }

  Ahead ahead(int64_t first) const { return Ahead(data, dtype == kFloat32 ? 32 : 16, first); }
};

}  // namespace qkit
