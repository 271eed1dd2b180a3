// The few vector operations the kernels need, for the instruction set this file is compiled for.
#pragma once
#include <algorithm>
#include <cstdint>
#if defined(QKIT_AVX512) || defined(QKIT_AVX2)
#include <immintrin.h>
#endif

namespace qkit {

// N floats in plain C++: the portable vector, and at N = 1 the path for trellises too narrow for one.
template <int N>
struct Plain {
  static constexpr int width = N;
  float v[N];
  template <class F>
  static Plain each(F f) {
    Plain r;
    for (int i = 0; i < N; ++i) r.v[i] = f(i);
    return r;
  }
  static Plain load(const float* p) {
    return each([&](int i) { return p[i]; });
  }
  static Plain all(float x) {
    return each([&](int) { return x; });
  }
  // Lane i takes p[i >> shift]. May read `width` floats.
  static Plain stretch(const float* p, int shift) {
    return each([&](int i) { return p[i >> shift]; });
  }
  void store(float* p) const {
    for (int i = 0; i < N; ++i) p[i] = v[i];
  }
  Plain operator+(Plain b) const {
    return each([&](int i) { return v[i] + b.v[i]; });
  }
  Plain operator-(Plain b) const {
    return each([&](int i) { return v[i] - b.v[i]; });
  }
  Plain plus_product(Plain a, Plain b) const {
    return each([&](int i) { return v[i] + a.v[i] * b.v[i]; });
  }
  Plain least(Plain b) const {
    return each([&](int i) { return v[i] < b.v[i] ? v[i] : b.v[i]; });
  }
  Plain if_less(Plain b, Plain yes, Plain no) const {
    return each([&](int i) { return v[i] < b.v[i] ? yes.v[i] : no.v[i]; });
  }
};

#if defined(QKIT_AVX512)
struct Vec {
  static constexpr int width = 16;
  __m512 v;
  static Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
  static Vec all(float x) { return {_mm512_set1_ps(x)}; }
  static Vec stretch(const float* p, int shift) {
    const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return {_mm512_permutexvar_ps(_mm512_srlv_epi32(lane, _mm512_set1_epi32(shift)), _mm512_loadu_ps(p))};
  }
  void store(float* p) const { _mm512_storeu_ps(p, v); }
  Vec operator+(Vec b) const { return {_mm512_add_ps(v, b.v)}; }
  Vec operator-(Vec b) const { return {_mm512_sub_ps(v, b.v)}; }
  Vec plus_product(Vec a, Vec b) const { return {_mm512_fmadd_ps(a.v, b.v, v)}; }
  Vec least(Vec b) const { return {_mm512_min_ps(v, b.v)}; }
  Vec if_less(Vec b, Vec yes, Vec no) const {
    return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(v, b.v, _CMP_LT_OQ), no.v, yes.v)};
  }
};
#elif defined(QKIT_AVX2)
struct Vec {
  static constexpr int width = 8;
  __m256 v;
  static Vec load(const float* p) { return {_mm256_loadu_ps(p)}; }
  static Vec all(float x) { return {_mm256_set1_ps(x)}; }
  static Vec stretch(const float* p, int shift) {
    const __m256i lane = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return {_mm256_permutevar8x32_ps(_mm256_loadu_ps(p), _mm256_srlv_epi32(lane, _mm256_set1_epi32(shift)))};
  }
  void store(float* p) const { _mm256_storeu_ps(p, v); }
  Vec operator+(Vec b) const { return {_mm256_add_ps(v, b.v)}; }
  Vec operator-(Vec b) const { return {_mm256_sub_ps(v, b.v)}; }
  Vec plus_product(Vec a, Vec b) const { return {_mm256_fmadd_ps(a.v, b.v, v)}; }
  Vec least(Vec b) const { return {_mm256_min_ps(v, b.v)}; }
  Vec if_less(Vec b, Vec yes, Vec no) const {
    return {_mm256_blendv_ps(no.v, yes.v, _mm256_cmp_ps(v, b.v, _CMP_LT_OQ))};
  }
};
#else
using Vec = Plain<4>;
#endif

// Eight floats: a row's share of four lanes of the kernel layout. `pairs` reads them from a table with scalar loads,
// since microcode makes the gather instruction several times slower on many processors.
#if defined(QKIT_AVX512) || defined(QKIT_AVX2)
struct Eight {
  __m256 v;
  static Eight load(const float* p) { return {_mm256_loadu_ps(p)}; }
  static Eight pairs(const float* table, const uint16_t* index) {
    const auto at = [&](int i) { return _mm256_broadcast_sd(reinterpret_cast<const double*>(table) + index[i]); };
    return {_mm256_castpd_ps(_mm256_blend_pd(_mm256_blend_pd(at(0), at(1), 2), _mm256_blend_pd(at(2), at(3), 8), 12))};
  }
  void store(float* p) const { _mm256_storeu_ps(p, v); }
  Eight plus_product(Eight a, Eight b) const { return {_mm256_fmadd_ps(a.v, b.v, v)}; }
};
#else
struct Eight : Plain<8> {
  Eight(Plain<8> values) : Plain<8>(values) {}
  static Eight pairs(const float* table, const uint16_t* index) {
    return each([&](int i) { return table[2 * index[i / 2] + i % 2]; });
  }
};
#endif

}  // namespace qkit
