// A packed matrix, and the decoding of one group, the smallest block of weights that is stored in one piece.
#pragma once
#include <cmath>
#include <cstring>

#include "simd.h"

namespace qkit {

constexpr int kPartialSums = Vec::width < 8 ? 8 : Vec::width;

// A `mul1` weight is its bytes' sum, less 510, times the first and plus the second. That is exact in float32.
constexpr float kMul1Unit = 1774.0f / (1 << 18), kMul1Offset = 1534 * kMul1Unit - 1329.0f / 128;

enum Mode : int64_t { kLut, k1mad, k2mad, k3inst, kQuantlut, kHyb, kLattice, kBytesum, kMcg, kMul1 };
enum Layout : int64_t { kPlain, kKernel, kBlocks };

// Filled by `_cpu/kernels.py`, in this order.
struct Spec {
  int64_t L, K, half_bits, V;  // K is rounded down, and is whole but in `bytesum.cpp`
  Mode mode;
  int64_t Q, index_hash, sign_hash, frame[2][4];  // a computed code's multiplier is `index_hash`
  Layout layout;
  int64_t td_x, td_y, down, across;  // the last two count groups
};

class Matrix : public Spec {
 public:
  Matrix(const Spec& spec, const uint8_t* trellis, const float* tlut) : Spec(spec), trellis_(trellis), tlut_(tlut) {
    if (layout != kKernel || (mode != kHyb && mode != kLattice) || Q != kTunedQ || L > 16 || V > 2 || K < 2 || K > 8)
      return;
    for (int64_t signs = 0; signs < 2 * V; ++signs)
      for (int64_t v = 0; v < V; ++v)
        for (int64_t row = 0; row < (1 << Q); ++row)
          signed_[((signs << Q) + row) * V + v] = signs >> v & 1 ? -tlut[row * V + v] : tlut[row * V + v];
    hash_ = V == 2 ? tuned<2, 8>() : tuned<1, 8>();
  }
  int64_t group_rows() const { return layout == kKernel ? 32 : td_x; }
  int64_t group_columns() const { return layout == kKernel ? 32 : layout == kBlocks ? 64 : td_y; }

  void decode(int64_t group, float* out, int64_t stride) const {
    if (!hash_) return decode_any(group, out, stride);
    alignas(64) Indices index;
    (this->*hash_)(group, index);
    for (int row = 0; row < 32; ++row, out += stride)
      if (V == 2)
        for (int c = 0; c < 32; c += 8)
          Eight::pairs(signed_, &index[tile_of(row, c)][pair_of(row, c)][row % 8 * 4]).store(out + c);
      else
        for (int c = 0; c < 32; ++c)
          out[c] = signed_[index[tile_of(row, c)][2 * pair_of(row, c) + c % 2][row % 8 * 4 + c % 8 / 2]];
  }

  // `accumulate` adds the products of a group's rows with x [32] to their partial sums, storing no weight.
  bool can_accumulate() const { return hash_ && V == 2; }
  void accumulate(int64_t group, const float* x, float (&sums)[32][kPartialSums]) const {
    alignas(64) Indices index;
    (this->*hash_)(group, index);
    const Eight inputs[4] = {Eight::load(x), Eight::load(x + 8), Eight::load(x + 16), Eight::load(x + 24)};
    for (int g = 0; g < 8; ++g)
#pragma GCC unroll 4
      for (int row = 0; row < 32; row += 8) {
        Eight sum = Eight::load(sums[row + g]);
        for (int c = 0; c < 32; c += 8)
          sum = sum.plus_product(inputs[c / 8], Eight::pairs(signed_, &index[tile_of(row, c)][pair_of(row, c)][4 * g]));
        sum.store(sums[row + g]);
      }
  }

 private:
  using Indices = uint16_t[4][8][32];  // rows of `signed_`, by tile, step and lane
  using Hasher = void (Matrix::*)(int64_t, Indices&) const;
  static constexpr int kTunedQ = 9;

