// Attention over the cache. The lanes of a vector are queries that read the same keys: a group's heads, token by token.
// So no sum runs across lanes, and one kernel serves a prompt and a step, which waits for the cache either way.
#include "storage.h"

namespace qkit::wide {
namespace {

constexpr int kWidest = 512;          // `WIDEST_HEAD` of parts.py
constexpr int kKeys = 64, kSums = 8;  // keys whose shares are kept at a time, and sums that are in registers

void turn(const Attend& step, const float* cos, float* x) {
  const int64_t half = step.rotated / 2;
  const auto each_pair = [&](int64_t stride, float* __restrict low, float* __restrict high) QKIT_LAMBDA {
    for (int64_t i = 0; i < half; ++i) {
      const float a = low[i * stride], b = high[i * stride];
      low[i * stride] = a * cos[i] - b * cos[half + i], high[i * stride] = b * cos[i] + a * cos[half + i];
    }
  };
  step.paired ? each_pair(2, x, x + 1) : each_pair(1, x, x + half);
}

// Norms and turns a token's queries in place, and stores its keys and values.
void enter(const Attend& step, const Pass& pass, int64_t row) {
  const int64_t batch = row / pass.tokens, place = pass.filled[batch] + row % pass.tokens, width = step.width;
  const float* angles = pass.angles + std::max<int64_t>(place - pass.padding[batch], 0) * pass.angle_width + step.table;
  float* x = pass.registers[step.source] + row * step.stride;
  for (int64_t head = 0; head < step.heads; ++head) {
    float* q = x + head * (1 + step.gated) * width;
    if (step.q_norm) normalize(q, width, step.q_norm, step.eps, q);
    turn(step, angles, q);
  }
  for (int64_t head = 0; head < step.kv_heads && !step.shares; ++head) {
    float key[kWidest], value[kWidest];
    std::copy_n(x + (step.keys + head) * width, width, key);
    std::copy_n(x + (step.values + head) * width, width, value);
    if (step.k_norm) normalize(key, width, step.k_norm, step.eps, key);
    if (step.norms_values) normalize(value, width, nullptr, step.eps, value);
    turn(step, angles, key);
    if (step.balance) {
      const Balance balance(step, head);
      const float* usual = place == pass.padding[batch] ? balance.first : balance.usual;
      for (int64_t i = 0; i < width; ++i) key[i] = (key[i] - usual[i]) / balance.spread[i];
    }
    Head(step, pass, batch, head, Head::kKeys).write(place, key);
    Head(step, pass, batch, head, Head::kValues).write(place, value);
  }
}

void attend(const Attend& step, const Pass& pass, int64_t batch, int64_t kv_head, int64_t first) {
  const int64_t group = step.heads / step.kv_heads, width = step.width;
  const int count = int(std::min<int64_t>(kLanes, pass.tokens * group - first));
  const auto row_of = [&](int lane) { return batch * pass.tokens + (first + lane) / group; };
  const auto head_of = [&](int lane) { return kv_head * group + (first + lane) % group; };
  const auto query_of = [&](int lane) {
    return pass.registers[step.source] + row_of(lane) * step.stride + head_of(lane) * (1 + step.gated) * width;
  };
  Floats queries[kWidest], sums[kWidest], most = Floats{} - 3e38f, weight = {};
  Floats at_start = {};  // what the scores of a text's first key lack
  std::fill_n(queries, width, Floats{}), std::fill_n(sums, width, Floats{});
  Ints oldest = {}, newest = {};
  for (int lane = 0; lane < count; ++lane) {
    const int64_t place = pass.filled[batch] + (first + lane) / group;
    newest[lane] = int32_t(place);  // padding sees only itself
    oldest[lane] = int32_t(std::min(std::max<int64_t>(place - step.window + 1, pass.padding[batch]), place));
    float *q = query_of(lane), lacking = 0;  // as every score does
    if (step.balance) {
      const Balance balance(step, kv_head);
      float further = 0;
      for (int64_t i = 0; i < width; ++i) {
        lacking += q[i] * balance.usual[i], further += q[i] * (balance.first[i] - balance.usual[i]);
        q[i] *= balance.spread[i];
      }
      at_start[lane] = further * float(step.scale);
      rotate(step, q);
    }
    for (int64_t i = 0; i < width; ++i) queries[i][lane] = q[i] * float(step.scale);
    if (step.sinks) most[lane] = step.sinks[head_of(lane)] - lacking * float(step.scale), weight[lane] = 1;
  }

  const Head keys(step, pass, batch, kv_head, Head::kKeys), values(step, pass, batch, kv_head, Head::kValues);
  // While kSums keys are scored, their values are fetched, and as many keys from `lead` places on.
  const int ahead = step.balance ? kSums * int(step.bits) / 8 : 4 * kSums, lead = step.balance ? kKeys : 2 * kSums;
  float buffer[kKeys * kWidest];
  for (int start = oldest[0], end = newest[count - 1] + 1, length; start < end; start += length) {
    const int64_t place = start % keys.places;
    length = int(std::min<int64_t>({kKeys, end - start, keys.places - place}));
    const float* rows = keys.read(place, length, buffer);
    Floats shares[kKeys], highest = most;
    for (int at = 0; at < length; at += kSums) {
      const float* own[kSums];
      Floats scores[kSums] = {};
      for (int j = 0; j < kSums; ++j) own[j] = rows + std::min(at + j, length - 1) * width;
      for (int64_t i = 0; i < width; ++i) {
        __builtin_prefetch((const void*)(values.address(place + at) + ahead * i));
        __builtin_prefetch((const void*)(keys.address(place + at + lead) + ahead * i));
#pragma GCC unroll 8
        for (int j = 0; j < kSums; ++j) scores[j] += queries[i] * own[j][i];
      }
#pragma GCC unroll 8
      for (int j = 0; j < kSums; ++j) {
        if (start + at + j == pass.padding[batch]) scores[j] += at_start;
        shares[at + j] = (oldest <= start + at + j) & (newest >= start + at + j) & (at + j < length ? -1 : 0)
                             ? scores[j]
                             : -INFINITY;
        highest = larger(shares[at + j], highest);
      }
    }
    rows = values.read(place, length, buffer);
    const Floats fade = exponential(most - highest);
    most = highest, weight *= fade;
    for (int at = 0; at < length; ++at) weight += shares[at] = exponential(shares[at] - most);
    for (int64_t i = 0; i < width; i += kSums)
      with_count<kSums>(width - i, [&](auto features) {
        constexpr int kCount = features();
        Floats part[kCount];
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) part[j] = sums[i + j] * fade;
        const float* value = rows + i;
        for (int at = 0; at < length; ++at)
#pragma GCC unroll 8
          for (int j = 0; j < kCount; ++j) part[j] += shares[at] * value[at * width + j];
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) sums[i + j] = part[j];
      });
  }

  for (int lane = 0; lane < count; ++lane) {
    float* out = pass.registers[step.target] + (row_of(lane) * step.heads + head_of(lane)) * width;
    const float factor = 1 / weight[lane];
    for (int64_t i = 0; i < width; ++i) out[i] = sums[i][lane] * factor;
    if (step.balance) rotate(step, out);
    for (int64_t i = 0; step.gated && i < width; i += kLanes) {
      const Floats gates = sigmoid(load_up_to(query_of(lane) + width + i, width - i));
      store_up_to(out + i, width - i, load_up_to(out + i, width - i) * gates);
    }
  }
}

}  // namespace

void run(const Attend& step, const Pass& pass, Team& team) {
  team.each(pass.rows(), [&](int64_t row) { enter(step, pass, row); });
  const int64_t tiles = ceil_div(pass.tokens * step.heads / step.kv_heads, kLanes);
  team.each(pass.batch * step.kv_heads * tiles, [&](int64_t task) {
    attend(step, pass, task / tiles / step.kv_heads, task / tiles % step.kv_heads, (tiles - 1 - task % tiles) * kLanes);
  });
}

}  // namespace qkit::wide
