// One Viterbi pass over a bitshift trellis. A block searches SEQS sequences at once, so that they share each
// table load, and goes on to further sequences until none is left.
//
// Write a state as s = d * G + j, with G overlaps j and 2^STEP_BITS branches d. Only the best cost of each overlap
// survives a step:   best[t + 1][j] = min over d of best[t][s >> STEP_BITS] + |c(s) - x_t|^2.
// Every `best` goes to global memory, and the trace-back recomputes each arg-min, so the hot loop tracks no index. With
// few branches that traffic would bound the search. So if TAGGED, each cost carries d in its lowest bits through the
// minimum, and only those are kept.
//
// Defined by the launcher: L, STEP_BITS, V, SEQS, THREADS, Value (the table's type), RESIDENT and TAGGED.

constexpr int G = 1 << (L - STEP_BITS), BRANCHES = 1 << STEP_BITS;
// A thread owns four neighbouring overlaps, which have the same predecessors. Where there are fewer such quads than
// threads, SPLIT neighbouring lanes divide a quad's branches; where there are more, a thread takes ROUNDS of them.
constexpr int QUADS = G / 4;
constexpr int SPLIT = QUADS < THREADS ? THREADS / QUADS : 1, ROUNDS = QUADS < THREADS ? 1 : QUADS / THREADS;
constexpr int TRIPS = BRANCHES / SPLIT, UNROLL = TRIPS < 4 ? TRIPS : 4;

struct alignas(4 * V * sizeof(Value) < 16 ? 4 * V * sizeof(Value) : 16) Quad {
  Value c[4][V];
};
struct alignas(4 * SEQS < 16 ? 4 * SEQS : 16) Costs {
  float of[SEQS];
};

// Costs are not negative, so they order like their bit patterns, and Hopper has a three-way integer minimum.
__device__ __forceinline__ float least(float a, float b) {
  return __int_as_float(min(__float_as_int(a), __float_as_int(b)));
}
__device__ __forceinline__ float least(float a, float b, float c) {
#if __CUDA_ARCH__ >= 900
  return __int_as_float(__vimin3_s32(__float_as_int(a), __float_as_int(b), __float_as_int(c)));
#else
  return least(a, least(b, c));
#endif
}

// The smallest index among those with the warp's least cost.
__device__ __forceinline__ int warp_choice(float cost, int index) {
  const int best = __reduce_min_sync(~0u, __float_as_int(cost));
  return __reduce_min_sync(~0u, __float_as_int(cost) == best ? index : 0x7FFFFFFF);
}

// The overlap that state branch * G + j comes from.
__device__ __forceinline__ u32 predecessor(u32 branch, u32 j) {
  if constexpr (G >= BRANCHES) return branch * (G / BRANCHES) + j / BRANCHES;  // the same, in constant steps
  return (branch * G + j) / BRANCHES;
}

// The least costs of one quad of overlaps after a step, but for the |x|^2 that `best` already holds.
__device__ __forceinline__ void advance(const Quad* near, const Quad* far, const Costs* best,
                                        const float (&slope)[SEQS][V], int round, Costs (&out)[4]) {
  const int quad = round * THREADS + threadIdx.x / SPLIT, lane_branch = threadIdx.x % SPLIT;
  for (int i = 0; i < 4; ++i)
    for (int q = 0; q < SEQS; ++q) out[i].of[q] = kInfinity;
#pragma unroll(TAGGED ? 4 : 2)
  for (int trip = 0; trip < TRIPS; trip += UNROLL) {
    const int row = round * TRIPS + trip;
    const Quad* table = (row < RESIDENT ? near : far) + row * THREADS + threadIdx.x;
    Costs held[4];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Quad codes = table[u * THREADS];
      const Costs before = best[predecessor((trip + u) * SPLIT + lane_branch, 4 * quad)];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float c[V], norm = 0;
        for (int v = 0; v < V; ++v) c[v] = widen(codes.c[i][v]), norm += c[v] * c[v];
        for (int q = 0; q < SEQS; ++q) {
          float cost = before.of[q] + norm;
          for (int v = 0; v < V; ++v) cost += c[v] * slope[q][v];
          if (TAGGED) {  // `slope` is x itself
            const float gap = c[0] - slope[q][0];
            cost = __int_as_float(__float_as_int(fmaf(gap, gap, before.of[q])) & -BRANCHES | trip + u);
          }
          if (u % 2)
            out[i].of[q] = least(out[i].of[q], held[i].of[q], cost);
          else
            held[i].of[q] = cost;
        }
      }
    }
  }
#pragma unroll
  for (int apart = 1; apart < SPLIT; apart *= 2)
    for (int i = 0; i < 4; ++i)
      for (int q = 0; q < SEQS; ++q) out[i].of[q] = least(out[i].of[q], __shfl_xor_sync(~0u, out[i].of[q], apart));
}

