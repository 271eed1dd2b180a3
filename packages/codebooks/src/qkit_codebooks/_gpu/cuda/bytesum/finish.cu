// Adds up the splits of a product, of type Share, and takes the steps after it. A warp takes ROWS rows of a tile.
//
// AFTER says which product it follows. From few_rows.cu, `factors` holds each split's sums of squares.

enum { FEW_ROWS, MANY_ROWS, LIBRARY };

extern "C" __global__ void __launch_bounds__(128) finish(const __grid_constant__ Job job) {
  const u32 index = blockIdx.x * 4 + threadIdx.x / 32, first = index / job.tiles * ROWS;
  const Tile tile(job, index % job.tiles);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (first >= job.rows) return;
  const Outputs outputs(job, tile, 0);
  float v[ROWS][4] = {}, factors[ROWS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int row = min(first + r, job.rows - 1);
#pragma unroll 4
    for (int split = 0; split < (AFTER == LIBRARY ? 1 : job.splits); ++split) {
      const i64 at = i64(split) * job.rows + row;
      if (outputs.is_real) add_four(v[r], static_cast<const Share*>(job.shares) + at * job.outputs + outputs.column);
      if (AFTER == FEW_ROWS && NORMS) factors[r] += job.factors[at];
    }
    factors[r] = AFTER == FEW_ROWS ? norm_factor(job, factors[r]) : job.factors[i64(tile.matrix) * job.rows + row];
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    outputs.finish(job, first + r, v[r], factors[r] * (AFTER == MANY_ROWS ? LaneBits::PAIR_UNIT : 1), first + r < job.rows);
}
