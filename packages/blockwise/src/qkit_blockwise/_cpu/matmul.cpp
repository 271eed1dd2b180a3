// y = x Wᵀ for 4-bit and for int8 weights. Both x and W run along k, so every result is a dot product of two rows.
#include "../_runtime/native.h"
#include "../_runtime/product.h"
#include "../_runtime/vectors.h"
#include "codes.h"

using namespace qkit;

namespace {

// A panel is kRows rows of W, decoded kPanelBytes of each at a time into the L1 cache. It meets kTokens rows of x at once:
// with the operands, their sums fill the registers.
constexpr int kRows = 4, kTokens = kLanes == 16 ? 5 : 3, kPanelBytes = 4096;
template <class T>
constexpr int kDepth = kPanelBytes / sizeof(T);
constexpr int kTaskRows = 32;
constexpr int64_t kTaskWork = 1 << 17;  // products a thread: fewer are not worth waking it for

template <class Vector, class Sum, int Tokens, class W, class T, class Out>
void add_tile(const W (*panel)[kDepth<W>], int rows, int depth, const T* x, int64_t K, Out* y, int64_t N, Ahead ahead) {
  constexpr int kStep = sizeof(Vector) / sizeof(T);
  Sum sums[Tokens][kRows] = {};
  int k = 0;
  for (; k + kStep <= depth; k += kStep) {
    ahead.touch(k);
    Vector inputs[Tokens];
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) inputs[t] = load<Vector>(x + t * K + k);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector weights = load<Vector>(panel[r] + k);
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t) sums[t][r] = plus_products(sums[t][r], inputs[t], weights);
    }
  }
  Out totals[Tokens][kRows];
#pragma GCC unroll 32
  for (int i = 0; i < Tokens * kRows; ++i) totals[i / kRows][i % kRows] = total(sums[i / kRows][i % kRows]);
  for (int t = 0; t < Tokens; ++t)
    for (int r = 0; r < rows; ++r) {
      for (int i = k; i < depth; ++i) totals[t][r] += x[t * K + i] * panel[r][i];
      y[t * N + r] += totals[t][r];
    }
}

// Adds to `rows` columns of y. `fill(row, k, depth, out)` decodes part of a row of W, which lies at `source`.
template <class Vector, class Sum, class W, class T, class Out, class Fill>
void add_by_panels(const T* x, int64_t tokens, int64_t K, int rows, Out* y, int64_t N, Ahead source, Fill fill) {
  alignas(64) W panel[kRows][kDepth<W>];
  for (int64_t k = 0; k < K; k += kDepth<W>)
    for (int row = 0; row < rows; row += kRows) {
      const int depth = std::min<int64_t>(kDepth<W>, K - k), live = std::min(kRows, rows - row);
      for (int r = 0; r < kRows; ++r) fill(row + std::min(r, live - 1), k, depth, panel[r]);
      // Each tile prefetches a row of the next panel. With few tokens, some rows are left over.
      const Ahead next = source + (row + kRows < rows ? (row + kRows) * K + k : k + depth < K ? k + depth : rows * K);
      for (int r = ceil_div(tokens, kTokens); r < kRows; ++r)
        for (int i = 0; i < depth; i += 64) next.touch(r * K + i);
      for (int64_t t = 0; t < tokens; t += kTokens)
        wide::with_count<kTokens>(tokens - t, [&](auto count) {
          add_tile<Vector, Sum, count()>(panel, live, depth, x + t * K + k, K, y + t * N + row, N,
                                         next + t / kTokens % kRows * K);
        });
    }
}

// With so few tokens, weights go from the lookup straight into the products. K is a multiple of kRun.
constexpr int kDirectTokens = 3;

template <int Tokens>
void add_directly(const Coded& w, const Nibbles& nibbles, int64_t first, const float* x, int64_t K, float* y,
                  int64_t N) {
  Floats sums[Tokens] = {};
  for (int64_t k = 0; k < K; k += kSpan) {
    const int n = std::min<int64_t>(kSpan, K - k);
    const SpanScales scales(w, first + k, n);
    const uint8_t* bytes = w.codes + (first + k) / 2;
    for (int i = 0; i < n; i += kRun, bytes += kRun / 2) {
      Floats weights[kRunVectors];
      Ahead(bytes, 8, 2048).touch(0);
      nibbles.decode(bytes, weights);
      for (int t = 0; t < Tokens; ++t) {
        const float* inputs = x + t * K + k + i;
        Floats sum = weights[0] * load<Floats>(inputs);
        for (int j = 1; j < kRunVectors; ++j) sum = plus_products(sum, weights[j], load<Floats>(inputs + j * kLanes));
        sums[t] = plus_products(sums[t], sum, splat(scales.of(i)));
      }
    }
  }
  for (int t = 0; t < Tokens; ++t) y[t * N] += total(sums[t]);
}

