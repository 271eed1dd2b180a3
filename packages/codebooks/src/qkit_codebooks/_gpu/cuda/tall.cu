// y = x Dᵀ for many rows of x, on Hopper, with no dense copy of D. Follows fragments.cu and hopper.cu.
//
// It computes D xᵀ, since only wgmma's left operand may be in registers. A tile is TOKENS rows of x against four strips
// of 32 rows of D. Two teams of four warps multiply, one the upper half of each strip and one the lower. Decoding hardly
// overlaps with the tensor cores' work, so a tile is wide in tokens and not in rows of D. One more warp copies bits and
// x into a ring of STAGES buffers, each a chunk of 64 columns.
//
// A block takes every gridDim.x-th tile of up to three matrices, each of which has an x of its own after the first's,
// and columns of y. Values are float16, and the sides of D multiples of 64.
//
// The kernel before this one is our transform, so the tables may be read without waiting, as in matmul.cu. It leaves x
// as [chunk][row][64], with each row's pieces in the order that wgmma reads, so a tile's chunk is one run of bytes.

constexpr int STRIPS = 4, CONSUMERS = 256, STRIP_BYTES = 2 * GROUP_BYTES;
using Sums = float[TOKENS / 2];

struct Shared {
  unsigned char table[TABLE_BYTES];
  uint4 x[STAGES][TOKENS][8];
  LaneBits bits[STAGES][STRIPS][2][32];
  uint4 results[CONSUMERS / 32][16][3];  // the spare piece keeps stmatrix free of bank conflicts
  i64 full[STAGES], empty[STAGES];
};

struct Matrix {
  const unsigned char* bits;
  const Entry* tlut;
  i64 strips;
};

struct Job {
  const unsigned char* x;
  uint4* y;
  i64 rows, chunks;  // of 64 columns
  Matrix matrix[3];
};

__device__ __forceinline__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

struct Ring {
  u32 stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Neighbouring tiles share their strips, so each weight comes from memory once.
struct Tile {
  int matrix, first_strip, strips_before, first_row;

