// Decoding into a dense panel, and fused with a product for a few rows of x.
#include "../_runtime/native.h"
#include "matrix.h"

namespace qkit {

constexpr int64_t kMostBatch = 8;           // `FUSED_BATCH` in kernels.py
constexpr int64_t kGrainWeights = 1 << 15;  // below this, waking a thread costs more than it saves

// Writes `count` rows of groups, from row `first` on, with the padded width.
QKIT_API void qkit_decode(ParallelFor run, const Spec* spec, const uint8_t* trellis, const float* tlut, float* out,
                          int64_t first, int64_t count) {
  const Matrix m(*spec, trellis, tlut);
  const int64_t rows = m.group_rows(), columns = m.group_columns(), stride = m.across * columns;
  parallel(run, count * m.across, kGrainWeights / (rows * columns) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g)
      m.decode(first * m.across + g, out + g / m.across * rows * stride + g % m.across * columns, stride);
  });
}

// y [batch, out_features] = x [batch, padded width] times the transposed matrix, which is in the kernel layout.
QKIT_API void qkit_matmul(ParallelFor run, const Spec* spec, const uint8_t* trellis, const float* tlut, const float* x,
                          float* y, int64_t batch, int64_t out_features) {
  const Matrix m(*spec, trellis, tlut);
  constexpr int kVectors = 32 / Vec::width;
  parallel(run, m.down, kGrainWeights / (1024 * m.across) + 1, [&](int64_t begin, int64_t end) {
    alignas(64) float weights[32][32], sums[kMostBatch][32][kPartialSums];
    for (int64_t strip = begin; strip < end; ++strip) {
      std::memset(sums, 0, batch * sizeof sums[0]);
      for (int64_t j = 0; j < m.across; ++j) {
        if (batch == 1 && m.can_accumulate()) {
          m.accumulate(strip * m.across + j, x + 32 * j, sums[0]);
          continue;
        }
        m.decode(strip * m.across + j, weights[0], 32);
        for (int64_t b = 0; b < batch; ++b) {
          Vec inputs[kVectors];
          for (int i = 0; i < kVectors; ++i) inputs[i] = Vec::load(x + (b * m.across + j) * 32 + i * Vec::width);
          for (int row = 0; row < 32; ++row) {
            Vec sum = Vec::load(sums[b][row]);
            for (int i = 0; i < kVectors; ++i)
              sum = sum.plus_product(inputs[i], Vec::load(weights[row] + i * Vec::width));
            sum.store(sums[b][row]);
          }
        }
      }
      for (int64_t b = 0; b < batch; ++b)
        for (int64_t row = 0; row < std::min<int64_t>(32, out_features - 32 * strip); ++row) {
          float total = 0;
          for (const float part : sums[b][row]) total += part;
          y[b * out_features + 32 * strip + row] = total;
        }
    }
  });
}

}  // namespace qkit
