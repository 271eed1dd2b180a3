// One Viterbi pass over a bitshift trellis.
//
// Write a state as s = d * G + j, with G = 2^(L - k) overlaps j and 2^k branches d. Only the best cost of each
// overlap survives a step:   best[t + 1][j] = min over d of best[t][s >> k] + error_t(s).
// All of `best` is kept, and the trace-back recomputes each arg-min from it, so the hot loop tracks no index.
#include <cmath>
#include <limits>
#include <utility>

#include "../_runtime/native.h"
#include "simd.h"

namespace qkit {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kTogether = 4;  // sequences that share each table load. Eight gain nothing on Zen 4
constexpr int kSlack = 16;    // floats that `stretch` may read past the last overlap

struct Search {
  const float* values;     // [2^L, V]
  const float* x;          // [rows, steps * V]
  const int32_t* overlap;  // [rows], or null for free ends
  int32_t* states;         // [rows, steps]
  int64_t steps;
  int L, k, V;
  int64_t overlaps() const { return int64_t{1} << (L - k); }
  int64_t history() const { return (steps + 1) * overlaps() + kSlack; }
};

using Choice = std::pair<float, int64_t>;  // cost and state: the pair's order is the tie rule

// Lays the table out twice: as `advance` reads it, [vector of j][d][V components, then |c|^2][lane],
// and after that as `cheapest` does, [j][component][d].
void arrange(const Search& p, int width, float* table) {
  float* branches = table + ((p.V + int64_t{1}) << p.L);
  for (int64_t j = 0; j < p.overlaps(); ++j)
    for (int v = 0; v < p.V; ++v)
      for (int64_t d = 0; d < (int64_t{1} << p.k); ++d) *branches++ = p.values[(d * p.overlaps() + j) * p.V + v];
  for (int64_t j = 0; j < p.overlaps(); j += width)
    for (int64_t d = 0; d < (int64_t{1} << p.k); ++d, table += (p.V + 1) * width)
      for (int lane = 0; lane < width; ++lane) {
        const float* c = p.values + (d * p.overlaps() + j + lane) * p.V;
        float norm = 0;
        for (int v = 0; v < p.V; ++v) norm += c[v] * c[v], table[v * width + lane] = c[v];
        table[p.V * width + lane] = norm;
      }
}

// One step for S sequences. The error is |c|^2 - 2 c.x; |x|^2 joins after the minimum, to keep the costs small.
// kV is V where that is 1 or 2, and otherwise 0.
template <class W, int S, int kV, bool kStretch>
void advance(const Search& p, const float* table, const float* x, float* best) {
  const int V = kV ? kV : p.V, k = p.k;
  const int64_t G = p.overlaps(), T = p.steps * V, history = p.history();
  W slope[S][2], offset[S];
  for (int q = 0; q < S; ++q) {
    float norm = 0;
    for (int v = 0; v < V; ++v) norm += x[q * T + v] * x[q * T + v];
    for (int v = 0; v < kV; ++v) slope[q][v] = W::all(-2 * x[q * T + v]);
    offset[q] = W::all(norm);
  }
  for (int64_t j = 0; j < G; j += W::width) {
    W least[S];
    for (int q = 0; q < S; ++q) least[q] = W::all(kInfinity);
    for (int64_t s = j; s < (G << k); s += G, table += (V + 1) * W::width) {
      const float* before = best + (s >> k);
      const W norm = W::load(table + V * W::width);
#pragma GCC unroll 4
      for (int q = 0; q < S; ++q) {
        W cost = norm + (kStretch ? W::stretch(before + q * history, k) : W::all(before[q * history]));
        for (int v = 0; v < V; ++v)
          cost = cost.plus_product(W::load(table + v * W::width), kV ? slope[q][v] : W::all(-2 * x[q * T + v]));
        least[q] = least[q].least(cost);
      }
    }
    for (int q = 0; q < S; ++q) (least[q] + offset[q]).store(best + q * history + G + j);
  }
}

// The cheapest state at step t whose low bits are the overlap j; a tie goes to the smallest.
template <class W>
Choice cheapest(const Search& p, const float* branches, const float* x, const float* best, int64_t j) {
  const int64_t count = int64_t{1} << p.k, G = p.overlaps();
  const float* table = branches + j * p.V * count;
  const int shared = 2 * p.k - p.L;  // where positive, 2^shared neighbouring branches have one predecessor
  W least = W::all(kInfinity), where = W::all(0);
  for (int64_t d = 0; d < count; d += W::width) {
    float before[W::width];
    if (shared < 0)
      for (int i = 0; i < W::width; ++i) before[i] = best[((d + i) * G + j) >> p.k];
    W error = W::all(0);
    for (int v = 0; v < p.V; ++v) {
      const W gap = W::load(table + v * count + d) - W::all(x[v]);
      error = error.plus_product(gap, gap);
    }
    const W cost = error + (shared < 0 ? W::load(before) : W::stretch(best + (d >> shared), shared));
    where = cost.if_less(least, W::all(static_cast<float>(d / W::width)), where);
    least = least.least(cost);
  }
  // No branch here depends on a cost: it would be mispredicted at every step.
  float costs[W::width], vectors[W::width], lowest = kInfinity;
  least.store(costs), where.store(vectors);
  for (int i = 0; i < W::width; ++i) lowest = std::min(lowest, costs[i]);
  uint32_t branch = ~0u;
  for (int i = 0; i < W::width; ++i)
    branch = std::min(branch, (static_cast<int32_t>(vectors[i]) * W::width + i) | -uint32_t{costs[i] != lowest});
  return {lowest, branch == ~0u ? j : branch * G + j};
}

// The costliest overlap that may still end the best path. `advance` and `cheapest` round differently.
float limit(const Search& p, const float* x, const float* ends) {
  float lowest = kInfinity, norm = 0;
  for (int64_t j = 0; j < p.overlaps(); ++j) lowest = std::min(lowest, ends[j]);
  for (int v = 0; v < p.V; ++v) norm += x[v] * x[v];
  return lowest + 1e-4f * (std::abs(lowest) + norm);
}

void trace_back(const Search& p, const float* branches, const float* best, int64_t row) {
  const auto pick = (int64_t{1} << p.k) < Vec::width ? cheapest<Plain<1>> : cheapest<Vec>;
  const int64_t G = p.overlaps(), last = p.steps - 1;
  const float* x = p.x + row * p.steps * p.V;
  const auto at = [&](int64_t t, int64_t j) { return pick(p, branches, x + t * p.V, best + t * G, j); };
  Choice choice = at(last, p.overlap ? p.overlap[row] & (G - 1) : 0);
  if (!p.overlap) {
    const float *ends = best + p.steps * G, most = limit(p, x + last * p.V, ends);
    for (int64_t j = 1; j < G; ++j)
      if (!(ends[j] > most)) choice = std::min(choice, at(last, j));
  }
  for (int64_t t = last; t >= 0; --t) {
    p.states[row * p.steps + t] = static_cast<int32_t>(choice.second);
    if (t) choice = at(t - 1, choice.second >> p.k);
  }
}

template <class W, int S, int kV>
void search(const Search& p, const float* table, int64_t row, float* scratch) {
  const int64_t G = p.overlaps(), T = p.steps * p.V;
  for (int q = 0; q < S; ++q) {
    float* best = scratch + q * p.history();
    std::fill(best, best + G, p.overlap ? kInfinity : 0.0f);
    if (p.overlap) best[p.overlap[row + q] & (G - 1)] = 0;
  }
  const auto step = (int64_t{1} << p.k) < W::width ? advance<W, S, kV, true> : advance<W, S, kV, false>;
  for (int64_t t = 0; t < p.steps - (p.overlap != nullptr); ++t)
    step(p, table, p.x + row * T + t * p.V, scratch + t * G);
  for (int q = 0; q < S; ++q) trace_back(p, table + ((p.V + int64_t{1}) << p.L), scratch + q * p.history(), row + q);
}

template <class W, int kV>
void search_all(ParallelFor run, const Search& p, int64_t rows, int64_t workers, float* table, float* scratch) {
  arrange(p, W::width, table);
  parallel(run, workers, 1, [&](int64_t begin, int64_t end) {
    float* own = scratch + begin * kTogether * p.history();
    int64_t row = rows * begin / workers;
    const int64_t stop = rows * end / workers;
    for (; row + kTogether <= stop; row += kTogether) search<W, kTogether, kV>(p, table, row, own);
    if (row + 2 <= stop) search<W, 2, kV>(p, table, row, own), row += 2;
    if (row < stop) search<W, 1, kV>(p, table, row, own);
  });
}

}  // namespace

// Floats of scratch that `qkit_viterbi` needs.
QKIT_API int64_t qkit_viterbi_scratch(ParallelFor, int64_t steps, int64_t L, int64_t k, int64_t V, int64_t workers) {
  const Search p{nullptr, nullptr, nullptr, nullptr, steps, int(L), int(k), int(V)};
  return ((2 * V + 1) << L) + workers * kTogether * p.history();
}

QKIT_API void qkit_viterbi(ParallelFor run, const float* values, const float* x, const int32_t* overlap,
                           int32_t* states, float* scratch, int64_t rows, int64_t steps, int64_t L, int64_t k,
                           int64_t V, int64_t workers) {
  const Search p{values, x, overlap, states, steps, int(L), int(k), int(V)};
  const auto all = p.overlaps() < Vec::width ? search_all<Plain<1>, 0>
                   : V == 1                  ? search_all<Vec, 1>
                   : V == 2                  ? search_all<Vec, 2>
                                             : search_all<Vec, 0>;
  all(run, p, rows, workers, scratch, scratch + ((2 * V + 1) << L));
}

}  // namespace qkit
