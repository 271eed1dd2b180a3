// out = post * M (pre * x) + bias, for M = (F kron Sylvester) / sqrt(n) on each shard of each row.
#include <cmath>

#include "../_runtime/native.h"
#include "simd.h"

namespace qkit {
namespace {

template <class W>
void butterflies(float* x, int64_t n, int64_t span) {
  for (int64_t start = 0; start < n; start += 2 * span)
    for (float* p = x + start; p < x + start + span; p += W::width) {
      const W low = W::load(p), high = W::load(p + span);
      (low + high).store(p), (low - high).store(p + span);
    }
}

// The first stage at a span known to the compiler, which can then vectorise across blocks.
template <int kSpan>
void short_butterflies(float* x, int64_t n, int64_t width) {
  if (kSpan < width && kSpan < Vec::width) butterflies<Plain<kSpan>>(x, n, kSpan);
}

// out [order, width] = factor [order, order] times x [order, width]; kRows rows at once hide the latency of a sum.
template <class W, int kRows>
void mix(const float* factor, const float* x, float* out, int64_t order, int64_t width) {
  for (int64_t i = 0; i < order; i += kRows)
    for (int64_t at = 0; at < width; at += W::width) {
      W sum[kRows];
      for (int r = 0; r < kRows; ++r) sum[r] = W::all(0);
      for (int64_t j = 0; j < order; ++j)
        for (int r = 0; r < kRows; ++r)
          sum[r] = sum[r].plus_product(W::all(factor[(i + r) * order + j]), W::load(x + j * width + at));
      for (int r = 0; r < kRows; ++r) sum[r].store(out + (i + r) * width + at);
    }
}

}  // namespace

// x is [rows, shards * n]; rows of `out` are out_stride apart; `scratch` holds workers * n floats.
QKIT_API void qkit_transform(ParallelFor run, const float* x, const float* pre, const float* post, const float* bias,
                             const float* factor, float* out, float* scratch, int64_t rows, int64_t shards, int64_t n,
                             int64_t order, int64_t out_stride, int64_t workers) {
  const int64_t width = n / order, count = rows * shards;
  const float norm = static_cast<float>(1 / std::sqrt(static_cast<double>(n)));
  const auto apply = width < Vec::width ? mix<Plain<1>, 1> : order % 4 ? mix<Vec, 1> : mix<Vec, 4>;
  parallel(run, workers, 1, [&](int64_t begin, int64_t end) {
    float* own = scratch + begin * n;
    for (int64_t item = count * begin / workers; item < count * end / workers; ++item) {
      const int64_t shard = item % shards * n;
      const float* from = x + item * n;
      float* to = out + item / shards * out_stride + shard;
      for (int64_t i = 0; i < n; ++i) own[i] = from[i] * (pre ? pre[shard + i] * norm : norm);
      short_butterflies<1>(own, n, width), short_butterflies<2>(own, n, width);
      short_butterflies<4>(own, n, width), short_butterflies<8>(own, n, width);
      for (int64_t span = Vec::width; span < width; span *= 2) butterflies<Vec>(own, n, span);
      apply(factor, own, to, order, width);
      if (post)
        for (int64_t i = 0; i < n; ++i) to[i] *= post[shard + i];
      if (bias)
        for (int64_t i = 0; i < n; ++i) to[i] += bias[shard + i];
    }
  });
}

}  // namespace qkit
