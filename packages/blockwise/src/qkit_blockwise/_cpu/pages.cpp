// What the operating system offers.
#include "../_runtime/native.h"
#if defined(__linux__)
#include <sys/mman.h>
#endif

// Asks for huge pages under a fresh result: faulting in 4 KB pages takes several times as long as decoding into them.
QKIT_API void qkit_prefer_huge_pages(ParallelFor, uintptr_t start, uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = (start + kPage - 1) & -kPage, end = (start + bytes) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}
