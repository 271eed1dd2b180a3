// Hopper's instructions, one function each. Addresses in shared memory are 32-bit offsets.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
#define DEVICE __device__ __forceinline__
constexpr u32 WARP = 0xFFFFFFFF;

struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };
using f32 = float;

DEVICE float widen(float v) { return v; }
DEVICE float widen(bf16 v) { return __uint_as_float(u32(v.bits) << 16); }
DEVICE float widen(f16 v) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(v.bits));
  return wide;
}
DEVICE void narrow(float& out, float v) { out = v; }
DEVICE void narrow(bf16& out, float v) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(v)); }
DEVICE void narrow(f16& out, float v) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(v)); }

// Unlike fminf and fmaxf, these keep a NaN.
DEVICE float at_most(float v, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
  return v;
}
DEVICE float at_least(float v, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
  return v;
}
DEVICE float sigmoid(float v) {
  v *= -1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// Pairs of bf16. Neither flushes subnormals.
DEVICE u32 multiply(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 infinity_to_nan(u32 a) {
  asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(a) : "r"(0));
  return a;
}
DEVICE u32 max_halves(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 twice(u32 a, int half) {
  if (half) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(a));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(a));
  return a;
}

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(barrier), "r"(parity) : "memory");
}
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Copies 16 bytes in the background; or, if not `real`, reads nothing and writes zeros.
DEVICE void copy(u32 to, const uint4* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// The right operand of a wgmma: rows of 128 bytes from a 1024-byte boundary, with 16-byte piece i of row r at i ^ r % 8.
DEVICE u64 describe(u32 address) { return u64(0x40000040) << 32 | 0x10000 | address >> 4; }

// sums[64 × N] += left[64 × 16] · right[16 × N]. cuda_matmul.py writes one out for each N, since asm has no loops.
template <int N>
DEVICE void wgmma(float (&sums)[N / 2], const u32 (&left)[4], u64 right);
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of the register across the asm statements on either side.
DEVICE void pin(float& v) { asm volatile("" : "+f"(v)::"memory"); }
DEVICE void pin(u32& v) { asm volatile("" : "+r"(v)::"memory"); }
template <typename T, int N>
DEVICE void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// threadIdx.x, read afresh, so that what is derived from it is not hoisted into registers for the whole kernel.
DEVICE int thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % 1024;
}
