// A packed matrix, and the decoding of one group of it: 32 x 32 weights in the kernel layout, one tile in the plain one.
#pragma once
#include <cmath>
#include <cstring>

#include "simd.h"

namespace qkit {

enum Mode : int64_t { kLut, k1mad, k2mad, k3inst, kQuantlut, kHyb, kLattice };

// Filled by `_cpu/kernels.py`, in this order.
struct Spec {
  int64_t L, K, V;
  Mode mode;
  int64_t Q, index_hash, sign_hash, kernel_layout, td_x, td_y, down, across;  // the last two count groups
};

class Matrix : public Spec {
 public:
  Matrix(const Spec& spec, const uint8_t* trellis, const float* tlut) : Spec(spec), trellis_(trellis), tlut_(tlut) {
    if (!kernel_layout || (mode != kHyb && mode != kLattice) || Q > kMostQ || L > 16 || V > 2 || K < 2 || K > 8) return;
    for (int64_t signs = 0; signs < 2 * V; ++signs)
      for (int64_t v = 0; v < V; ++v)
        for (int64_t row = 0; row < (1 << Q); ++row)
          signed_[((signs << Q) + row) * V + v] = signs >> v & 1 ? -tlut[row * V + v] : tlut[row * V + v];
    decode_ = V == 2 ? tuned<2, 8>() : tuned<1, 8>();
  }
  int64_t group_rows() const { return kernel_layout ? 32 : td_x; }
  int64_t group_columns() const { return kernel_layout ? 32 : td_y; }
  void decode(int64_t group, float* out, int64_t stride) const { (this->*decode_)(group, out, stride); }

 private:
  using Decoder = void (Matrix::*)(int64_t, float*, int64_t) const;
  static constexpr int kMostQ = 9;

  template <int kV, int kK>
  Decoder tuned() const {
    if constexpr (kK > 2)
      if (K < kK) return tuned<kV, kK - 1>();
    return mode == kLattice ? &Matrix::decode_lanes<kV, kK, true> : &Matrix::decode_lanes<kV, kK, false>;
  }

  // `count` bits from bit `low` of the little-endian number that a lane's words make, in the low bits of the result.
  template <int kK>
  static uint32_t bits_of(const uint32_t (&words)[kK][48], int lane, int low, int count) {
    const uint32_t bits = words[low / 32][lane] >> (low % 32);
    return low % 32 + count > 32 ? bits | words[(low / 32 + 1) % kK][lane] << (32 - low % 32) : bits;
  }

  // The hashed tables in the kernel layout. The compiler vectorises the hashing over the 32 lanes.
  template <int kV, int kK, bool kIsLattice>
  void decode_lanes(int64_t group, float* out, int64_t stride) const {
    alignas(64) uint32_t raw[32][kK], words[kK][48], index[4][8 / kV][32];
    std::memcpy(raw, trellis_ + group * sizeof raw, sizeof raw);
    for (int lane = 0; lane < 32; ++lane)
      for (int w = 0; w < kK; ++w) words[w][lane] = raw[lane][w];
    for (int w = 0; w < kK; ++w) words[w][32] = raw[0][w];

    const uint32_t a = uint32_t(index_hash), b = uint32_t(sign_hash), short_by = uint32_t(16 - L), q = uint32_t(Q);
#pragma GCC unroll 4
    for (int tile = 0; tile < 4; ++tile)
      for (int lane = 0; lane < 32; ++lane) {
        const uint32_t seam = bits_of(words, lane, 8 * kK * tile, 16) << 16 | (bits_of(words, lane + 1, 8 * kK * (tile + 1) - 16, 16) & 0xFFFF);
#pragma GCC unroll 8
        for (int step = 0; step < 8 / kV; ++step) {
          const int at = 8 * kK - step * kK * kV - 16;
          const uint32_t s = ((at >= 0 ? bits_of(words, lane, 8 * kK * tile + at, 16) : seam >> (at + 16)) & 0xFFFF) >> short_by;
          if (kIsLattice) {
            const uint32_t z = s * b, signs = (z >> 15 & 1) | (kV == 2 ? z >> 30 & 2 : 0);
            index[tile][step][lane] = (s * a & 0xFFFF) >> (16 - q) | signs << q;
          } else {
            index[tile][step][lane] = ((s * s + s) & 0xFFFF) >> (15 - q);
          }
        }
      }

    // Four neighbouring lanes hold 8 columns of a row; pair p of a lane lies 8 * (p % 2) rows down, 8 * (p / 2) across.
    for (int tile = 0; tile < 4; ++tile)
      for (int row = 0; row < 16; ++row) {
        float* to = out + (16 * (tile % 2) + row) * stride + 16 * (tile / 2);
        for (int c = 0; c < 16; c += kV == 2 ? Vec::width : 1) {
          const int pair = c / 8 * 2 + row / 8, lane = row % 8 * 4 + c % 8 / 2;
          if constexpr (kV == 2) Vec::pairs(signed_, &index[tile][pair][lane], 2 * 32).store(to + c);
          else to[c] = signed_[index[tile][2 * pair + c % 2][lane]];
        }
      }
  }

