// A linear layer, or a stack of them, that one package's C++ offers to another's. `Product` in native.py makes it.
// Its functions run on the caller's thread, and any number of threads may call them at once.
#pragma once
#include <cstdint>

namespace qkit {

// A package's own description of the weights follows these fields.
struct Product {
  // Turns a row of `inputs` floats into `row_bytes` bytes, a multiple of 16, which must be aligned so too.
  // `count` is how many rows `multiply` will get together with it.
  void (*prepare)(const Product*, int64_t matrix, const float* x, void* row, int64_t count);
  // Writes `step` of the columns of y from `first` on, or as many as there are, for rows that lie one after another.
  void (*multiply)(const Product*, int64_t matrix, const void* rows, int64_t count, int64_t first, float* y,
                   int64_t y_stride);
  int64_t step, row_bytes, outputs, inputs;
};

}  // namespace qkit
