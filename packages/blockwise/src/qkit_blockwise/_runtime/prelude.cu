// Types and helpers that come before every kernel. They need no header, so users need no CUDA toolkit.

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
#define DEVICE __device__ __forceinline__
struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};
using f32 = float;
#define kInfinity __int_as_float(0x7F800000)

extern __shared__ __align__(1024) unsigned char shared_memory[];

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

DEVICE float widen(f32 x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

template <class T>
DEVICE T narrow(float x) {
  T y;
  if constexpr (same_type<T, f16>)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  else if constexpr (same_type<T, bf16>)
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  else
    y = x;
  return y;
}

// Two at a time: a lone conversion to bfloat16 runs on a slow pipe.
template <class T>
DEVICE u32 pair_of(float low, float high) {
  u32 pair;
  if constexpr (same_type<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// 16 bytes to shared memory, in the background.
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
               "l"(from), "r"(int(wanted))
               : "memory");
}

// c[0 ... 3] += a b, for 16 x 16 and 16 x 8 fragments of type T.
template <class T>
DEVICE void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
#define QKIT_MMA(type)                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same_type<T, f16>)
    QKIT_MMA("f16");
  else
    QKIT_MMA("bf16");
}

// Programmatic dependent launch (Hopper): a kernel may start while the one before it still runs, and must call
// `wait_for_earlier_kernels` before it touches memory that one may write.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the compiler from moving a use of the register across the asm statements on either side.
DEVICE void pin(float& v) { asm volatile("" : "+f"(v)::"memory"); }
DEVICE void pin(u32& v) { asm volatile("" : "+r"(v)::"memory"); }
template <typename T, int N>
DEVICE void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// Of these, the two that wait are for Hopper and later. Addresses in shared memory are 32-bit offsets.
DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
