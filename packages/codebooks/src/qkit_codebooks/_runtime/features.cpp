// Which build this processor can run. Only the portable library is asked.
#include "native.h"

// 0: portable, 1: AVX2, 2: AVX-512. The builtin also checks that the operating system saves the wide registers.
// Every processor with AVX2 and FMA has F16C.
QKIT_API int64_t qkit_cpu_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") ? 2 : 1;
#else
  return 0;
#endif
}
