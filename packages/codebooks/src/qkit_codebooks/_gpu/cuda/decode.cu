// Writes the padded dense matrix, for a library matmul at large batches. Follows fragments.cu.
// Defined by the launcher: WARPS.

// A warp turns its fragments into rows through shared memory; 80 bytes a row keep the stores free of conflicts.
constexpr int ROW_WORDS = 20;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    decode(const LaneBits* __restrict__ trellis, const Entry* __restrict__ tlut, Half* __restrict__ out, i64 down,
           i64 across) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  u32* stage = reinterpret_cast<u32*>(shared_memory + TABLE_BYTES) + warp * 32 * ROW_WORDS;
  const u32 groups = down * across, stride = gridDim.x * WARPS;
  u32 group = blockIdx.x * WARPS + warp;
  LaneBits coming = trellis[i64(min(group, groups - 1)) * 32 + lane];
  fill_table<32 * WARPS>(tlut);
  __syncthreads();
  for (; group < groups; group += stride) {
    const LaneBits bits = coming;
    coming = trellis[i64(min(group + stride, groups - 1)) * 32 + lane];
    u32 a[4][4];
    decode_group(bits, a);
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < 4; ++tile)
      for (int i = 0; i < 4; ++i)
        stage[(16 * (tile % 2) + 8 * (i % 2) + g) * ROW_WORDS + 8 * (tile / 2) + 4 * (i / 2) + t] = a[tile][i];
    __syncwarp();
    Half* corner = out + i64(group / u32(across)) * across * 1024 + group % u32(across) * 32;
#pragma unroll
    for (int row = g; row < 32; row += 8)
      reinterpret_cast<uint4*>(corner + row * across * 32)[t] =
          reinterpret_cast<const uint4*>(stage + row * ROW_WORDS)[t];
  }
}