// One warp follows sequence q back from overlap j.
__device__ __forceinline__ void trace_back(const Quad* near, const Quad* far, const float* x, const Costs* history,
                                           int q, u32 j, int steps, int* states) {
  for (int t = steps - 1; t >= 0; --t) {
    float lowest = kInfinity;
    int choice = j;
    const u32 owner = j / 4 * SPLIT;  // counting on through the rounds
#pragma unroll 8
    for (u32 d = threadIdx.x % 32; d < BRANCHES; d += 32) {
      const u32 s = d * G + j, row = owner / THREADS * TRIPS + d / SPLIT;
      const Value* c = (row < RESIDENT ? near : far)[row * THREADS + owner % THREADS + d % SPLIT].c[j % 4];
      const float* before = history[i64(t) * G + predecessor(d, j)].of + q;
      // Here every overlap has the same predecessors, so those of an earlier step are known.
      if (G <= BRANCHES && t >= 4) asm volatile("prefetch.global.L2 [%0];" ::"l"(before - 4 * G * SEQS));
      float cost = *before;
      for (int v = 0; v < V; ++v) {
        const float gap = widen(c[v]) - x[t * V + v];
        cost += gap * gap;
      }
      if (cost < lowest) lowest = cost, choice = s;
    }
    choice = warp_choice(lowest, choice);
    if (threadIdx.x % 32 == 0) states[t] = choice;
    j = choice >> STEP_BITS;
  }
}

// Takes the tags off a quad's costs, and keeps them in four bits each, as [step][sequence][quad].
__device__ __forceinline__ void keep_tags(Costs (&costs)[4], unsigned short* tags) {
  for (int q = 0; q < SEQS; ++q) {
    u32 four = 0;
    for (int i = 0; i < 4; ++i) {
      const int bits = __float_as_int(costs[i].of[q]);
      four |= (bits & BRANCHES - 1) << 4 * i, costs[i].of[q] = __int_as_float(bits & -BRANCHES);
    }
    tags[q * QUADS] = four;
  }
}

__device__ __forceinline__ void follow_tags(const unsigned short* tags, u32 j, int steps, int* states) {
  for (int t = steps - 1; t >= 0 && threadIdx.x % 32 == 0; --t) {
    states[t] = (tags[i64(t) * SEQS * QUADS + j / 4] >> j % 4 * 4 & 15) * G + j;
    j = states[t] >> STEP_BITS;
  }
}

// `arranged` is the table as [ROUNDS][TRIPS][THREADS] quads. At L = 16 it is larger than shared memory, and L2 alone
// cannot feed the loop, so its first RESIDENT rows stay in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    viterbi(const Quad* __restrict__ arranged, const float* __restrict__ x, const int* __restrict__ overlap,
            int* __restrict__ states, Costs* history, i64 rows, i64 steps) {
  Costs* best = reinterpret_cast<Costs*>(shared_memory);
  Quad* resident = reinterpret_cast<Quad*>(best + G);
  for (int i = threadIdx.x; i < RESIDENT * THREADS; i += THREADS) resident[i] = arranged[i];
  unsigned short* tags = reinterpret_cast<unsigned short*>(history) + blockIdx.x * steps * SEQS * QUADS;
  if (!TAGGED) history += blockIdx.x * steps * G;

  for (i64 first = i64(blockIdx.x) * SEQS; first < rows; first += i64(gridDim.x) * SEQS) {
    Costs after[ROUNDS][4];
    float next[SEQS][V];
    for (int q = 0; q < SEQS; ++q) {
      const i64 row = min(first + q, rows - 1);
      const int open = overlap ? overlap[row] & (G - 1) : -1;
      for (int v = 0; v < V; ++v) next[q][v] = x[row * steps * V + v];
      for (int r = 0; r < ROUNDS; ++r)
        for (int i = 0; i < 4; ++i)
          after[r][i].of[q] = open < 0 || open == 4 * (r * THREADS + threadIdx.x / SPLIT) + i ? 0 : kInfinity;
    }
    for (int t = 0;; ++t) {
      float slope[SEQS][V], offset[SEQS];
      for (int q = 0; q < SEQS; ++q) {
        offset[q] = 0;
        for (int v = 0; v < V; ++v) {
          slope[q][v] = (TAGGED ? 1 : -2) * next[q][v], offset[q] += next[q][v] * next[q][v];
          next[q][v] = x[(min(first + q, rows - 1) * steps + min(i64(t) + 1, steps - 1)) * V + v];
        }
      }
      __syncthreads();
      if (threadIdx.x % SPLIT == 0)
        for (int r = 0; r < ROUNDS; ++r)
          for (int i = 0; i < 4; ++i) {
            for (int q = 0; q < SEQS && !TAGGED; ++q) after[r][i].of[q] += offset[q];
            best[4 * (r * THREADS + threadIdx.x / SPLIT) + i] = after[r][i];
          }
      __syncthreads();
      if (t == steps) break;
      for (int j = threadIdx.x; j < G && !TAGGED; j += THREADS) history[i64(t) * G + j] = best[j];
#pragma unroll
      for (int r = 0; r < ROUNDS; ++r) {
        advance(resident, arranged, best, slope, r, after[r]);
        if (TAGGED) keep_tags(after[r], tags + i64(t) * SEQS * QUADS + r * THREADS + threadIdx.x);
      }
    }
    for (int q = threadIdx.x / 32; q < SEQS && first + q < rows; q += THREADS / 32) {
      int end = 0;
      if (overlap) {
        end = overlap[first + q] & (G - 1);
      } else {
        float lowest = kInfinity;
        for (int j = threadIdx.x % 32; j < G; j += 32)
          if (best[j].of[q] < lowest) lowest = best[j].of[q], end = j;
        end = warp_choice(lowest, end);
      }
      int* path = states + (first + q) * steps;
      if (TAGGED)
        follow_tags(tags + q * QUADS, end, steps, path);
      else
        trace_back(resident, arranged, x + (first + q) * steps * V, history, q, end, steps, path);
    }
  }
}
