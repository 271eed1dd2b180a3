// The instructions that these kernels need, one function each. Addresses in shared memory are 32-bit offsets.

DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Unlike __byte_perm, a selector of 8 or more gives that byte's sign, eight times.
DEVICE u32 pick_bytes(u32 a, u32 b, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors));
  return a;
}

// (a & kept) ^ flipped, which the compiler would do in two instructions.
DEVICE u32 masked(u32 a, u32 kept, u32 flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(a) : "r"(kept), "r"(flipped));
  return a;
}

// Of unsigned bytes with signed ones.
DEVICE int dot(u32 a, u32 b, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
  return sum;
}
DEVICE void mma_bytes(u32* c, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// On pairs of float16, subnormals included.
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The right operands of two steps of mma. Lane i names piece i / 8 of row i % 8.
DEVICE void load_right(u32 (&right)[4], u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(right[0]), "=r"(right[1]), "=r"(right[2]), "=r"(right[3])
               : "r"(from)
               : "memory");
}

// N words that are read once. Being volatile, the loads stay as far ahead of their use as they were written.
template <int N>
DEVICE void load_words(u32* to, const u32* from) {
#pragma unroll
  for (int i = 0; i < N; i += N % 4 == 0 ? 4 : N % 2 == 0 ? 2 : 1)
    if constexpr (N % 4 == 0)
      asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to[i]), "=r"(to[i + 1]), "=r"(to[i + 2]), "=r"(to[i + 3])
                   : "l"(from + i));
    else if constexpr (N % 2 == 0)
      asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(to[i]), "=r"(to[i + 1]) : "l"(from + i));
    else
      asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(to[i]) : "l"(from + i));
}

// For `copy_async`.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Into L2, which is safe while an earlier kernel may still write there. It pays only where kernels overlap.
DEVICE void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// For cards with clusters.
DEVICE void cluster_arrive_unordered() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
template <class T>
DEVICE T* in_block(int rank, T* shared) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

// For Hopper alone.
DEVICE bool elected() {  // in one lane of a whole warp
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
