// The plain C interface that `_runtime/native.py` loads. Python checks every shape and allocates every result.
// A kernel takes a ParallelFor first, and then only pointers and 64-bit integers.
#pragma once
#include <algorithm>
#include <cstdint>

#define QKIT_API extern "C" __attribute__((visibility("default")))

// The signature of torch's exported `torch_parallel_for`, which lends us its threads.
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);

// Calls `task(i)` for each i below `count`. A thread takes at least `grain` of them.
template <class F>
void for_each_task(ParallelFor run, int64_t count, int64_t grain, F task) {
  const auto range = [](int64_t begin, int64_t end, void* f) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<F*>(f))(i);
  };
  if (count <= grain)
    range(0, count, &task);
  else
    run(0, count, grain, range, &task);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