  __device__ bool find(const Job& job, u32 number) {
    const u32 bands = (u32(job.rows) + TOKENS - 1) / TOKENS;
    first_row = number % bands * TOKENS, first_strip = number / bands * STRIPS, strips_before = 0;
    for (matrix = 0; matrix < 3; ++matrix) {
      const int strips = job.matrix[matrix].strips;
      if (first_strip < strips) return true;
      first_strip -= (strips + STRIPS - 1) / STRIPS * STRIPS, strips_before += strips;
    }
    return false;
  }
};

// Lane 0 copies x, and each next one a strip. Rows and strips past the end keep whatever shared memory held: they reach
// only sums that are never stored.
__device__ __forceinline__ void produce(const Job& job, const Tile& tile, Shared& shared, Ring& ring) {
  const Matrix& matrix = job.matrix[tile.matrix];
  const int lane = threadIdx.x % 32, strips = min(STRIPS, int(matrix.strips) - tile.first_strip);
  const u32 x_bytes = 128 * min(TOKENS, int(job.rows) - tile.first_row);
  const unsigned char* from = lane ? matrix.bits + (tile.first_strip + lane - 1) * job.chunks * STRIP_BYTES
                                   : job.x + (tile.matrix * job.chunks * job.rows + tile.first_row) * 128;
  const u32 to = lane ? address(shared.bits) + (lane - 1) * STRIP_BYTES : address(shared.x);
  const u32 stage_bytes = lane ? sizeof(shared.bits[0]) : sizeof(shared.x[0]),
            step = lane ? STRIP_BYTES : 128 * job.rows;
#pragma unroll 1
  for (int chunk = 0; chunk < job.chunks; ++chunk, ring.advance(), from += step) {
    const u32 full = address(&shared.full[ring.stage]);
    barrier_wait(address(&shared.empty[ring.stage]), ring.parity ^ 1);
    if (lane == 0) arrive_expecting(full, x_bytes + strips * STRIP_BYTES);
    __syncwarp();
    if (lane <= strips) copy_bulk(to + ring.stage * stage_bytes, from, lane ? STRIP_BYTES : x_bytes, full);
  }
}

template <int TEAM>
__device__ __forceinline__ void multiply(Sums& sums, int chunks, int warp, Shared& shared, Ring& ring) {
  const int lane = threadIdx.x % 32;
  u32 a[2][2][4];  // one group is decoded while the tensor cores read the one before
  u32 held = 0;    // the barrier of the last stage, which they may still be reading
  pin(sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, ring.advance()) {
    barrier_wait(address(&shared.full[ring.stage]), ring.parity);
    const auto& bits = shared.bits[ring.stage][warp % STRIPS];
    const Group groups[] = {Group(bits[0][lane]), Group(bits[1][lane])};
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      wgmma_wait<1>();
      if (g == 1 && held && lane == 0) barrier_arrive(held);
      groups[g].decode(TEAM, a[g][0]), groups[g].decode(2 + TEAM, a[g][1]);
      pin(a[g]);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      for (int j = 0; j < 2; ++j) wgmma(sums, a[g][j], address(shared.x[ring.stage]) + 64 * g + 32 * j);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    held = address(&shared.empty[ring.stage]);
  }
  wgmma_wait<0>();
  if (lane == 0) barrier_arrive(held);
  pin(sums);
}

// A warp transposes its sums through shared memory, 16 rows of y at a time.
__device__ __forceinline__ void store(const Sums& sums, const Job& job, const Tile& tile, int warp, Shared& shared) {
  const int lane = threadIdx.x % 32, strip = tile.first_strip + warp % STRIPS, row = tile.first_row + lane / 2;
  if (strip >= job.matrix[tile.matrix].strips) return;
  const i64 pitch = 4 * (job.matrix[0].strips + job.matrix[1].strips + job.matrix[2].strips);
  uint4* y = job.y + row * pitch + 4 * (tile.strips_before + strip) + warp / STRIPS * 2 + lane % 2;
#pragma unroll
  for (int first = 0; first < TOKENS; first += 16) {
    const float* own = sums + first / 2;
    __syncwarp();
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     address(&shared.results[warp][lane / 16 * 8 + lane % 8][lane / 8 % 2])),
                 "r"(pair_of<f16>(own[0], own[1])), "r"(pair_of<f16>(own[2], own[3])),
                 "r"(pair_of<f16>(own[4], own[5])), "r"(pair_of<f16>(own[6], own[7]))
                 : "memory");
    __syncwarp();
    const uint4 piece = shared.results[warp][lane / 2][lane % 2];
    if (row + first < int(job.rows)) y[first * pitch] = piece;
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1) tall(const __grid_constant__ Job job) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x < STAGES) {
    barrier_init(address(&shared.full[threadIdx.x]), 1);
    barrier_init(address(&shared.empty[threadIdx.x]), CONSUMERS / 32);
  }
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  Ring ring;
  Tile tile;
  // The shuffle shows the compiler that a warp agrees on it, which keeps addresses in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= CONSUMERS / 32) {
    if (TOKENS == 256) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    wait_for_earlier_kernels();  // for the whole block: the others write nothing before these copies arrive
    let_next_kernel_start();
    for (u32 number = blockIdx.x; warp == CONSUMERS / 32 && tile.find(job, number); number += gridDim.x)
      produce(job, tile, shared, ring);
    return;
  }
  if (TOKENS == 256) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  int tabled = -1;
  for (u32 number = blockIdx.x; tile.find(job, number); number += gridDim.x) {
    if (tile.matrix != tabled) {
      asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory");
      fill_table<CONSUMERS>(job.matrix[tabled = tile.matrix].tlut);
      asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory");
    }
    Sums sums = {};
    if (warp < STRIPS)
      multiply<0>(sums, job.chunks, warp, shared, ring);
    else
      multiply<1>(sums, job.chunks, warp, shared, ring);
    store(sums, job, tile, warp, shared);
  }
}
