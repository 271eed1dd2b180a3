// Optimizer steps. A block of 256 goes through the L1 cache once: decode, rule, encode. `_rules.py` names the numbers.
#include <cmath>

#include "api.h"
#include "codes.h"

using namespace qkit;

namespace {

enum Rule : int64_t { kAdam, kAdemamix, kMomentum, kLion, kRms };
constexpr int kTile = 16 * kPiece;

struct Coefficients {
  float grad_scale, coupled, decoupled, rate, eps, keep1, take1, keep2, take2, keep3, take3, mix, lr;
};

// One tensor. The scales are null if the states are float32.
struct Slot {
  void *p, *g, *state1, *state2;
  float *absmax1, *absmax2;
  int64_t count, seed, first_tile;
};

struct Options {
  Rule rule;
  Dtype p_dtype, g_dtype;
  int64_t skip_zeros, stochastic;
  const float *tables[2];  // signed, unsigned
  const uint32_t* buckets[2];
};

// Advances one element's states m, v and slow, and returns the direction w. A rule with one state has only m.
template <Rule R>
inline float advance(const Coefficients& c, float g, float& m, float& v, float& slow) {
  if constexpr (R == kMomentum) {
    m = c.keep1 * m + c.take1 * g;
    return c.keep2 * m + c.take2 * g;
  } else if constexpr (R == kLion) {
    const float blend = c.keep1 * m + c.take1 * g;
    m = c.keep2 * m + c.take2 * g;
    return (blend > 0 ? 1.f : 0.f) - (blend < 0 ? 1.f : 0.f) + blend * 0;  // the last term passes NaN and infinity on
  } else if constexpr (R == kRms) {
    m = c.keep1 * m + c.take1 * (g * g);
    return g / (std::sqrt(m) + c.eps);
  } else {
    m = c.keep1 * m + c.take1 * g;
    v = c.keep2 * v + c.take2 * (g * g);
    if constexpr (R == kAdemamix) slow = c.keep3 * slow + c.take3 * g;
    return (R == kAdemamix ? m + c.mix * slow : m) / (std::sqrt(v) + c.eps);
  }
}

constexpr int count_states(Rule rule) { return rule == kAdemamix ? 3 : rule == kAdam ? 2 : 1; }

// Steps n elements. With Measure, only their directions are written, to `w`.
template <Rule R, bool Measure>
void apply(const Coefficients c, bool skip_zeros, bool coded, float clip, int n, const float* __restrict g,
           float* __restrict p, float* __restrict m, float* __restrict v, float* __restrict slow, float* __restrict w) {
  constexpr int kStates = count_states(R);
  const float shrink = 1 - c.lr * c.decoupled, stride = c.lr * c.rate * clip;
  const uint32_t least = skip_zeros, limit = coded ? kInfinity : ~0u;
  for (int i = 0; i < n; ++i) {
    const float old[] = {m[i], kStates > 1 ? v[i] : 0, kStates > 2 ? slow[i] : 0}, value = p[i];
    float s0 = old[0], s1 = old[1], s2 = old[2];
    const float direction = advance<R>(c, c.grad_scale * g[i] + c.coupled * value, s0, s1, s2);
    const bool skip = magnitude(g[i]) < least;
    if constexpr (Measure) {
      w[i] = skip ? 0 : direction;
    } else {
      // One state that is not finite would ruin its block's scale.
      const bool lost = std::max(magnitude(s0), std::max(magnitude(s1), magnitude(s2))) >= limit;
      const auto next = [&](float before, float after) { return skip ? before : lost ? 0 : after; };
      p[i] = skip ? value : value * shrink - stride * direction;
      m[i] = next(old[0], s0);
      if constexpr (kStates > 1) v[i] = next(old[1], s1);
      if constexpr (kStates > 2) slow[i] = next(old[2], s2);
    }
  }
}

template <bool Measure>
constexpr decltype(&apply<kAdam, Measure>) kRules[] = {apply<kAdam, Measure>, apply<kAdemamix, Measure>,
                                                       apply<kMomentum, Measure>, apply<kLion, Measure>,
                                                       apply<kRms, Measure>};

inline uint32_t noise(uint32_t seed, uint32_t index) {
  uint32_t h = index * 0x9E3779B1 + seed;
  h = (h ^ h >> 16) * 0x85EBCA6B;
  return (h ^ h >> 13) * 0xC2B2AE35 >> 16;
}

double sum_of_squares(const float* x, int n) {
  double lanes[8] = {}, sum = 0;
  int i = 0;
  for (; i + 8 <= n; i += 8)
    for (int j = 0; j < 8; ++j) lanes[j] += double(x[i + j]) * x[i + j];
  for (; i < n; ++i) sum += double(x[i]) * x[i];
  for (double lane : lanes) sum += lane;
  return sum;
}

// Steps the block that starts at `first`; or, given `squares`, only adds its Σp² and Σw² to them.
void step_block(const Options& o, const Coefficients& c, const Slot& slot, int64_t first, float clip, double* squares) {
  alignas(64) float p_buffer[kPiece], g_buffer[kPiece], buffers[3][kPiece], scratch[kPiece];
  const int n = std::min<int64_t>(kPiece, slot.count - first), states = count_states(o.rule);
  const Elements p{slot.p, o.p_dtype}, g{slot.g, o.g_dtype};
  const bool coded = slot.absmax1, more = first + 3 * kPiece <= slot.count;
  float *values[3] = {}, *scales[3] = {};
  uint8_t* codes[3] = {};
  for (int s = 0; s < states; ++s) {  // the slow state is the second half of state1
    void* stored = s == 1 ? slot.state2 : slot.state1;
    const int64_t at = first + (s == 2) * slot.count;
    if (coded) {
      codes[s] = static_cast<uint8_t*>(stored) + at;
      scales[s] = (s == 1 ? slot.absmax2 : slot.absmax1) + first / kPiece + (s == 2) * ceil_div(slot.count, kPiece);
      if (more && s < 2) (s ? g : p).prefetch(first + 2 * kPiece, kPiece);
      decode_bytes(o.tables[s == 1], codes[s], n, *scales[s], buffers[s]);
    }
    values[s] = coded ? buffers[s] : static_cast<float*>(stored) + at;
  }
  float* weights = p.read(first, n, p_buffer);
  (squares ? kRules<true> : kRules<false>)[o.rule](c, o.skip_zeros, coded, clip, n, g.read(first, n, g_buffer), weights,
                                                   values[0], values[1], values[2], scratch);
  if (squares) {
    squares[0] += sum_of_squares(weights, n), squares[1] += sum_of_squares(scratch, n);
    return;
  }
  if (o.stochastic) {
    uint16_t* to = p.halves(first);
    const uint32_t seed = slot.seed, start = first;
    for (int i = 0; i < n; ++i) to[i] = to_bfloat(weights[i], noise(seed, start + i));
  } else {
    p.write(first, n, weights);
  }
  for (int s = 0; coded && s < states; ++s) {
    uint8_t* __restrict out = codes[s];
    normalize(buffers[s], n, *scales[s] = largest(buffers[s], n), scratch);
    nearest_by_bucket(o.buckets[s == 1], scratch, n, out);
    if (s == 1)  // a positive v never becomes 0, or m would be divided by eps alone
      for (int i = 0; i < n; ++i) out[i] = std::max<uint8_t>(out[i], buffers[1][i] > 0);
  }
}

}  // namespace

// Steps `count` tensors, each with its factor in `clips` if there are any. Given `squares` [tiles, 2], which start at 0,
// it only measures.
QKIT_API void qkit_step(ParallelFor run, const Options* options, const Coefficients* coefficients, const Slot* slots,
                        int64_t count, int64_t tiles, const float* clips, double* squares) {
  for_each_task(run, tiles, 2, [&](int64_t tile) {
    const Slot* slot = std::partition_point(slots, slots + count, [&](auto& s) { return s.first_tile <= tile; }) - 1;
    const int64_t begin = (tile - slot->first_tile) * kTile, end = std::min(begin + kTile, slot->count);
    for (int64_t first = begin; first < end; first += kPiece)
      step_block(*options, *coefficients, *slot, first, clips ? clips[slot - slots] : 1,
                 squares ? squares + 2 * tile : nullptr);
  });
}
