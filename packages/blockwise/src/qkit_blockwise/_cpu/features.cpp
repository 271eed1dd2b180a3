// What the processor and the operating system offer.
#include "api.h"
#if defined(__linux__)
#include <sys/mman.h>
#endif

// The best build that runs here. 0: portable, 1: AVX2, 2: AVX-512. Every processor with AVX2 and FMA has F16C.
QKIT_API int64_t qkit_cpu_level() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return avx2 + (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

// Asks for huge pages under a fresh result: faulting in 4 KB pages takes several times as long as decoding into them.
QKIT_API void qkit_prefer_huge_pages(ParallelFor, uintptr_t start, uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = (start + kPage - 1) & -kPage, end = (start + bytes) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}
