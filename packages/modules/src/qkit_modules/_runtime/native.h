// The plain C interface that native.py loads. Python checks every shape and allocates every buffer.
// A kernel takes a ParallelFor first, and then only pointers and 64-bit integers.
// Each instruction set is a shared library of its own, so no inline function can leak from one into another.
#pragma once
#include <algorithm>
#include <cstdint>

#if defined(_WIN32)
#define QKIT_API extern "C" __declspec(dllexport)
#else
#define QKIT_API extern "C" __attribute__((visibility("default")))
#endif

// torch's exported `torch_parallel_for`: the work runs on torch's threads, and we link to no runtime.
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);

// Calls `body(begin, end)` on ranges that add up to `count`. A thread takes at least `grain` of it.
template <class F>
void parallel(ParallelFor run, int64_t count, int64_t grain, F body) {
  if (count <= grain) return body(int64_t{0}, count);
  run(0, count, grain, [](int64_t begin, int64_t end, void* f) { (*static_cast<F*>(f))(begin, end); }, &body);
}

template <class F>
void for_each_task(ParallelFor run, int64_t count, int64_t grain, F task) {
  parallel(run, count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(i);
  });
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
