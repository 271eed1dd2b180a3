// Hopper's instructions for tall.cu and bytesum/many_rows.cu.

__device__ __forceinline__ void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// By the copy engine. The barrier counts the bytes as they arrive.
__device__ __forceinline__ void copy_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// d[64 x TOKENS] += a[64 x 16] b[16 x TOKENS], in float16. b is rows of 128 bytes from a 1024-byte boundary, with
// 16-byte piece i of row r at i ^ r % 8. The launcher writes out WGMMA and the operands SUMS, since asm has no loops.
__device__ __forceinline__ void wgmma(float (&d)[TOKENS / 2], const u32 (&a)[4], u32 b) {
  asm volatile(WGMMA : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(0x4000004000010000ull | b >> 4));
}
