// One head of a block's keys or values, as `decoding/storage.py` lays them out and rounds them.
#pragma once
#include <algorithm>

#include "steps.h"

namespace qkit::wide {

// It is its own inverse.
inline void rotate(const Attend& step, float* x) {
  const float unit = 1 / std::sqrt(float(step.rotated_together));
  for (int64_t span = 1; span < step.rotated_together; span *= 2)
    for (int64_t first = 0; first < step.width; first += 2 * span)
      for (int64_t i = first; i < first + span; ++i) {
        const float a = x[i], b = x[i + span];
        x[i] = a + b, x[i + span] = a - b;
      }
  for (int64_t i = 0; i < step.width; ++i) x[i] *= unit;
}

// The rows of `Attention.balance` for one head.
struct Balance {
  const float *spread, *usual, *first;

  Balance(const Attend& step, int64_t head)
      : spread(step.balance + head * step.width),
        usual(spread + step.kv_heads * step.width),
        first(usual + step.kv_heads * step.width) {}
};

class Head {
 public:
  enum Side { kKeys, kValues };
  const int64_t places;

  Head(const Attend& step, const Pass& pass, int64_t batch, int64_t head, Side side)
      : places(pass.states[step.block].places),
        step_(step),
        side_(side),
        bytes_(step.balance ? step.width * step.bits / 8 : 4 * step.width) {
    const int64_t number = (side * pass.sequences + pass.slots[batch]) * step.kv_heads + head;
    start_ = pass.states[step.block].bytes + number * places * (bytes_ + (step.balance ? 4 : 0));
  }

  // It spoils x. A key must be balanced already.
  void write(int64_t position, float* x) const {
    const int64_t place = position % places, width = step_.width;
    if (!step_.balance) return void(std::copy_n(x, width, dense(place)));
    rotate(step_, x);
    const float middle = float(step_.middle), highest = float((1 << step_.bits) - 1), step = float(step_.step);
    float largest = 0, own = 0, mixed = 0, theirs = 0;
    for (int64_t i = 0; i < width; ++i) largest = std::max(largest, std::abs(x[i]));
    for (int64_t i = 0; i < width; ++i) {
      const float unit = x[i] / std::max(largest, 1e-30f);
      x[i] = std::min(highest, std::max(0.f, std::floor(unit / step + middle + 0.5f)));  // never NaN
      own += unit * unit, mixed += unit * (x[i] - middle), theirs += (x[i] - middle) * (x[i] - middle);
    }
    for (int64_t i = 0; i < bytes_; ++i) codes(place)[i] = uint8_t(step_.bits == 8 ? x[i] : x[i] + 16 * x[i + bytes_]);
    store(scale(place), largest * (side_ == kKeys ? own / std::max(mixed, 1e-30f) : mixed / std::max(theirs, 1e-30f)));
  }

  // Rows of floats for `count` places that follow each other. Packed ones are decoded into `buffer`, and stay rotated.
  const float* read(int64_t place, int64_t count, float* __restrict buffer) const {
    if (!step_.balance) return dense(place);
    const int64_t bytes = bytes_;
    for (int64_t row = 0; row < count; ++row) {
      const uint8_t* __restrict from = codes(place + row);
      const float factor = load<float>(scale(place + row)), middle = float(step_.middle);
      float* __restrict to = buffer + row * step_.width;
      if (step_.bits == 8) {
        for (int64_t i = 0; i < bytes; ++i) to[i] = (float(from[i]) - middle) * factor;
      } else {
        for (int64_t i = 0; i < bytes; ++i) to[i] = (float(from[i] & 15) - middle) * factor;
        for (int64_t i = 0; i < bytes; ++i) to[bytes + i] = (float(from[i] >> 4) - middle) * factor;
      }
    }
    return buffer;
  }

  // Only for a prefetch, and so it may lie past the end.
  uintptr_t address(int64_t place) const { return uintptr_t(start_) + place * bytes_; }

 private:
  float* dense(int64_t place) const { return reinterpret_cast<float*>(start_ + place * bytes_); }
  uint8_t* codes(int64_t place) const { return reinterpret_cast<uint8_t*>(start_ + place * bytes_); }
  char* scale(int64_t place) const { return start_ + places * bytes_ + 4 * place; }

  const Attend& step_;
  const Side side_;
  const int64_t bytes_;  // of a place, without its scale
  char* start_;
};

}  // namespace qkit::wide
