// Real factors for bytes, in the form that two instructions can multiply by.
//
// Each two bytes get two small integers whose ratio is nearest to that of their factors, and one 16-bit size for both.
// That is right to about 4 parts in 10,000, as float16 is, where factors of 8 bits would be wrong by one in a hundred.
#pragma once
#include <array>
#include <cmath>

#include "shorts.h"

namespace qkit::wide {

constexpr int kRatios = 4096;

// For each ratio from 0 to 1, the nearest small / large whose sum is from 65 to 128, as two bytes.
inline std::array<uint16_t, kRatios + 1> nearest_ratios() {
  std::array<uint16_t, kRatios + 1> table{};
  for (int i = 0; i <= kRatios; ++i) {
    float least = 1;
    for (int large = 33; large < 128; ++large) {
      const int small = (i * large + kRatios / 2) / kRatios;
      const float miss = std::abs(float(small) / float(large) - float(i) / kRatios);
      if (small + large > 64 && small + large <= 128 && miss < least)
        least = miss, table[i] = uint16_t(small << 8 | large);
    }
  }
  return table;
}

// The factors of kWords words of four bytes each.
template <int kWords>
struct Factors {
  static constexpr int kVectors = kWords / kLanes;
  Floats of[kVectors][2][2];             // by the half of a word, and then by its byte
  Floats magnitudes = {}, largest = {};  // each lane's sum of them, and its largest sum of two

  static Floats size(Floats value) { return Floats(Words(value) & 0x7FFFFFFF); }

  void set(int vector, int half, Floats first, Floats second) {
    of[vector][half][0] = first, of[vector][half][1] = second;
    magnitudes += size(first) + size(second), largest = larger(largest, size(first) + size(second));
  }

  // What a size of 1 stands for, if that is to be at least `least`. A factor that is not finite makes it NaN.
  float step(float least) const {
    return std::max({least, reduced(largest, larger) / (65 * 32000), 1e-37f}) + 0 * total(magnitudes);
  }

  // Gives the sums of the rounded factors, in steps, of the halves' first bytes and of their second.
  std::array<float, 2> round(float step, uint32_t* all_ratios, uint32_t* all_sizes) {
    static const auto table = nearest_ratios();
    uint32_t places[2 * kWords];
    for (int i = 0; i < 2 * kVectors; ++i) {
      const Floats a = size(of[i / 2][i % 2][0] *= 1 / step), b = size(of[i / 2][i % 2][1] *= 1 / step);
      const Floats ratio = (a < b ? a : b) / (larger(a, b) + 1e-3f);
      store(places + i * kLanes, Words((ratio <= 1 ? ratio : 0) * kRatios + kRounder) & (2 * kRatios - 1));
    }
#pragma GCC unroll 8
    for (uint32_t& place : places) {
      place = table[place];
      asm("" : "+m"(place));  // plain loads and stores are faster than filling vectors lane by lane
    }
    Floats sums[2] = {};
    for (int i = 0; i < kVectors; ++i) {
      Words ratios = {}, sizes = {};
      for (int half = 0; half < 2; ++half) {
        const Floats a = of[i][half][0], b = of[i][half][1];
        const Ints entries = load<Ints>(places + (2 * i + half) * kLanes), small = entries >> 8, large = entries & 255;
        Ints first = size(a) < size(b) ? small : large, second = small + large - first;
        first = a < 0 ? -first : first, second = b < 0 ? -second : second;
        const Floats u = __builtin_convertvector(first, Floats), v = __builtin_convertvector(second, Floats);
        const Floats lifted = (a * u + b * v) / (u * u + v * v) + kRounder;
        ratios |= ((Words(first) & 255) | (Words(second) & 255) << 8) << 16 * half;
        sizes |= (Words(lifted) & 0x7FFF) << 16 * half;
        sums[0] += (lifted - kRounder) * u, sums[1] += (lifted - kRounder) * v;
      }
      store(all_ratios + i * kLanes, ratios), store(all_sizes + i * kLanes, sizes);
    }
    return {total(sums[0]), total(sums[1])};
  }
};

}  // namespace qkit::wide
