// Attention for one new token a sequence, in one launch, over a dense or a packed cache.
//
// A block takes the queries of one key head, at most eight, over one span of the past. Its warps take turns along the
// span and read the cache straight into the tensor cores' left operand: the keys as they lie, and the values with the
// halves of two tokens' words swapped. A sum does not care about order, so the queries take the keys' order of features.
// The last span's block also stores the new token. The last block to finish adds up the spans, in a fixed order.

constexpr int PAIRS = 16 / BITS;             // in a word
constexpr int TILES = BYTES >= 128 ? 1 : 2;  // of 16 tokens, in a warp's turn
constexpr int TURN = 16 * TILES, PITCH = D + 4;

// The numbers at the i-th place of each half of a word. Four bits land in the mantissa of 64, and seven in that of 128.
DEVICE u32 pair_at(u32 word, int i) {
  if constexpr (!PACKED) return word;
  u32 pair, offset = 0xC28FC28F;  // -71.5
  if constexpr (BITS == 4) {
    pair = ((i ? word >> (4 * i - 1) : word << 1) & 0x001E001E) | 0x42804280;
  } else {
    pair = (word >> 8 * i & 0x007F007F) | 0x43004300, offset = (word >> 8 * i & 0x00800080) ^ 0xC380C380;
  }
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3F803F80), "r"(offset));
  return pair;
}

// A thread's part of a token that LANES lanes share.
template <int LANES>
struct Part {
  static constexpr int WORDS = BYTES / LANES / 4, RUN = WORDS < 4 ? WORDS : 4;
  struct alignas(4 * RUN) Run {
    u32 words[RUN];
  } runs[WORDS / RUN];

  DEVICE void load(const char* row, int lane) {
#pragma unroll
    for (int i = 0; i < WORDS / RUN; ++i) runs[i] = reinterpret_cast<const Run*>(row)[LANES * i + lane];
  }
  DEVICE u32 word(int w) const { return runs[w / RUN].words[w % RUN]; }

  static DEVICE int feature(int lane, int w, int half, int i) {
    const int byte = 4 * ((w / RUN * LANES + lane) * RUN + w % RUN) + 2 * half;
    return BITS == 16 ? byte / 2 : BITS == 8 ? byte + i : byte + i / 2 + i % 2 * BYTES;
  }
};

struct Shared {
  OPERAND queries[8][D];
  float at_start[8], most[WARPS][8], weight[WARPS][8], sums[WARPS][GROUP][PITCH];
  int is_last;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the launcher must mirror Shared");

// A warp's running softmax. A thread has two of the queries, and an eighth of the features and of a turn's tokens.
struct Softmax {
  const int low = threadIdx.x % 4, high = threadIdx.x % 32 / 4;
  u32 q[D / 8];
  float at_start[2], most[2] = {LOWEST, LOWEST}, weight[2] = {}, sums[D / 16][4] = {};

  DEVICE Softmax(const Shared& shared) {
    const OPERAND* own = shared.queries[high % GROUP];
#pragma unroll
    for (int n = 0; n < D / 8; ++n)
      q[n] = own[Part<4>::feature(low, n / PAIRS, 0, n % PAIRS)].bits |
             u32(own[Part<4>::feature(low, n / PAIRS, 1, n % PAIRS)].bits) << 16;
    for (int i = 0; i < 2; ++i) at_start[i] = shared.at_start[(2 * low + i) % GROUP];
  }

