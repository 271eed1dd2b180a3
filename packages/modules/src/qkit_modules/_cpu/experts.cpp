// A mixture of experts, from the router's logits to the weighted sum.
#include "steps.h"

namespace qkit::wide {
namespace {

// The first of the largest, which is then struck out.
int64_t take_best(float* x, int64_t count) {
  float* best = std::max_element(x, x + count);
  *best = -INFINITY;
  return best - x;
}

// As `qkit_routing.select_experts`. The logits become the scores, and `spare` has room for twice as many.
void select(const Experts& step, float* scores, float* spare, int32_t* ids, float* weights) {
  const int64_t count = step.experts, size = count / step.n_group;
  const float most = *std::max_element(scores, scores + count);
  float sum = 0, *choice = spare, *worth = spare + count;
  for (int64_t i = 0; i < count; ++i) sum += scores[i] = step.sigmoid ? sigmoid(scores[i]) : std::exp(scores[i] - most);
  for (int64_t i = 0; i < count && !step.sigmoid; ++i) scores[i] /= sum;
  const auto value = [&](int64_t i) { return scores[i] + (step.correction ? step.correction[i] : 0); };
  for (int64_t i = 0; i < count; ++i) choice[i] = value(i);
  if (step.n_group > 1) {
    for (int64_t first = 0; first < count; first += size) {
      worth[first / size] = value(first + take_best(choice + first, size));
      if (step.correction && size > 1) worth[first / size] += value(first + take_best(choice + first, size));
    }
    std::fill_n(choice, count, -INFINITY);
    for (int64_t kept = 0; kept < step.topk_group; ++kept)
      for (int64_t first = size * take_best(worth, step.n_group), i = first; i < first + size; ++i)
        choice[i] = value(i);
  }
  sum = 0;
  for (int64_t j = 0; j < step.top_k; ++j) sum += weights[j] = scores[ids[j] = int32_t(take_best(choice, count))];
  for (int64_t j = 0; j < step.top_k; ++j) weights[j] *= float(step.scale) / (step.renormalize ? sum + 1e-20f : 1);
}

}  // namespace

// A pair is a token and one of its experts. `Program.experts` reserves the scratch memory that is carved up here.
void run(const Experts& step, const Pass& pass, Team& team) {
  const Product &up = *step.up, &down = *step.down;
  const int64_t rows = pass.rows(), k = step.top_k, pairs = rows * k;
  float* free = reinterpret_cast<float*>(pass.scratch + pairs * std::max(up.row_bytes, down.row_bytes));
  const auto floats = [&](int64_t count) { return (free += count) - count; };
  const auto integers = [&](int64_t count) { return reinterpret_cast<int32_t*>(floats(count)); };
  float *wide = floats(pairs * std::max(up.outputs, down.outputs)), *narrow = floats(pairs * down.inputs);
  float *weights = floats(pairs), *spare = floats(rows * 2 * step.experts);
  int32_t *ids = integers(pairs), *places = integers(pairs), *used = integers(pairs);
  int32_t *counts = integers(step.experts), *starts = integers(step.experts);

  team.each(rows, [&](int64_t row) {
    float* logits = pass.registers[step.logits] + row * step.experts;
    select(step, logits, spare + row * 2 * step.experts, ids + row * k, weights + row * k);
  });
  std::fill_n(counts, step.experts, 0);
  for (int64_t pair = 0; pair < pairs; ++pair) places[pair] = counts[ids[pair]]++;
  int64_t active = 0;
  for (int32_t expert = 0, start = 0; expert < step.experts; start += counts[expert++])
    if (starts[expert] = start; counts[expert]) used[active++] = expert;
  for (int64_t pair = 0; pair < pairs; ++pair) places[pair] += starts[ids[pair]];

  // Leaves the pairs' results in `wide`, sorted by expert.
  const auto multiply = [&](const Product& stack, auto input) {
    team.each(pairs, [&](int64_t pair) {
      stack.prepare(&stack, ids[pair], input(pair), pass.scratch + places[pair] * stack.row_bytes, counts[ids[pair]]);
    });
    const int64_t tasks = ceil_div(stack.outputs, stack.step);
    team.each(active * tasks, [&](int64_t task) {
      const int64_t expert = used[task / tasks];
      stack.multiply(&stack, expert, pass.scratch + starts[expert] * stack.row_bytes, counts[expert],
                     task % tasks * stack.step, wide + starts[expert] * stack.outputs, stack.outputs);
    });
  };
  multiply(up, [&](int64_t pair) { return pass.registers[step.source] + pair / k * up.inputs; });
  multiply(down, [&](int64_t pair) {
    activate(step.activation, wide + places[pair] * up.outputs, down.inputs, narrow + pair * down.inputs);
    return narrow + pair * down.inputs;
  });
  team.each(rows, [&](int64_t row) {
    float* y = pass.registers[step.target] + row * down.outputs;
    std::fill_n(y, down.outputs, 0.0f);
    for (int64_t pair = row * k; pair < (row + 1) * k; ++pair) {
      const float *own = wide + places[pair] * down.outputs, weight = weights[pair];
      for (int64_t i = 0; i < down.outputs; ++i) y[i] += weight * own[i];
    }
  });
}

}  // namespace qkit::wide
