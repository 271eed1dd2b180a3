// What a program is made of. `decoding/program.py` fills these structs in their order, and checks every size.
#pragma once
#include <cmath>

#include "../_runtime/product.h"
#include "../_runtime/vectors.h"
#include "team.h"

namespace qkit::wide {

// A block's entry in `Cache.states`.
struct States {
  char* bytes;
  int64_t places;
};

// One call. A register holds a row of floats for each token, as wide as the step that wrote it made them.
struct Pass {
  int64_t threads, batch, tokens;
  char* scratch;
  float* const* registers;
  const States* states;  // the fields from here on are those of `Cache`
  const float* angles;
  const int32_t *slots, *filled, *padding;
  int64_t angle_width, sequences;

  int64_t rows() const { return batch * tokens; }
};

enum Kind : int64_t { kSum, kNorm, kProject, kGate, kAttend, kExperts };

struct Step {
  Kind kind;
  int64_t bytes, source, target;
};

// target += alpha * source, and times the sigmoid of register `gate` unless that is negative.
struct Sum : Step {
  int64_t width, gate;
  double alpha;
};

// The RMS norm of `width` features from `first` on.
struct Norm : Step {
  int64_t stride, first, width;
  const float* weight;
  double eps;
};

// The products' outputs side by side.
struct Project : Step {
  int64_t count;
  const Product* products[4];
};

struct Activation {
  enum : int64_t { kSwiglu, kGptOss, kGelu } kind;
  double alpha, limit;
};

struct Gate : Step {
  int64_t width;  // of the result
  Activation activation;
};

// As `Attention` of parts.py, with the constants of storage.py.
struct Attend : Step {
  int64_t block, stride, heads, kv_heads, width, window, rotated, table, keys, values;
  int64_t paired, gated, norms_values, shares, bits, rotated_together;
  const float *sinks, *q_norm, *k_norm, *balance;
  double scale, eps, middle, step;
};

// As `MoE`, whose router has left its logits in a register.
struct Experts : Step {
  int64_t logits, experts, top_k, sigmoid, n_group, topk_group, renormalize;
  const float* correction;
  const Product *up, *down;
  double scale;
  Activation activation;
};

void run(const Attend&, const Pass&, Team&);
void run(const Experts&, const Pass&, Team&);

// Right to a unit or two in the last place. It keeps NaN, is zero below e^-80, and stops growing at e^80.
QKIT_INLINE Floats exponential(Floats x) {
  const Floats within = x < -80 ? -80 : x > 80 ? 80 : x, lifted = within * 1.44269504f + kRounder;
  const Floats r = within - (lifted - kRounder) * 0.693359375f + (lifted - kRounder) * 2.12194440e-4f;
  const Floats series =
      1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return x < -80 ? 0 : series * Floats((Words(lifted) + 127) << 23);
}

QKIT_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// With no weight, it only divides by the root mean square. `out` may be x.
inline void normalize(const float* x, int64_t width, const float* weight, double eps, float* out) {
  Floats squares = {};
  for (int64_t i = 0; i < width; i += kLanes) squares += load_up_to(x + i, width - i) * load_up_to(x + i, width - i);
  const float factor = 1 / std::sqrt(total(squares) / float(width) + float(eps));
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * factor * (weight ? weight[i] : 1);
}

inline void activate(const Activation& how, const float* z, int64_t width, float* out) {
  const float alpha = float(how.alpha), limit = float(how.limit);
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    Floats gate, up;
    if (how.kind == how.kGptOss) {
      const Floats a = load_up_to(z + 2 * i, 2 * left), b = load_up_to(z + 2 * i + kLanes, 2 * left - kLanes);
      gate = shuffled<every_other<0>>(a, b), up = shuffled<every_other<1>>(a, b);
    } else {
      gate = load_up_to(z + i, left), up = load_up_to(z + width + i, left);
    }
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
    const Floats logit = how.kind == how.kGelu ? 1.59576912f * gate * (1 + 0.044715f * gate * gate) : alpha * gate;
    store_up_to(out + i, left, gate * sigmoid(logit) * (up + float(how.kind == how.kGptOss)));
  }
}

}  // namespace qkit::wide