  // Tokens past `count` repeat the last, with no weight. `start` counts from this turn too.
  DEVICE void turn(const Arguments& a, const Head& keys, const Head& values, int first, int count, int start) {
    const auto place = [&](int token) {
      const int at = first + min(token, count - 1);
      return WRAPS && at >= a.places ? at - a.places : at;
    };
    Part<4> k[2 * TILES];
    Part<8> v[4 * TILES];
    float key_scales[2 * TILES], value_scales[2 * TILES], scores[TILES][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int own = place(8 * i + high);
      k[i].load(keys.row(own), low);
      key_scales[i] = PACKED ? keys.scales[own] * a.scale : a.scale, value_scales[i] = PACKED ? values.scales[own] : 1;
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) v[i].load(values.row(place(i / 2 * 8 + 2 * low + i % 2)), high);

    float before[2] = {most[0], most[1]};
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
#pragma unroll
      for (int n = 0; n < D / 8; n += 2) {
        u32 left[4];
        for (int i = 0; i < 4; ++i) left[i] = pair_at(k[2 * t + i % 2].word((n + i / 2) / PAIRS), (n + i / 2) % PAIRS);
        mma<OPERAND>(scores[t], left, q[n], q[n + 1]);
      }
      for (int i = 0; i < 4; ++i) {
        const int token = 16 * t + i / 2 * 8 + high;
        const float score = scores[t][i] * key_scales[2 * t + i / 2] + (PACKED && token == start ? at_start[i % 2] : 0);
        most[i % 2] = fmaxf(most[i % 2], scores[t][i] = token < count ? score : -kInfinity);
      }
    }
    for (int i = 0; i < 2; ++i) {
      const float fade = exp2f(before[i] - (most[i] = highest<4>(most[i])));
      weight[i] *= fade;
#pragma unroll
      for (int n = 0; n < D / 16; ++n) sums[n][i] *= fade, sums[n][2 + i] *= fade;
    }
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      u32 shares[2];
      for (int h = 0; h < 2; ++h) {
        const float x = exp2f(scores[t][2 * h] - most[0]), y = exp2f(scores[t][2 * h + 1] - most[1]);
        weight[0] += x, weight[1] += y;
        shares[h] = pair_of<OPERAND>(x * value_scales[2 * t + h], y * value_scales[2 * t + h]);
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(shares[h]));
      }
#pragma unroll
      for (int n = 0; n < D / 8; n += 2) {
        u32 left[4];
        for (int i = 0; i < 4; ++i) {
          const int half = (n + i % 2) / PAIRS, token = 4 * t + i / 2 * 2;
          const u32 both =
              __byte_perm(v[token].word(half / 2), v[token + 1].word(half / 2), half % 2 ? 0x7632 : 0x5410);
          left[i] = pair_at(both, (n + i % 2) % PAIRS);
        }
        mma<OPERAND>(sums[n / 2], left, shares[0], shares[1]);
      }
    }
  }

  DEVICE void leave(Shared& shared, int warp) const {
    for (int i = 0; i < 2; ++i) {
      const float whole = total<4>(weight[i]);
      if (2 * low + i >= GROUP) continue;
      if (high == 0) shared.most[warp][2 * low + i] = most[i], shared.weight[warp][2 * low + i] = whole;
#pragma unroll
      for (int n = 0; n < D / 8; ++n) {
        const int feature = Part<8>::feature(high, n / PAIRS / 2, n / PAIRS % 2, n % PAIRS);
        shared.sums[warp][2 * low + i][feature] = sums[n / 2][n % 2 * 2 + i];
      }
    }
  }
};

// One query's weighted values, in a warp.
struct Result {
  Vector sums = {};
  float most, weight;