  // Where an entry of a group lies: four neighbouring lanes hold 8 columns of a row, each as one of its four pairs.
  static constexpr int tile_of(int row, int column) { return column / 16 * 2 + row / 16; }
  static constexpr int pair_of(int row, int column) { return column / 8 % 2 * 2 + row / 8 % 2; }

  template <int kV, int kK>
  Hasher tuned() const {
    if constexpr (kK > 2)
      if (K < kK) return tuned<kV, kK - 1>();
    return mode == kLattice ? &Matrix::hash_lanes<kV, kK, true> : &Matrix::hash_lanes<kV, kK, false>;
  }

  // The hashed tables in the kernel layout. Written in 16 bits, lane by lane, for the compiler to vectorise.
  template <int kV, int kK, bool kIsLattice>
  void hash_lanes(int64_t group, Indices& index) const {
    using u16 = uint16_t;
    alignas(64) uint32_t raw[33][kK];
    alignas(64) u16 own[2 * kK][32], next[2 * kK][32];
    std::memcpy(raw, trellis_ + group * 128 * kK, 128 * kK);
    std::memcpy(raw[32], raw[0], sizeof raw[0]);
    split<kK>(raw, own), split<kK>(raw + 1, next);

    // 16 bits from bit `low` of the little-endian number that a lane's words make.
    const auto bits = [](const u16(&words)[2 * kK][32], int lane, int low) {
      const u16 first = words[low / 16][lane], second = words[(low / 16 + 1) % (2 * kK)][lane];
      return low % 16 ? u16(u16(first >> low % 16) | u16(second << (16 - low % 16))) : first;
    };
    const auto high = [](u16 x, u16 y) { return u16(uint32_t{x} * y >> 16); };
    const auto low = [](u16 x, u16 y) { return u16(uint32_t{x} * y); };
    const u16 a = a_, b_low = b_low_, b_high = b_high_, shorten = shorten_, whole = L == 16 ? 0xFFFF : 0;
#pragma GCC unroll 4
    for (int tile = 0; tile < 4; ++tile)
#pragma GCC unroll 8
      for (int step = 0; step < 8 / kV; ++step)
        for (int lane = 0; lane < 32; ++lane) {
          const int over = 16 + step * kK * kV - 8 * kK, last = 8 * kK * tile;  // `over` bits lie in the next lane
          const u16 window =
              over <= 0
                  ? bits(own, lane, last - over)
                  : u16(u16(bits(own, lane, last) << over) | u16(bits(next, lane, last + 8 * kK - 16) >> (16 - over)));
          const u16 s = high(window, shorten) | (window & whole);
          const u16 first_sign = u16(low(s, b_low) >> 6) & 512,
                    second_sign = u16(u16(high(s, b_low) + low(s, b_high)) >> 5) & 1024;
          index[tile][step][lane] =
              kIsLattice ? u16(low(s, a) >> 7) | first_sign | (kV == 2 ? second_sign : 0) : low(s, u16(s + 1)) >> 6;
        }
  }

  // Transposes [lane][word]. By way of 32-bit words, since compilers do not vectorise a stride of 6.
  template <int kK>
  static void split(const uint32_t (*__restrict lanes)[kK], uint16_t (*__restrict words)[32]) {
    for (int lane = 0; lane < 32; ++lane)
      for (int w = 0; w < kK; ++w)
        words[2 * w][lane] = uint16_t(lanes[lane][w]), words[2 * w + 1][lane] = uint16_t(lanes[lane][w] >> 16);
  }

  static float from_bits(uint32_t bits) {
    float x;
    std::memcpy(&x, &bits, sizeof x);
    return x;
  }

  static int centred(uint32_t z) { return int(z & 255) + int(z >> 8 & 255) + int(z >> 16 & 255) + int(z >> 24) - 510; }
  static float byte_sum(uint32_t z) { return float(centred(z)) / 147.800537109375f; }

  // Both halves are normal float16 numbers, and their sum is zero or normal too, so integer rounding is enough.
  static float half_sum(uint32_t z) {
    const auto widen = [](uint32_t h) { return from_bits((h & 0x8000) << 16 | ((h & 0x7FFF) + (112 << 10)) << 13); };
    return to_half(widen(z & 0xFFFF) + widen(z >> 16));
  }

