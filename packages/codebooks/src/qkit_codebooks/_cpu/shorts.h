// Arithmetic on 16-bit lanes, which has an instruction of its own in each instruction set.
#pragma once
#include "../_runtime/vectors.h"

#if defined(QKIT_LANES)
#elif defined(__AVX512BW__)
#include <immintrin.h>
#define QKIT_X86(name, a, b) _mm512_##name(__m512i(a), __m512i(b))
#elif defined(__AVX2__)
#include <immintrin.h>
#define QKIT_X86(name, a, b) _mm256_##name(__m256i(a), __m256i(b))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define QKIT_NEON
#endif

namespace qkit::wide {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedShorts = int16_t __attribute__((vector_size(4 * kLanes)));

// The low 16 bits, in every lane.
QKIT_INLINE Shorts repeated(int64_t value) { return Shorts{} + uint16_t(value); }

// Keeps a sum in its register and its terms in order. The compiler would otherwise spill them all.
QKIT_INLINE void pin([[maybe_unused]] Words& sum) {
#if defined(QKIT_X86)
  asm("" : "+v"(sum));
#elif defined(QKIT_NEON)
  asm("" : "+w"(sum));
#endif
}

QKIT_INLINE Shorts high_product(Shorts a, Shorts b) {
#if defined(QKIT_X86)
  return Shorts(QKIT_X86(mulhi_epu16, a, b));
#elif defined(QKIT_NEON)
  const uint16x8_t x = uint16x8_t(a), y = uint16x8_t(b);
  return Shorts(vuzp2q_u16(uint16x8_t(vmull_u16(vget_low_u16(x), vget_low_u16(y))), uint16x8_t(vmull_high_u16(x, y))));
#else
  Shorts high;
  for (int i = 0; i < 2 * kLanes; ++i) high[i] = uint16_t(uint32_t{a[i]} * b[i] >> 16);
  return high;
#endif
}

// Each lane's two bytes times two signed bytes, summed. The magnitudes of those may add up to 128.
QKIT_INLINE Shorts weighed(Shorts bytes, Shorts factors) {
#if defined(QKIT_X86)
  return Shorts(QKIT_X86(maddubs_epi16, bytes, factors));
#else
  // A whole lane is its low byte plus 256 times the high one, and the second factor makes up for that.
  const Shorts low = Shorts(SignedShorts(factors << 8) >> 8), high = Shorts(SignedShorts(factors) >> 8);
  return bytes * low + (bytes >> 8) * (high - (factors << 8));
#endif
}

// Adds the products of each word's two signed halves, modulo 2^32.
template <bool kVnni>
QKIT_INLINE void add_products(Words& sum, Shorts a, Words b) {
#if defined(QKIT_X86)
  if constexpr (kVnni)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // the rest of this build must run without it
  else
    sum += Words(QKIT_X86(madd_epi16, a, b));
#elif defined(QKIT_NEON)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  sum += Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  sum += Words(Ints(Words(a) << 16) >> 16) * Words(Ints(b << 16) >> 16) + Words(Ints(a) >> 16) * Words(Ints(b) >> 16);
#endif
  pin(sum);
}

// Sixteen bytes from each of the places, side by side.
QKIT_INLINE Shorts joined(const uint8_t* const (&places)[kLanes / 4], int offset) {
#if defined(QKIT_X86)
  const auto part = [&](int i) { return load<__m128i>(places[i] + offset); };
#if defined(__AVX512BW__)
  const __m512i two = _mm512_inserti32x4(_mm512_castsi128_si512(part(0)), part(1), 1);
  return Shorts(_mm512_inserti32x4(_mm512_inserti32x4(two, part(2), 2), part(3), 3));
#else
  return Shorts(_mm256_inserti128_si256(_mm256_castsi128_si256(part(0)), part(1), 1));
#endif
#else
  uint8_t bytes[4 * kLanes];
  for (int i = 0; i < kLanes / 4; ++i) std::memcpy(bytes + 16 * i, places[i] + offset, 16);
  return load<Shorts>(bytes);
#endif
}

// For `shuffled`, on lanes of which kPart fill 16 bytes: within those, runs of kRun from a half of a and of b take turns.
template <int kPart, int kRun, int kHalf>
constexpr int in_turns(int lane) {
  const int within = lane % kPart, source = kHalf * kPart / 2 + within / (2 * kRun) * kRun + within % kRun;
  return lane - within + source + within / kRun % 2 * (kLanes / 4 * kPart);
}

}  // namespace qkit::wide
