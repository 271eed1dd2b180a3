// A matmul with 4-bit weights, dense or per expert. It computes W · xᵀ: only wgmma's left operand may be in registers.
//
// A team is four warps. One team copies weights, scales and gathered rows of x into a ring of STAGES buffers, each
// STAGE_CHUNKS chunks deep. The others decode and multiply:
//
//                        chunks of a stage ─►
//     FEATURE_TEAMS  │   team 0   team 2   team 0   team 2      DEPTH_TEAMS split K, which keeps an SM busy when
//                    ▼   team 1   team 3   team 1   team 3      there are too few features for a tall tile
//
// Each warp of a team holds WARP_GROUPS groups, which share what the tensor cores read of x.
//
// A format defines `Arguments`, which adds its tensors to `Problem`; `Weights`, its share of a stage; a `Fetcher`,
// which fills that share; and a `Reader`, which gives a thread's codes of one chunk, ready to `decode`. A stage of which
// no chunk is `unusual` may be decoded by a shorter way. A format may have TABLE_BYTES of shared memory to itself.

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1) matmul(const __grid_constant__ Arguments p) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x < STAGES) {
    barrier_init(address(&shared.full[threadIdx.x]), 128);
    barrier_init(address(&shared.empty[threadIdx.x]), CONSUMERS / 32);
  }
  if (BALANCED && threadIdx.x >= CONSUMERS) warm(p);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const u32 team = __shfl_sync(WARP, threadIdx.x / 128, 0);
  Schedule<> schedule(p);
  Ring ring;
  Tile tile;
  if (team == CONSUMERS / 128) {
    if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    while (schedule.next(tile)) produce(p, tile, shared, ring);
    clear_rest(p, schedule.live_rows);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    Reader::fill_table(p, table_address(shared), threadIdx.x);
    const u32 feature_team = team % FEATURE_TEAMS, depth = team / FEATURE_TEAMS % DEPTH_TEAMS;
    while (schedule.next(tile)) {
      // Each depth team starts at another warp, so that a tile of few groups still reaches all four schedulers.
      const u32 own = (thread_index() + 32 * depth) % 128, slot = (4 * feature_team + own / 32) * WARP_GROUPS;
      Epilogue epilogue{p, tile, shared.staging[feature_team], feature_team, 128 * depth + own};
      epilogue.prepare();
      Consumer{p, shared, ring, tile, int(own % 32), int(slot), int(depth)}.consume<TOKENS>(epilogue);
    }
  }
}
