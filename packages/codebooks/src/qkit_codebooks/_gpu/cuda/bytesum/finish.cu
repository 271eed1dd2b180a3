// Adds up the splits of a product, of type Share, and takes the steps after it. A warp takes ROWS rows of a tile.

extern "C" __global__ void __launch_bounds__(128) finish(const __grid_constant__ Job job) {
  const u32 index = blockIdx.x * 4 + threadIdx.x / 32, first = index / job.tiles * ROWS;
  const Tile tile(job, index % job.tiles);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (first >= job.rows) return;
  const Outputs outputs(job, tile, 0);
  const Share* shares = static_cast<const Share*>(job.shares) + (outputs.is_real ? outputs.column : 0);
  Total totals[ROWS];
#pragma unroll(ROWS == 1 ? 4 : 1)
  for (int split = 0; split < job.splits; ++split)
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = min(first + r, job.rows - 1);
      totals[r].add(shares + (i64(split) * job.rows + row) * job.outputs, units_of(job, tile.matrix, split)[row]);
    }
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    outputs.finish(job, first + r, totals[r].v, norm_factor(job, totals[r].squares), first + r < job.rows);
}
