// y = x Dᵀ for a few rows of x, decoding D on the way into the tensor cores. Follows fragments.cu.
//
// A block owns STRIPS strips of 32 rows of D and 8 * OCTETS rows of x. Its warps take the column groups in turn, each
// through its own ring of STAGES asynchronous copies, so the main loop has no block-wide barrier:
//
//              columns ->  | warp 0 | warp 1 | ... | warp 0 | warp 1 | ...
//   one stage of a warp:   | strip 0 bits | strip 1 bits | ... | x, 32 columns of 8 * OCTETS rows |
//
// The warps' sums meet in shared memory at the end, in a fixed order, so results repeat bit for bit.
//
// Defined by the launcher: WARPS, STRIPS, OCTETS, STAGES, Out, and SETTLED: the kernel just before this one is our
// transform, which lets this one start only when all earlier writes are done, so weights can be read at once.
//
// With GROUPED, D is a stack of experts, and a block's rows of x are one band of a schedule (triton/schedule.py).
// With JOINT, up to two more matrices follow, each with an x of its own after the first's, and columns of y.

constexpr int THREADS = 32 * WARPS, X_OFFSET = STRIPS * GROUP_BYTES, STAGE_BYTES = X_OFFSET + OCTETS * 512;

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Where 16-byte piece `piece` of x's row `row` lies in a stage. The XOR keeps ldmatrix free of bank conflicts.
__device__ __forceinline__ u32 x_place(int row, int piece) { return X_OFFSET + row * 64 + (piece ^ (row / 2)) * 16; }

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matmul(const Half* x, const unsigned char* trellis, const Entry* tlut, Out* y, i64 batch, i64 out_features,
           i64 across, const int4* bands, const unsigned char* second, const Entry* second_tlut, i64 second_out,
           const unsigned char* third, const Entry* third_tlut, i64 third_out) {
  const i64 y_pitch = out_features + second_out + third_out;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
#ifdef GROUPED
  const u32 down = (out_features + 31) / 32, blocks_per_band = (down + STRIPS - 1) / STRIPS;
  if (!SETTLED) wait_for_earlier_kernels();
  const int4 band = __ldcv(bands + blockIdx.x / blocks_per_band);  // past L1, which may predate the schedule
  const int first_strip = blockIdx.x % blocks_per_band * STRIPS, first_row = band.y, rows = band.z;
  const int strips = min(STRIPS, int(down) - first_strip);
  if (rows == 0) return wait_for_earlier_kernels();  // the next kernel waits for this one alone
  trellis += i64(band.x) * down * across * GROUP_BYTES;
#else
  int first_strip = blockIdx.x * STRIPS;
#ifdef JOINT
  const auto move_on = [&](const unsigned char* next, const Entry* next_tlut, i64 next_out) {
    const int taken = (int(out_features) + 32 * STRIPS - 1) / (32 * STRIPS) * STRIPS;
    if (first_strip < taken) return false;
    first_strip -= taken, x += batch * across * 32, y += out_features;
    trellis = next, tlut = next_tlut, out_features = next_out;
    return true;
  };
  if (move_on(second, second_tlut, second_out)) move_on(third, third_tlut, third_out);
#endif
  const int first_row = blockIdx.y * 8 * OCTETS;
  const int strips = min(STRIPS, int(out_features + 31) / 32 - first_strip),
            rows = min(8 * OCTETS, int(batch) - first_row);
#endif
  const int trips = (int(across) - warp + WARPS - 1) / WARPS;
  const u32 base = __cvta_generic_to_shared(shared_memory), ring = TABLE_BYTES + warp * STAGES * STAGE_BYTES;

  // A lane copies 16-byte pieces lane, lane + 32, ... of a stage's bits, and one piece of each octet of x.
  constexpr int PIECES = X_OFFSET / 16, COPIES = (PIECES + 31) / 32;
  const unsigned char* bits_from[COPIES];
  const Half* x_from[OCTETS];
  for (int c = 0; c < COPIES; ++c) {
    const int piece = 32 * c + lane, strip = min(piece / (8 * K), strips - 1);
    bits_from[c] = trellis + ((first_strip + strip) * across + warp) * GROUP_BYTES + piece % (8 * K) * 16;
  }
  for (int o = 0; o < OCTETS; ++o) x_from[o] = x + ((first_row + 8 * o + lane / 4) * across + warp) * 32 + lane % 4 * 8;
  const auto copy_bits = [&](int trip, u32 stage) {
    for (int c = 0; c < COPIES; ++c)
      copy_async(base + stage + (32 * c + lane) * 16, bits_from[c] + u32(trip) * u32(WARPS * GROUP_BYTES),
                 trip < trips && 32 * c + lane < PIECES);
  };
  // Rows past the batch keep whatever shared memory held: they reach only sums that are never stored.
  const auto copy_x = [&](int trip, u32 stage) {
    for (int o = 0; o < OCTETS; ++o)
      copy_async(base + stage + o * 512 + x_place(lane / 4, lane % 4), x_from[o] + u32(trip) * u32(WARPS * 32),
                 trip < trips && 8 * o + lane / 4 < rows);
  };

  if (!SETTLED) wait_for_earlier_kernels();
#pragma unroll
  for (int s = 0; s < STAGES - 1; ++s) {
    copy_bits(s, ring + s * STAGE_BYTES);
    if (!SETTLED) copy_x(s, ring + s * STAGE_BYTES), commit_copies();
  }
  fill_table<THREADS>(tlut);
  if (SETTLED) {
    wait_for_earlier_kernels();
#pragma unroll
    for (int s = 0; s < STAGES - 1; ++s) copy_x(s, ring + s * STAGE_BYTES), commit_copies();
  }
  __syncthreads();

  float sums[STRIPS][2][OCTETS][4] = {};
  for (int lap = 0; lap < trips; lap += STAGES) {
#pragma unroll
    for (int s = 0; s < STAGES; ++s) {
      if (lap + s >= trips) break;
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncwarp();
      const u32 stage = ring + s * STAGE_BYTES, spent = ring + (s + STAGES - 1) % STAGES * STAGE_BYTES;
      copy_bits(lap + s + STAGES - 1, spent), copy_x(lap + s + STAGES - 1, spent), commit_copies();
      u32 b[OCTETS][4];
      for (int o = 0; o < OCTETS; ++o)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(b[o][0]), "=r"(b[o][1]), "=r"(b[o][2]), "=r"(b[o][3])
                     : "r"(base + stage + o * 512 + x_place(lane % 8, lane / 8))
                     : "memory");
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        u32 a[4][4];
        decode_group(LaneBits(reinterpret_cast<const LaneBits*>(shared_memory + stage + strip * GROUP_BYTES)[lane]), a);
        for (int tile = 0; tile < 4; ++tile)
          for (int o = 0; o < OCTETS; ++o)
            mma<Half>(sums[strip][tile % 2][o], a[tile], b[o][tile / 2 * 2], b[o][tile / 2 * 2 + 1]);
      }
    }
  }
  let_next_kernel_start();

  // [warp][row of x][row of D], over the table and the rings. Four spare floats a row spread the stores over the banks.
  constexpr int WIDTH = 32 * STRIPS, PITCH = WIDTH + 4;
  float* partial = reinterpret_cast<float*>(shared_memory);
  __syncthreads();
  for (int strip = 0; strip < STRIPS; ++strip)
    for (int i = 0; i < 2; ++i)
      for (int o = 0; o < OCTETS; ++o)
        for (int c = 0; c < 4; ++c)
          partial[((warp * OCTETS + o) * 8 + lane % 4 * 2 + c % 2) * PITCH + 32 * strip + 16 * i + 8 * (c / 2) +
                  lane / 4] = sums[strip][i][o][c];
  __syncthreads();
  for (int item = threadIdx.x; item < rows * WIDTH; item += THREADS) {
    const int row = item / WIDTH, column = item % WIDTH;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) sum += partial[(w * OCTETS * 8 + row) * PITCH + column];
    if (32 * first_strip + column < out_features)
      y[(first_row + row) * y_pitch + 32 * first_strip + column] = narrow<Out>(sum);
  }
}
