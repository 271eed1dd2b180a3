// The widest vectors of the instruction set that this file is compiled for. QKIT_LANES asks for another width.
#pragma once
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define QKIT_LAMBDA __attribute__((always_inline))
#define QKIT_INLINE QKIT_LAMBDA inline

namespace qkit::wide {

#if defined(QKIT_LANES)
constexpr int kLanes = QKIT_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
QKIT_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
QKIT_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// As `load` and `store`, but only for the first `count` floats, if those are fewer than a vector.
QKIT_INLINE Floats load_up_to(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Floats value = {};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

QKIT_INLINE void store_up_to(float* to, int64_t count, Floats value) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

template <int (*kSource)(int), class V, int... kLane>
QKIT_INLINE V shuffled(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kSource(kLane)...});
#endif
}

// Lane i is lane `kSource(i)` of a and b side by side.
template <int (*kSource)(int), class V>
QKIT_INLINE V shuffled(V a, V b) {
  return shuffled<kSource>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

template <int kSpan>
constexpr int across(int lane) {
  return lane ^ kSpan;
}

template <int kParity>
constexpr int every_other(int lane) {
  return 2 * lane + kParity;
}

// Joins all lanes with `join`.
template <int kSpan = kLanes / 2, class Join>
QKIT_INLINE float reduced(Floats x, Join join) {
  x = join(x, shuffled<across<kSpan>>(x, x));
  if constexpr (kSpan > 1) return reduced<kSpan / 2>(x, join);
  return x[0];
}

QKIT_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
QKIT_INLINE float total(Floats x) {
  return reduced(x, [](Floats a, Floats b) { return a + b; });
}

// Adding this to a float below 2^22 rounds it, and leaves the integer in the low bits.
constexpr float kRounder = 3 << 22;

// Calls `f` with a count from 1 to kMost as a compile-time constant.
template <int kMost, class F>
QKIT_INLINE void with_count(int64_t count, F f) {
  if constexpr (kMost > 1)
    if (count < kMost) return with_count<kMost - 1>(count, f);
  f(std::integral_constant<int, kMost>{});
}

}  // namespace qkit::wide
