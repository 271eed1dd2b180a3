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

// d[64 x N] += a[64 x 32 bytes] b[32 bytes x N]. b is N rows of 128 bytes from a 1024-byte boundary, with 16-byte
// piece i of row r at i ^ r % 8. The launcher writes out WGMMA and the operands SUMS, since asm has no loops.
template <class Sums>
__device__ __forceinline__ void wgmma_described(Sums& d, const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
constexpr u64 DESCRIPTION = 0x4000004000010000ull;  // of such a b, but for its address in units of 16 bytes
template <class Sums>
__device__ __forceinline__ void wgmma(Sums& d, const u32 (&a)[4], u32 b) {
  wgmma_described(d, a, DESCRIPTION | b >> 4);
}