  static float to_half(float x) {
    uint32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    return from_bits((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu);
  }

  float value(uint32_t s, int64_t v) const {
    const uint32_t h = s * s + s, z = s * 264435761u + 1013904223u;
    switch (mode) {
      case k1mad:
        return byte_sum(s * 34038481u + 76625530u);
      case k2mad:
        return byte_sum(z + uint32_t(uint64_t{z} * 1664525 >> 32));
      case k3inst:
      case kMcg:
        return half_sum((uint32_t(s * index_hash + sign_hash) & 0x8FFF8FFFu) ^ 0x3B603B60u);
      case kMul1:
        return to_half(float(centred(uint32_t(s * index_hash))) * kMul1Unit + kMul1Offset);
      case kBytesum: {
        float sum = 0;
        for (int i = 0; i < 4; ++i) sum += float(frame[v][i]) * (float(s * index_hash >> 8 * i & 255) - 127.5f);
        return sum / float(128 * V);
      }
      case kQuantlut:
        return tlut_[((h & 0xFFFF) >> (16 - Q)) * V + v];
      case kHyb:
        return tlut_[((h & 0x7FFF) >> (15 - Q)) * V + v] * (v == 0 && h & 0x8000 ? -1 : 1);
      case kLattice:
        return tlut_[((s * index_hash & 0xFFFF) >> (16 - Q)) * V + v] * (s * sign_hash >> (15 + 16 * v) & 1 ? -1 : 1);
      default:
        return tlut_[s * V + v];
    }
  }

  // Any code and layout: shifts each tile's ring through a register.
  void decode_any(int64_t group, float* out, int64_t stride) const {
    const int64_t ring = td_x * td_y * K, bytes = (ring + 15) / 16 * 2;
    for (int64_t tile = 0; tile < (layout == kPlain ? 1 : 4); ++tile) {
      uint64_t window = 0;
      // In the layout of blocks the first state begins in the ring's last two bytes.
      int64_t held = layout == kBlocks ? L - K * V - 16 : 0, byte = layout == kBlocks ? bytes - 2 : 0;
      for (int64_t p = 0; p < td_x * td_y; p += V, held -= K * V) {
        while (held < L) {
          const int64_t place = layout == kPlain    ? group * bytes + (byte ^ 1)
                                : layout == kKernel ? 4 * group * bytes + (byte / K * 4 + tile) * K + K - 1 - byte % K
                                    : 4 * group * bytes + (byte / (4 * K) * 4 + tile) * 4 * K + (byte % (4 * K) ^ 3);
          const int64_t count = std::min<int64_t>(8, ring - 8 * byte);
          window = window << count | trellis_[place] >> (8 - count), held += count;
          byte = 8 * (byte + 1) < ring ? byte + 1 : 0;
        }
        const uint32_t s = uint32_t(window >> (held - L)) & ((1u << L) - 1);
        for (int64_t v = 0; v < V; ++v) {
          const int64_t i = p + v;
          int64_t row = i / td_y, column = i % td_y;
          if (layout == kKernel)
            row = 16 * (tile % 2) + (i & 2) * 4 + i / 32, column = 16 * (tile / 2) + (i & 4) * 2 + (i & 24) / 4 + i % 2;
          if (layout == kBlocks) row = (i & 4) * 2 + i / 32, column = 16 * tile + (i & 2) * 4 + (i & 24) / 4 + i % 2;
          out[row * stride + column] = value(s, v);
        }
      }
    }
  }

  const uint8_t* trellis_;
  const float* tlut_;
  // Kept in 16 bits so that the compiler sees 16-bit products. The high half of x * shorten_ is x >> (16 - L).
  const uint16_t a_ = uint16_t(index_hash), b_low_ = uint16_t(sign_hash), b_high_ = uint16_t(sign_hash >> 16),
                 shorten_ = uint16_t(1u << L);
  Hasher hash_ = nullptr;                   // set for the tuned codes
  alignas(64) float signed_[8 << kTunedQ];  // the table under each choice of signs
};

}  // namespace qkit