  // Of up to 32 parts, whose maxima and weights are one in each lane. `features` gives a part's sums.
  template <class Features>
  DEVICE Result(int count, float own_most, float own_weight, Features features) : most(highest(own_most)) {
    const float share = exp2f(own_most - most);
    weight = total(share * own_weight);
#pragma unroll 8
    for (int part = 0; part < count; ++part) {
      const float factor = __shfl_sync(WARP, share, part);
      EACH_FEATURE sums.x[j] += factor * features(part, d);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) step(const __grid_constant__ Arguments a) {
  static_assert(GROUP <= WARPS);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int owner = blockIdx.x, split = blockIdx.y, sequence = owner / KV_HEADS, kv_head = owner % KV_HEADS;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, query = kv_head * GROUP + warp;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int position = a.filled[sequence], start = a.padding[sequence], head = a.slots[sequence] * KV_HEADS + kv_head;
  const int oldest = min(max(start, position - a.window + 1), position), length = position + 1 - oldest;
  const int span = ((length - 1) / (gridDim.y * WARPS * TURN) + 1) * WARPS * TURN, spans = (length - 1) / span + 1;
  if (split >= spans) return;
  const int begin = oldest + split * span, end = min(begin + span, position + 1);
  const Head keys(a, 0, head), values(a, 1, head);

  const NUMBER *row = a.qkv + i64(sequence) * ROW * D, *own = row + query * (GATED ? 2 * D : D);
  const float* angles = a.angles + i64(max(position - start, 0)) * TURNS;
  const float *spread = a.balance + kv_head * D, *usual = spread + KV_HEADS * D, *first = usual + KV_HEADS * D;
  float lacking = 0;  // what all of a query's scores do
  if (warp < GROUP) {
    Vector q = Vector::turned(own, a.q_norm, angles, a.eps);
    if constexpr (PACKED) {
      lacking = q.dot(usual) * a.scale;
      shared.at_start[warp] = q.dot(first) * a.scale - lacking;
      EACH_FEATURE q.x[j] *= spread[d];
      q.rotate();
    }
    EACH_FEATURE shared.queries[warp][d] = narrow<OPERAND>(q.x[j]);
  }
  if (STORES && split == spans - 1 && warp == WARPS - 1) {
    Vector k = Vector::turned(row + (K_AT + kv_head) * D, a.k_norm, angles, a.eps);
    if constexpr (PACKED) EACH_FEATURE k.x[j] = (k.x[j] - (position == start ? first : usual)[d]) / spread[d];
    keys.write(position % a.places, k, true);
  }
  if (STORES && split == spans - 1 && warp == WARPS - 2)
    values.write(position % a.places, Vector::value(row + (V_AT + kv_head) * D, a.eps), false);
  __syncthreads();

  Softmax softmax(shared);
#pragma unroll 1
  for (int at = begin + warp * TURN; at < end; at += WARPS * TURN)
    softmax.turn(a, keys, values, WRAPS ? at % a.places : at, min(end - at, TURN), start - at);
  softmax.leave(shared, warp);
  __syncthreads();

  const int member = warp % GROUP;
  Result result(WARPS, lane < WARPS ? shared.most[lane][member] : LOWEST,
                lane < WARPS ? shared.weight[lane][member] : 0,
                [&](int part, int d) { return shared.sums[part][member][d]; });
  if (spans > 1) {
    float *all = a.partial + i64(owner * GROUP + member) * gridDim.y * PITCH, *mine = all + split * PITCH;
    if (warp < GROUP) {
      EACH_FEATURE mine[d] = result.sums.x[j];
      if (lane < 2) mine[D + lane] = lane ? result.weight : result.most;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      u32 arrived;  // the counter goes back to zero as the last arrives
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(arrived)
                   : "l"(a.arrivals + owner), "r"(spans - 1)
                   : "memory");
      shared.is_last = arrived == spans - 1;
    }
    __syncthreads();
    if (!shared.is_last || warp >= GROUP) return;
    const float* ends = all + lane * PITCH + D;
    result = Result(spans, lane < spans ? __ldcg(ends) : LOWEST, lane < spans ? __ldcg(ends + 1) : 0,
                    [&](int part, int d) { return __ldcg(all + part * PITCH + d); });
  }
  if (warp >= GROUP) return;
  if (a.sinks) result.weight += exp2f(widen(a.sinks[query]) * LOG2_E - lacking - result.most);
  if constexpr (PACKED) result.sums.rotate();
  EACH_FEATURE {
    const float divisor = result.weight * (GATED ? 1 + exp2f(-LOG2_E * widen(own[D + d])) : 1);
    a.out[(i64(sequence) * HEADS + query) * D + d] = narrow<NUMBER>(result.sums.x[j] / divisor);
  }
}
