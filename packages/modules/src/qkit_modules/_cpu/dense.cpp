// A dense float32 matrix as a `Product`. It is for a few rows, where reading the weights is all that takes time.
#include "steps.h"

namespace qkit::wide {
namespace {

struct Dense : Product {
  const float *weight, *bias;
};

void prepare(const Product* product, int64_t, const float* x, void* row, int64_t) {
  std::memcpy(row, x, 4 * product->inputs);
}

void multiply(const Product* product, int64_t matrix, const void* rows, int64_t count, int64_t first, float* y,
              int64_t y_stride) {
  const Dense& dense = *static_cast<const Dense*>(product);
  const int64_t inputs = dense.inputs, whole = inputs / (4 * kLanes) * (4 * kLanes);
  for (int64_t output = first; output < std::min(first + dense.step, dense.outputs); ++output) {
    const float* w = dense.weight + (matrix * dense.outputs + output) * inputs;
    for (int64_t row = 0; row < count; ++row) {
      const float* x = static_cast<const float*>(rows) + row * dense.row_bytes / 4;
      Floats sums[4] = {};
      for (int64_t i = 0; i < whole; i += 4 * kLanes)
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          if (j * kLanes % 16 == 0) __builtin_prefetch((const void*)(uintptr_t(w + i + j * kLanes) + 2048));
          sums[j] += load(w + i + j * kLanes) * load(x + i + j * kLanes);
        }
      for (int64_t i = whole; i < inputs; i += kLanes)
        sums[0] += load_up_to(w + i, inputs - i) * load_up_to(x + i, inputs - i);
      y[row * y_stride + output] = total(sums[0] + sums[1] + (sums[2] + sums[3])) +
                                   (dense.bias ? dense.bias[matrix * dense.outputs + output] : 0);
    }
  }
}

}  // namespace

QKIT_API void qkit_dense_product(ParallelFor, Dense* dense) {
  dense->prepare = prepare, dense->multiply = multiply;
  dense->step = ceil_div(1 << 16, dense->inputs), dense->row_bytes = 16 * ceil_div(dense->inputs, 4);
}

}  // namespace qkit::wide