// Adds to `rows` columns of y. Those rows of W start at its value number `first`.
void add_4bit(const Coded& w, const Nibbles& nibbles, int64_t first, int rows, const float* x, int64_t tokens,
              int64_t K, float* y, int64_t N) {
  if (tokens <= kDirectTokens && K % kRun == 0)
    wide::with_count<kDirectTokens>(tokens, [&](auto constant) {
      for (int r = 0; r < rows; ++r) add_directly<constant()>(w, nibbles, first + r * K, x, K, y + r, N);
    });
  else
    add_by_panels<Floats, Floats, float>(
        x, tokens, K, rows, y, N, Ahead(w.codes, 4, first),
        [&](int r, int64_t k, int depth, float* out) { decode_nibbles(w, nibbles, first + r * K + k, depth, out); });
}

struct Layer : Product {
  Coded w;
  const float* bias;
};

void prepare(const Product* layer, int64_t, const float* x, void* row, int64_t) {
  std::memcpy(row, x, layer->row_bytes);
}

void multiply(const Product* product, int64_t matrix, const void* x, int64_t tokens, int64_t row, float* y,
              int64_t stride) {
  const Layer& layer = *static_cast<const Layer*>(product);
  const int64_t first = matrix * layer.outputs + row, rows = std::min(layer.step, layer.outputs - row);
  for (int64_t t = 0; t < tokens; ++t)
    for (int64_t r = 0; r < rows; ++r) y[t * stride + row + r] = layer.bias ? layer.bias[first + r] : 0;
  add_4bit(layer.w, Nibbles(layer.w.table, layer.w.low_first), first * layer.inputs, int(rows),
           static_cast<const float*>(x), tokens, layer.inputs, y + row, stride);
}

// Rows `begin` to `end` of x and y belong to one matrix of a stack.
struct Segment {
  int64_t matrix, begin, end;
};

template <class Vector, class W, int Lift, class T>
void add_int8(ParallelFor run, const int8_t* w, int64_t N, int64_t K, int64_t tokens, const T* x, uint32_t* y) {
  for_each_task(run, ceil_div(N, kTaskRows), ceil_div(kTaskWork, kTaskRows * K), [&](int64_t task) {
    const int64_t row = task * kTaskRows;
    const int rows = std::min<int64_t>(kTaskRows, N - row);
    add_by_panels<Vector, Words, W>(x, tokens, K, rows, y + row, N, Ahead(w, 8, row * K),
                                    [&](int r, int64_t k, int depth, W* __restrict out) {
                                      const int8_t* from = w + (row + r) * K + k;
                                      for (int i = 0; i < depth; ++i) out[i] = from[i] + Lift;
                                    });
  });
}

}  // namespace

// Adds each segment's product to y.
QKIT_API void qkit_matmul_4bit(ParallelFor run, const Coded* coded, int64_t N, int64_t K, const Segment* segments,
                               int64_t count, const float* all_x, float* all_y) {
  const Coded& w = *coded;
  const Nibbles nibbles(w.table, w.low_first);
  // Segments alternate, so that each thread has an equal share of the long ones.
  for_each_task(run, count * ceil_div(N, kTaskRows), ceil_div(kTaskWork, kTaskRows * K), [&](int64_t task) {
    const Segment& segment = segments[task % count];
    const int64_t row = task / count * kTaskRows, first = (segment.matrix * N + row) * K;
    add_4bit(w, nibbles, first, std::min<int64_t>(kTaskRows, N - row), all_x + segment.begin * K,
             segment.end - segment.begin, K, all_y + segment.begin * N + row, N);
  });
}

QKIT_API void qkit_4bit_product(ParallelFor, Layer* layer) {
  layer->prepare = prepare, layer->multiply = multiply;
  layer->step = 2 * kTaskRows, layer->row_bytes = 4 * layer->inputs;
}

// Adds x Wᵀ to y. x holds int8 values, widened: AVX2's multiply-add of bytes saturates, and that of 16 bits is exact.
QKIT_API void qkit_matmul_int8(ParallelFor run, const int8_t* w, int64_t N, int64_t K, int64_t tokens, const int16_t* x,
                               uint32_t* y) {
  add_int8<Shorts, int16_t, 0>(run, w, N, K, tokens, x, y);
}

#if defined(__AVX512F__)
// Adds x (W + 128)ᵀ to y, modulo 2^32. Only for processors with VNNI.
QKIT_API void qkit_matmul_vnni(ParallelFor run, const int8_t* w, int64_t N, int64_t K, int64_t tokens, const int8_t* x,
                               uint32_t* y) {
  if (tokens != 1 || !K || K % sizeof(Bytes)) return add_int8<Bytes, uint8_t, 128>(run, w, N, K, tokens, x, y);
  // One token would read a panel once, so the weights go straight into the products.
  for_each_task(run, ceil_div(N, kRows), ceil_div(kTaskWork, kRows * K), [&](int64_t task) {
    const int64_t row = task * kRows, live = std::min<int64_t>(kRows, N - row);
    Words sums[kRows] = {};
    for (int64_t k = 0; k < K; k += sizeof(Bytes))
      for (int r = 0; r < kRows; ++r) {
        const int8_t* from = w + (row + std::min<int64_t>(r, live - 1)) * K + k;
        Ahead(from, 8, kRows * K).touch(0);
        sums[r] = plus_products(sums[r], load<Bytes>(x + k), load<Bytes>(from) ^ -128);
      }
    for (int r = 0; r < live; ++r) y[row + r] += total(sums[r]);
  });
}
#endif
