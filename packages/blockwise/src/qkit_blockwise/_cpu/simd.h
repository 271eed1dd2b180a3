// All that depends on the instruction set. Other loops are plain C++, written so that the compiler vectorises them.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace qkit {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}
inline uint32_t bits_of(float x) { return load<uint32_t>(&x); }
inline float float_of(uint32_t bits) { return load<float>(&bits); }
inline Floats splat(float x) { return x - Floats{}; }

inline Floats plus_products(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return sum + a * b;
#endif
}

// Each lane gains the products of two neighbours.
inline Words plus_products(Words sum, Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return sum + Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sum + Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  const Words products = Words(a * b);  // those of 8-bit values fit in 16 bits
  return sum + Words(Ints(products << 16) >> 16) + Words(Ints(products) >> 16);
#endif
}

#if defined(__AVX512F__)
// VNNI: each lane gains four products of signed and unsigned bytes. As assembly, it keeps the rest of this build from
// needing the extension.
inline Words plus_products(Words sum, Bytes a, Bytes unsigned_b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_b), "v"(a));
  return sum;
}

// The gather instruction is fast on the processors that have AMX. Microcode makes it slow on AMD's and on older ones.
inline const bool kFastGather = [] {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 1);
}();

inline Floats hardware_gather(const void* table, __m512i index) {
  __mmask16 all = 0xFFFF;
  asm volatile("" : "+k"(all));  // or GCC drops the zeros, and each gather depends on the one before
  return _mm512_mask_i32gather_ps(_mm512_setzero_ps(), all, index, table, 4);
}
#endif

template <class Vector>
inline auto total(Vector v) {
  using Lane = decltype(+v[0]);
  typedef Lane Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  store(parts, v);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

inline Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

inline int32_t greatest(Ints v) {
  using Four = int32_t __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  store(parts, v);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] = parts[0] > parts[i] ? parts[0] : parts[i];
  return std::max(std::max(parts[0][0], parts[0][1]), std::max(parts[0][2], parts[0][3]));
}

// Lane i is the four bytes at `address(i)`, by ordinary loads.
template <class F>
inline Floats gather(F address) {
  const auto at = [&](int i) { return load<float>(address(i)); };
#if defined(__AVX2__)
  const auto pair = [&](int i) { return _mm256_blend_ps(_mm256_set1_ps(at(i)), _mm256_set1_ps(at(i + 1)), 0xAA); };
  const auto four = [&](int i) { return _mm256_blend_ps(pair(i), pair(i + 2), 0xCC); };
  const auto eight = [&](int i) { return _mm256_blend_ps(four(i), four(i + 4), 0xF0); };
#endif
#if defined(__AVX512F__)
  return Floats(_mm512_insertf64x4(_mm512_castpd256_pd512(__m256d(eight(0))), __m256d(eight(8)), 1));
#elif defined(__AVX2__)
  return eight(0);
#else
  return Floats{at(0), at(1), at(2), at(3)};
#endif
}

// The entries of a table of 256 for the next kLanes codes.
inline Floats look_up(const float* table, const uint8_t* codes) {
#if defined(__AVX512F__)
  const __m512i code = _mm512_cvtepu8_epi32(load<__m128i>(codes));
  if (kFastGather) return hardware_gather(table, code);
  const auto part = [&](int i) {  // the table is only 16 vectors
    return _mm512_permutex2var_ps(load<__m512>(table + 32 * i), code, load<__m512>(table + 32 * i + 16));
  };
  const auto pick = [&](int bit, __m512 clear, __m512 set) {
    return _mm512_mask_blend_ps(_mm512_test_epi32_mask(code, _mm512_set1_epi32(bit)), clear, set);
  };
  const auto half = [&](int i) { return pick(64, pick(32, part(i), part(i + 1)), pick(32, part(i + 2), part(i + 3))); };
  return pick(128, half(0), half(4));
#else
  return gather([&](int i) { return table + codes[i]; });
#endif
}

// How many of 15 ascending midpoints lie below each lane.
class Bisection {
  float levels_[4][16] = {};  // the midpoints that each step chooses from

  Floats choose(int level, Ints position) const {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps(__m512i(position), load<__m512>(levels_[level]));
#elif defined(__AVX2__)
    const __m256 choices = load<__m256>(levels_[level]);
    return level < 3 ? _mm256_permutevar_ps(choices, __m256i(position))
                     : _mm256_permutevar8x32_ps(choices, __m256i(position));
#else
    return gather([&](int i) { return levels_[level] + position[i]; });
#endif
  }