  static float from_bits(uint32_t bits) {
    float x;
    std::memcpy(&x, &bits, sizeof x);
    return x;
  }

  static float byte_sum(uint32_t z) {
    return float(int(z & 255) + int(z >> 8 & 255) + int(z >> 16 & 255) + int(z >> 24) - 510) / 147.800537109375f;
  }

  // Both halves are normal float16 numbers, and their sum is zero or normal too, so integer rounding is enough.
  static float half_sum(uint32_t z) {
    const auto widen = [](uint32_t h) { return from_bits((h & 0x8000) << 16 | ((h & 0x7FFF) + (112 << 10)) << 13); };
    const float sum = widen(z & 0xFFFF) + widen(z >> 16);
    uint32_t bits;
    std::memcpy(&bits, &sum, sizeof bits);
    return from_bits((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu);
  }

  float value(uint32_t s, int64_t v) const {
    const uint32_t h = s * s + s, z = s * 264435761u + 1013904223u;
    switch (mode) {
      case k1mad: return byte_sum(s * 34038481u + 76625530u);
      case k2mad: return byte_sum(z + uint32_t(uint64_t{z} * 1664525 >> 32));
      case k3inst: return half_sum(((s * 89226354u + 64248484u) & 0x8FFF8FFFu) ^ 0x3B603B60u);
      case kQuantlut: return tlut_[((h & 0xFFFF) >> (16 - Q)) * V + v];
      case kHyb: return tlut_[((h & 0x7FFF) >> (15 - Q)) * V + v] * (v == 0 && h & 0x8000 ? -1 : 1);
      case kLattice: return tlut_[((s * index_hash & 0xFFFF) >> (16 - Q)) * V + v] * (s * sign_hash >> (15 + 16 * v) & 1 ? -1 : 1);
      default: return tlut_[s * V + v];
    }
  }

  // Any code and layout: shifts each tile's ring through a register.
  void decode_any(int64_t group, float* out, int64_t stride) const {
    const int64_t ring = td_x * td_y * K, bytes = (ring + 15) / 16 * 2;
    for (int64_t tile = 0; tile < (kernel_layout ? 4 : 1); ++tile) {
      uint64_t window = 0;
      int64_t held = 0, byte = 0;
      for (int64_t p = 0; p < td_x * td_y; p += V, held -= K * V) {
        while (held < L) {
          const int64_t place = kernel_layout ? 4 * group * bytes + (byte / K * 4 + tile) * K + K - 1 - byte % K : group * bytes + (byte ^ 1);
          const int64_t count = std::min<int64_t>(8, ring - 8 * byte);
          window = window << count | trellis_[place] >> (8 - count), held += count;
          byte = 8 * (byte + 1) < ring ? byte + 1 : 0;
        }
        const uint32_t s = uint32_t(window >> (held - L)) & ((1u << L) - 1);
        for (int64_t v = 0; v < V; ++v) {
          const int64_t i = p + v;
          const int64_t row = kernel_layout ? 16 * (tile % 2) + (i & 2) * 4 + i / 32 : i / td_y;
          const int64_t column = kernel_layout ? 16 * (tile / 2) + (i & 4) * 2 + (i & 24) / 4 + i % 2 : i % td_y;
          out[row * stride + column] = value(s, v);
        }
      }
    }
  }

  const uint8_t* trellis_;
  const float* tlut_;
  Decoder decode_ = &Matrix::decode_any;
  alignas(64) float signed_[8 << kMostQ];  // the table under each choice of signs
};

}  // namespace qkit
