// A lone row times a byte-sum code with V = 2, which is most of the work of generating.
//
// The frame is applied to x, which then meets the hash's own bytes, so no weight is ever made.
//
// The words are read in their stored order. A lane is a quarter of a tile's eighth: four states, for two outputs.
#pragma once
#include "inputs.h"
#include "ratios.h"

namespace qkit::wide {

constexpr int kParts = 16 / kLanes;  // vectors for an eighth of a group

// A span of x. Its product with a row of the matrix is `scale * Σ sizes · (ratios · bytes) + offset`.
struct Framed {
  uint32_t ratios[kSpan / 2], sizes[kSpan / 2];  // by group, by the half of a tile's inputs, and then by lane
  float scale, offset, unused[14];
};

// At 2 bits, eight lanes hold a whole eighth. The first part is then each word's lower half, and the second its upper.
constexpr bool in_halves(int64_t K) { return K == 2 && kLanes == 8; }

inline void frame_span(const Spec& spec, const float* x, float factor, Framed& out) {
  float ordered[kSpan], frame[2][4];  // the frame is made small, so that no sum of factors can overflow
  for (int i = 0; i < kSpan; i += 8) std::memcpy(ordered + i / 64 * 64 + i % 16 * 4 + i % 64 / 16 * 8, x + i, 32);
  for (int i = 0; i < 8; ++i) frame[i / 4][i % 4] = float(spec.frame[i / 4][i % 4]) / 4096;
  Factors<kSpan / 2> factors;
  for (int i = 0; i < factors.kVectors; i += 2) {
    Floats inputs[2][2];
    for (int j = 0; j < 2; ++j) {
      const Floats a = load(ordered + 2 * (i + j) * kLanes), b = load(ordered + (2 * (i + j) + 1) * kLanes);
      inputs[0][j] = shuffled<every_other<0>>(a, b), inputs[1][j] = shuffled<every_other<1>>(a, b);
    }
    for (int v = 0; v < 2 && in_halves(spec.K); ++v) {
      const Floats a = inputs[v][0], b = inputs[v][1];
      inputs[v][0] = shuffled<every_other<1>>(a, b), inputs[v][1] = shuffled<every_other<0>>(a, b);
    }
    for (int j = 0; j < 2; ++j) {
      const auto of_byte = [&](int byte) { return inputs[0][j] * frame[0][byte] + inputs[1][j] * frame[1][byte]; };
      for (int half = 0; half < 2; ++half) factors.set(i + j, half, of_byte(2 * half), of_byte(2 * half + 1));
    }
  }
  const float step = factors.step(reduced(factors.magnitudes, larger) / 8e6f);  // so that a lane's sum fits 31 bits
  const auto sums = factors.round(step, out.ratios, out.sizes);
  out.scale = step * factor * (4096 / 256), out.offset = -127.5f * (sums[0] + sums[1]) * out.scale;
}

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// AVX-512 has registers for all the sums, and takes any words of two vectors in one instruction.
constexpr bool kIsWidest = kLanes == 16;

// For `shuffled` on two eighths as they are stored: each tile's K words, and then the last of its earlier eighth.
template <int K>
constexpr int by_tile(int word) {
  return word / 4 * K + (word % 4 < K ? word % 4 : kLanes + K - 1);
}

// For `shuffled`: each lane's last bytes of the ring but kSkipped, from its tile's eighth and the one before that.
template <int K, int kSkipped>
constexpr int window(int byte) {
  const int in_ring = (byte % 16 / 4 + 1) * K - 1 - kSkipped - byte % 4;
  const int earlier_end = kIsWidest ? 16 : 4 * kLanes + 4 * K;
  return byte / 16 * 16 + ((in_ring < 0 ? earlier_end + in_ring : in_ring) ^ 3);
}

// For tiles' eighths of K words: the lower half of each last word comes from the eighth before.
template <int K>
constexpr int with_earlier_end(int half) {
  return half % (2 * K) == 2 * K - 2 ? 2 * kLanes + half : half;
}

// For those: each word without its kSkipped lowest bytes, below the lowest of the word before it.
template <int K, int kSkipped>
constexpr int earlier_window(int byte) {
  const int word = byte / 4 % K, at = byte % 4 + kSkipped;
  return byte / (4 * K) * 4 * K + (at < 4 ? 4 * word + at : 4 * ((word + K - 1) % K) + at - 4);
}

// An eighth's four states for each lane, at the bottom of its word. Where lanes are whole words, a state that starts
// on a byte is simply loaded from there.
template <int K, int kL>
QKIT_INLINE std::array<Words, 4> states_of(const uint8_t* at, int part, Bytes own, Bytes before) {
  if constexpr (K == 4 || in_halves(K)) {
    if (K == 2 && part == 0) return {Words(own) >> 12, load<Words>(at + 1), Words(own) >> 4, Words(own)};
    Words both = Words(shuffled<with_earlier_end<K>>(Shorts(own), Shorts(before)));
    pin(both);  // two instructions in all, where the compiler would join the shuffles into three
    const Words first = Words(shuffled<earlier_window<K, K == 4 ? 3 : 2>>(Bytes(both), Bytes(both)));
    if (K == 2) return {first >> 12, first >> 8, first >> 4, first};
    return {first, load<Words>(at + 2), load<Words>(at + 1), Words(own)};
  } else {
    if constexpr (kIsWidest) {
      Words both = shuffled<by_tile<K>>(Words(own), Words(before));
      pin(both);
      own = Bytes(both);
    }
    const Words last = Words(shuffled<window<K, 0>>(own, before));
    const Words first = 6 * K + kL > 32 ? Words(shuffled<window<K, 1>>(own, before)) >> (6 * K - 8) : last >> 6 * K;
    return {first, last >> 4 * K, last >> 2 * K, last};
  }
}

// Gives the 16 outputs of a strip. The matrix has bytes up to `end`, and its states have at most kL bits.
template <int K, int kL, bool kVnni>
void multiply_strip(const Spec& spec, const uint8_t* strip, const uint8_t* end, const Framed* x, float* y) {
  const uint32_t multiplier = uint32_t(spec.index_hash), mask = (1u << spec.L) - 1;
  Words zero = {};
  pin(zero);  // or else the compiler clears the sums with a string instruction, which stalls the stream of weights
  Floats totals[16];
#pragma GCC unroll 16
  for (Floats& each : totals) each = Floats(zero);
  float offset = 0;
  for (int64_t first = 0; first < spec.across; first += kGroups, ++x) {
    Words sums[16];
#pragma GCC unroll 16
    for (Words& sum : sums) sum = zero;
    for (int64_t group = 0; group < std::min<int64_t>(kGroups, spec.across - first); ++group) {
      const uint8_t* words = strip + (first + group) * 128 * K;
      uint8_t spare[128 * K + 4 * kLanes];
      if (end - words < int(sizeof spare)) {  // the last load would pass the end
        std::memset(spare + 128 * K, 0, 4 * kLanes);
        words = static_cast<uint8_t*>(std::memcpy(spare, words, 128 * K));
      }
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        const uint8_t* tiles[kQuads];
        for (int q = 0; q < kQuads; ++q) tiles[q] = words + (in_halves(K) ? 0 : part * kQuads + q) * 4 * K;
        const auto eighth = [&](int e) QKIT_LAMBDA {
          constexpr bool kAsStored = kIsWidest || K == 4 || in_halves(K);
          return kAsStored ? load<Bytes>(tiles[0] + 16 * K * e) : Bytes(joined(tiles, 16 * K * e));
        };
        const int64_t at = 32 * group + part * kLanes;
        const Shorts ratios[] = {load<Shorts>(x->ratios + at), load<Shorts>(x->ratios + at + 16)};
        const Words sizes[] = {load<Words>(x->sizes + at), load<Words>(x->sizes + at + 16)};
        Bytes before = eighth(7);
#pragma GCC unroll 8
        for (int e = 0; e < 8; ++e) {
          if (const int done = (8 * part + e) * 16 * K / kParts; done % 64 < 16 * K / kParts)
            __builtin_prefetch((const void*)(uintptr_t(words) + kAhead + done));
          const Bytes own = eighth(e);
          const auto states = states_of<K, kL>(tiles[0] + 16 * K * e, part, own, before);
#pragma GCC unroll 4
          for (int s = 0; s < 4; ++s) {
            const Shorts hash = Shorts((states[s] & mask) * multiplier);
            add_products<kVnni>(sums[s / 2 * 8 + e], weighed(hash, ratios[s % 2]), sizes[s % 2]);
          }
          before = own;
        }
        if constexpr (!kIsWidest) asm("" : "+m"(sums));  // they cannot all stay in registers
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) totals[i] += __builtin_convertvector(Ints(sums[i]), Floats) * x->scale;
    offset += x->offset;
  }
  for (int i = 0; i < 16; ++i) y[i] = total(totals[i]) + offset;
}

}  // namespace qkit::wide