 public:
  explicit Bisection(const float* midpoints) {
    for (int level = 0; level < 4; ++level)
      for (int i = 0; i < 16; ++i) levels_[level][i] = midpoints[(2 * (i % (1 << level)) + 1) * (8 >> level) - 1];
  }
  Ints operator()(Floats u) const {
    Ints position = -(u > load<Floats>(levels_[0]));
    for (int level = 1; level < 4; ++level) position = position + position - (u > choose(level, position));
    return position;
  }
};

// Stores the third byte of each lane.
inline void store_third_bytes(uint8_t* to, Words v) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtepi32_epi8(__m512i(v >> 16)));
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0E0A0602));
  store(to, _mm256_extract_epi32(bytes, 0)), store(to + 4, _mm256_extract_epi32(bytes, 4));
#else
  for (int i = 0; i < kLanes; ++i) to[i] = v[i] >> 16;
#endif
}

// 4-bit codes are decoded in runs of 32, the smallest block: 16 bytes with one scale.
constexpr int kRun = 32, kRunVectors = kRun / kLanes;

// Looks a run up in a table of 16 floats.
#if defined(__AVX512F__)
class Nibbles {
  __m512 table_;
  __m512i shifts_;

 public:
  Nibbles(const float* table, bool low_first) : table_(load<__m512>(table)) {
    shifts_ = __m512i(Ints{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28} ^ (low_first ? 0 : 4));
  }
  void decode(const uint8_t* bytes, Floats* out) const {
    for (int i = 0; i < 2; ++i) {
      const __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int32_t>(bytes + 8 * i)), 0xFF00,
                                                   load<int32_t>(bytes + 8 * i + 4));
      out[i] = _mm512_permutexvar_ps(_mm512_srlv_epi32(words, shifts_), table_);
    }
  }
};
#elif defined(__AVX2__)
// `pshufb` looks up 32 bytes at once, so each of a float's four bytes has a table of its own.
class Nibbles {
  __m256i planes_[4];
  bool low_first_;

 public:
  Nibbles(const float* table, bool low_first) : low_first_(low_first) {
    uint8_t planes[4][32];
    for (int i = 0; i < 128; ++i) planes[i / 32][i % 32] = bits_of(table[i % 16]) >> (i / 32 * 8);
    std::memcpy(planes_, planes, sizeof planes);
  }
  void decode(const uint8_t* bytes, Floats* out) const {
    // One byte to each 16-bit lane, placed so that the unpacking below leaves the values in their order.
    const __m256i places = _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                                            2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    const __m256i wide = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(bytes)), places);
    const __m256i codes = low_first_ ? (wide | _mm256_slli_epi16(wide, 4)) & _mm256_set1_epi8(15)
                                     : _mm256_srli_epi16(wide | _mm256_slli_epi16(wide, 12), 4);
    __m256i b[4];
    for (int i = 0; i < 4; ++i) b[i] = _mm256_shuffle_epi8(planes_[i], codes);
    const __m256i low[] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    const __m256i high[] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    for (int i = 0; i < 2; ++i) {
      out[2 * i] = Floats(_mm256_unpacklo_epi16(low[i], high[i]));
      out[2 * i + 1] = Floats(_mm256_unpackhi_epi16(low[i], high[i]));
    }
  }
};
#else
class Nibbles {
  float pairs_[256][2];

 public:
  Nibbles(const float* table, bool low_first) {
    for (int i = 0; i < 256; ++i) pairs_[i][low_first] = table[i >> 4], pairs_[i][!low_first] = table[i & 15];
  }
  void decode(const uint8_t* bytes, Floats* out) const {
    using Pairs = uint64_t __attribute__((vector_size(16)));
    for (int i = 0; i < kRunVectors; ++i)
      out[i] = Floats(Pairs{load<uint64_t>(pairs_[bytes[2 * i]]), load<uint64_t>(pairs_[bytes[2 * i + 1]])});
  }
};
#endif

// Both convert as many float16 values as the hardware can, and return how many.
inline int widen_halves([[maybe_unused]] const uint16_t* from, [[maybe_unused]] int n, [[maybe_unused]] float* to) {
  int i = 0;
#if defined(__AVX512F__)
  for (; i + 16 <= n; i += 16) store(to + i, _mm512_cvtph_ps(load<__m256i>(from + i)));
#elif defined(__AVX2__)
  for (; i + 8 <= n; i += 8) store(to + i, _mm256_cvtph_ps(load<__m128i>(from + i)));
#endif
  return i;
}
inline int narrow_halves([[maybe_unused]] const float* from, [[maybe_unused]] int n, [[maybe_unused]] uint16_t* to) {
  int i = 0;
#if defined(__AVX2__)
  for (; i + 8 <= n; i += 8) store(to + i, _mm256_cvtps_ph(load<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
#endif
  return i;
}

}  // namespace qkit
