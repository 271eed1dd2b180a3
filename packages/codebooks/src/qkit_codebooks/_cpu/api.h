// The plain C interface that `_runtime/native.py` loads. Python checks every shape and allocates every buffer.
// A kernel takes a ParallelFor first, and then only pointers and 64-bit integers.
// Each instruction set is a shared library of its own, so no inline function can leak from one into another.
#pragma once
#include <cstdint>

#if defined(_WIN32)
#define QKIT_API extern "C" __declspec(dllexport)
#else
#define QKIT_API extern "C" __attribute__((visibility("default")))
#endif

// torch's exported `torch_parallel_for`: the work runs on torch's threads, and we link to no runtime.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

template <class F>
void parallel(ParallelFor run, int64_t count, int64_t grain, F body) {
  if (count <= grain) return body(int64_t{0}, count);
  run(0, count, grain, [](int64_t begin, int64_t end, void* f) { (*static_cast<F*>(f))(begin, end); }, &body);
}
