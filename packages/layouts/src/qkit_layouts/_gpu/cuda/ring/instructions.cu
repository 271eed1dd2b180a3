// Instructions, one function each. Addresses in shared memory are 32-bit offsets.

constexpr u32 WARP = 0xFFFFFFFF;

DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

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

// Pairs of 16-bit numbers, by default bf16. None of these flushes subnormals.
template <class T>
DEVICE u32 multiply(u32 a, u32 b) {
  if constexpr (same_type<T, f16>)
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
#endif
  return a;
}
DEVICE u32 infinity_to_nan(u32 a) {
  asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(a) : "r"(0));
  return a;
}
DEVICE u32 larger_halves(u32 a, u32 b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 twice(u32 a, int half) {
  if (half)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(a));
  else
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(a));
  return a;
}

// Before Hopper a thread cannot block on a barrier. It naps between looks, which leaves the scheduler to the others.
DEVICE void wait_for_phase(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  barrier_wait(barrier, parity);
#else
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @p bra DONE; nanosleep.u32 20; bra "
      "AGAIN; DONE:}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#endif
}
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// Lets wgmma see what ordinary instructions have written to shared memory.
DEVICE void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// If `wanted`, copies 16 bytes in the background; or, if they are not `real`, reads nothing and writes zeros.
// With the predicates in here, the compiler does not compute each address anew under them.
DEVICE void copy(u32 to, const uint4* from, bool wanted, bool real) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.u32 p, %2, 0; setp.eq.u32 q, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, "
      "q;}" ::"r"(to),
      "l"(from), "r"(u32(wanted)), "r"(u32(real))
      : "memory");
}
// The same for bytes that are read only once, and so should not push others out of L2.
DEVICE void copy_once(u32 to, const uint4* from, bool wanted) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3;}" ::"r"(to),
      "l"(from), "r"(u32(wanted)), "l"(policy)
      : "memory");
}
// The same for a row that is read a little at a time, so that memory still gives whole lines.
DEVICE void copy_line(u32 to, const uint4* from, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(to),
               "l"(from), "r"(u32(wanted))
               : "memory");
}
// As `copy`, for four bytes.
DEVICE void copy_word(u32 to, const float* from, bool wanted, bool real) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.u32 p, %2, 0; setp.eq.u32 q, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 4, "
      "q;}" ::"r"(to),
      "l"(from), "r"(u32(wanted)), "r"(u32(real))
      : "memory");
}
DEVICE void prefetch(const uint4* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// The right operand of a wgmma: rows of 128 bytes from a 1024-byte boundary, with 16-byte piece i of row r at i ^ r % 8.
DEVICE u64 describe(u32 address) { return u64(0x40000040) << 32 | 0x10000 | address >> 4; }

// sums[64 × N] += left[64 × 16] · right[16 × N]. plans.py writes one out for each N, since asm has no loops.
template <int N>
DEVICE void wgmma(float (&sums)[N / 2], const u32 (&left)[4], u64 right);
WGMMA_FOR_EACH_WIDTH
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The right operands of two steps. Lane i names piece i / 8 of row i % 8.
DEVICE void load_right(u32 (&right)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(right[0]), "=r"(right[1]), "=r"(right[2]), "=r"(right[3])
               : "r"(address)
               : "memory");
}

// threadIdx.x, read afresh, so that what is derived from it is not hoisted into registers for the whole kernel.
DEVICE int thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % 1024;
}

// The same value, in a form that the assembler must keep in a register: it would sooner compute it again in each turn.
DEVICE u32 settled(u32 v) { return __shfl_sync(WARP, v, threadIdx.x % 32); }
