// Optimizer steps. A block of 256 goes through the L1 cache once: decode, rule, encode. `_rules.py` names the numbers.
#include "../_runtime/native.h"
#include "codes.h"

using namespace qkit;

namespace {

enum Rule : int64_t { kAdam, kAdemamix, kMomentum, kLion, kRms };
constexpr int kTile = 16 * kPiece, kAhead = 4 * kPiece;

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
  const float* tables[2];  // signed, unsigned
  const uint32_t* buckets[2];
};

// Advances the states m, v and slow, and returns the direction w. A rule with one state has only m.
template <Rule R>
inline Floats advance(const Coefficients& c, Floats g, Floats& m, Floats& v, Floats& slow) {
  if constexpr (R == kMomentum) {
    m = c.keep1 * m + c.take1 * g;
    return c.keep2 * m + c.take2 * g;
  } else if constexpr (R == kLion) {
    const Floats blend = c.keep1 * m + c.take1 * g;
    m = c.keep2 * m + c.take2 * g;
    return __builtin_convertvector((blend < 0) - (blend > 0), Floats) + blend * 0;  // which passes NaN and infinity on
  } else if constexpr (R == kRms) {
    m = c.keep1 * m + c.take1 * (g * g);
    return g / (square_root(m) + c.eps);
  } else {
    m = c.keep1 * m + c.take1 * g;
    v = c.keep2 * v + c.take2 * (g * g);
    if constexpr (R == kAdemamix) slow = c.keep3 * slow + c.take3 * g;
    return (R == kAdemamix ? m + c.mix * slow : m) / (square_root(v) + c.eps);
  }
}

constexpr int count_states(Rule rule) { return rule == kAdemamix ? 3 : rule == kAdam ? 2 : 1; }

// One block. Its arrays are a whole number of vectors long.
struct Block {
  float *p, *g, *states[3];
  float* w;  // if there is one, it receives the directions and nothing is stepped
  // For the Fused form of a rule, which reads codes and replaces each scale by the largest new magnitude.
  uint8_t* codes[3];
  float* scales[3];
};

// Fused, the lookups cost next to nothing: they run while the divider is busy.
template <Rule R, bool Fused>
void apply(const Options& o, const Coefficients c, const Block b, int n, float clip, Ahead ahead) {
  constexpr int kStates = count_states(R);
  const float shrink = 1 - c.lr * c.decoupled, stride = c.lr * c.rate * clip;
  const float* const tables[] = {o.tables[0], o.tables[1], o.tables[0]};
  const bool skip_zeros = !Fused && o.skip_zeros;
  float scales[3] = {};
  Ints tops[3] = {};
  for (int s = 0; Fused && s < kStates; ++s) scales[s] = *b.scales[s];
  for (int i = 0; i < n; i += kLanes) {
    ahead.touch(i);
    const Floats p = load<Floats>(b.p + i), g = load<Floats>(b.g + i);
    Floats next[3] = {};
#pragma GCC unroll 3
    for (int s = 0; s < kStates; ++s)
      next[s] = Fused ? look_up(tables[s], b.codes[s] + i) * scales[s] : load<Floats>(b.states[s] + i);
    const Floats w = advance<R>(c, c.grad_scale * g + c.coupled * p, next[0], next[1], next[2]);
    Floats moved = p * shrink - stride * w;
    if (!Fused && b.w) {
      store(b.w + i, skip_zeros ? (g == 0 ? Floats{} : w) : w);
      continue;
    }
    if (skip_zeros) {
      moved = g == 0 ? p : moved;
      for (int s = 0; s < kStates; ++s) next[s] = g == 0 ? load<Floats>(b.states[s] + i) : next[s];
    }
    store(b.p + i, moved);
#pragma GCC unroll 3
    for (int s = 0; s < kStates; ++s) {
      store(b.states[s] + i, next[s]);
      const Ints size = Ints(next[s]) & 0x7FFFFFFF;
      tops[s] = tops[s] > size ? tops[s] : size;
    }
  }
  for (int s = 0; Fused && s < kStates; ++s) *b.scales[s] = float_of(greatest(tops[s]));
}

template <bool Fused>
constexpr decltype(&apply<kAdam, Fused>) kRules[] = {apply<kAdam, Fused>, apply<kAdemamix, Fused>,
                                                     apply<kMomentum, Fused>, apply<kLion, Fused>, apply<kRms, Fused>};

// Calls a rule on n float32 values. Those past the last whole vector go through copies.
void apply_to(const Options& o, const Coefficients& c, const Block& b, int n, float clip, Ahead ahead) {
  const int whole = n / kLanes * kLanes;
  kRules<false>[o.rule](o, c, b, whole, clip, ahead);
  if (whole == n) return;
  float* const arrays[] = {b.g, b.p, b.states[0], b.states[1], b.states[2], b.w};
  float rest[6][kLanes] = {};
  for (int a = 0; a < 5; ++a)
    if (arrays[a]) std::copy(arrays[a] + whole, arrays[a] + n, rest[a]);
  const Block last{rest[1], rest[0], {rest[2], rest[3], rest[4]}, b.w ? rest[5] : nullptr, {}, {}};
  kRules<false>[o.rule](o, c, last, kLanes, clip, ahead);
  for (int a = 1; a < 6; ++a)
    if (arrays[a]) std::copy_n(rest[a], n - whole, arrays[a] + whole);
}

void rescale(const Block& b, int states, int n) {
  for (int s = 0; s < states; ++s) *b.scales[s] = largest(b.states[s], n);
}

// A state that is not finite would ruin its block's scale, so all states of that element become 0.
void drop_non_finite(const Block& b, int states, int n) {
  if (std::all_of(b.scales, b.scales + states, [](float* scale) { return is_finite(*scale); })) return;
  for (int i = 0; i < n; ++i)
    if (std::any_of(b.states, b.states + states, [&](float* state) { return !is_finite(state[i]); }))
      for (int s = 0; s < states; ++s) b.states[s][i] = 0;
  rescale(b, states, n);
}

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
  const bool coded = slot.absmax1, fused = coded && n % kLanes == 0 && !o.skip_zeros && !squares;
  float* weights = p.read(first, n, p_buffer);
  Block b{weights, g.read(first, n, g_buffer), {}, squares ? scratch : nullptr, {}, {}};
  for (int s = 0; s < states; ++s) {  // the slow state is the second half of state1
    void* stored = s == 1 ? slot.state2 : slot.state1;
    const int64_t at = first + (s == 2) * slot.count;
    b.states[s] = coded ? buffers[s] : static_cast<float*>(stored) + at;
    if (!coded) continue;
    b.codes[s] = static_cast<uint8_t*>(stored) + at;
    b.scales[s] = (s == 1 ? slot.absmax2 : slot.absmax1) + first / kPiece + (s == 2) * ceil_div(slot.count, kPiece);
    if (!fused) decode_bytes(o.tables[s == 1], b.codes[s], n, *b.scales[s], buffers[s]);
    for (int i = 0; i < n; i += 64) Ahead(stored, 8, at + kAhead).touch(i);
  }
  if (fused)
    kRules<true>[o.rule](o, c, b, n, clip, p.ahead(first + kAhead));
  else
    apply_to(o, c, b, n, clip, p.ahead(first + kAhead));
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
  if (!coded) return;
  if (!fused) rescale(b, states, n);
  drop_non_finite(b, states, n);
  for (int s = 0; s < states; ++s) {
    uint8_t* __restrict out = b.codes[s];
    nearest_by_bucket(o.buckets[s == 1], normalize(buffers[s], n, *b.scales[s], scratch), n, out,
                      g.ahead(first + kAhead));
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
