// Blockwise encoding and decoding.
#include "../_runtime/native.h"
#include "codes.h"

using namespace qkit;

namespace {

constexpr int64_t kGrain = 8;  // spans a thread: fewer are not worth waking it for

// How to find the nearest code: a table's midpoints in ascending order, and the code at each position between them.
struct Search {
  const float* midpoints;
  const uint8_t* order;     // null if each position is its code
  const uint32_t* buckets;  // null unless the table is of 256 and has them
  Bisection bisection;      // for a table of 16
};

void encode_bytes(const Search& search, Scaled u, int n, uint8_t* codes, Ahead ahead) {
  if (search.buckets)
    nearest_by_bucket(search.buckets, u, n, codes, ahead);
  else
    for (int i = 0; i < n; ++i) {
      int position = 0;
      for (int step = 128; step; step /= 2)
        position += (search.midpoints[position + step - 1] < u.values[i] * u.factor) * step;
      codes[i] = position;
    }
  if (search.order)
    for (int i = 0; i < n; ++i) codes[i] = search.order[codes[i]];
}

void encode_nibbles(const Search& search, Scaled u, int n, uint8_t* __restrict bytes, Ahead ahead) {
  alignas(64) int32_t codes[kPiece];
  const auto positions = [&](Floats values) { return search.bisection(values * u.factor); };
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) ahead.touch(i), store(codes + i, positions(load<Floats>(u.values + i)));
  if (Floats rest{}; i < n) {  // an odd count ends in the code of zero
    std::memcpy(&rest, u.values + i, 4 * (n - i));
    store(codes + i, positions(rest));
  }
  const int count = (n + 1) / 2;
  if (search.order)
    for (int i = 0; i < count; ++i) bytes[i] = search.order[codes[2 * i]] << 4 | search.order[codes[2 * i + 1]];
  else
    for (int i = 0; i < count; ++i) bytes[i] = codes[2 * i] << 4 | codes[2 * i + 1];
}

}  // namespace

QKIT_API void qkit_encode(ParallelFor run, void* data, Dtype dtype, int64_t count, int64_t blocksize, int64_t bits,
                          const float* midpoints, const uint8_t* order, const uint32_t* buckets, uint8_t* codes,
                          float* absmax) {
  const Elements x{data, dtype};
  const Search search{midpoints, order, buckets, Bisection(midpoints)};
  // A task is as many whole blocks as fill a piece, or one larger block.
  const int64_t blocks = std::max<int64_t>(kPiece / blocksize, 1), length = blocks * blocksize;
  for_each_task(run, ceil_div(count, length), ceil_div(kGrain * kSpan, length), [&](int64_t task) {
    alignas(64) float buffer[kPiece], spare[kPiece];
    const int64_t begin = task * length, end = std::min(begin + length, count);
    float* scale = absmax + task * blocks;
    if (blocks == 1) {
      *scale = 0;
      const int64_t step = dtype == kFloat32 ? kSpan : kPiece;  // float32 needs no buffer
      for (int64_t first = begin; first < end; first += step) {
        const int n = std::min(step, end - first);
        *scale = largest(x.read(first, n, buffer), n, *scale);
      }
    }
    for (int64_t first = begin; first < end; first += kPiece) {
      const int n = std::min<int64_t>(kPiece, end - first);
      const float* values = x.read(first, n, buffer);
      const int size = blocks == 1 ? n : blocksize;
      for (int i = 0, b = 0; blocks > 1 && i < n; i += size, ++b) scale[b] = largest(values + i, std::min(size, n - i));
      for (int i = 0, b = 0; i < n; i += size, ++b) {
        const int live = std::min(size, n - i);
        const Scaled u = normalize(values + i, live, scale[b], spare);
        if (bits == 8)
          encode_bytes(search, u, live, codes + first + i, x.ahead(first + i + kSpan));
        else
          encode_nibbles(search, u, live, codes + (first + i) / 2, x.ahead(first + i + kSpan));
      }
    }
  });
}

// Decodes the `count` values from `start` on.
QKIT_API void qkit_decode(ParallelFor run, const Coded* coded, int64_t bits, int64_t start, int64_t count, void* data,
                          Dtype dtype) {
  const Coded& w = *coded;
  const Elements out{data, dtype};
  const Nibbles nibbles(w.table, w.low_first);
  for_each_task(run, ceil_div(count, kSpan), kGrain, [&](int64_t task) {
    alignas(64) float buffer[kSpan];
    const int64_t first = start + task * kSpan;
    const int n = std::min<int64_t>(kSpan, count - task * kSpan);
    float* values = out.place(task * kSpan, buffer);
    if (bits == 4) decode_nibbles(w, nibbles, first, n, values);
    for (int64_t i = 0, block = first / w.blocksize; bits == 8 && i < n; ++block) {
      const int size = std::min(n - i, (block + 1) * w.blocksize - first - i);
      float nested;
      decode_bytes(w.table, w.codes + first + i, size, *w.scales(block, 1, &nested), values + i);
      i += size;
    }
    out.write(task * kSpan, n, values);
  });
}
