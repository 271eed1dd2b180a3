// A head's vector in a warp, on its way into the cache and out of attention. `storage.py` has the layout.
//
// Defined by the launcher: NUMBER, OPERAND, BITS, MIDDLE and STEP, its tiling, and the sizes and flags that `triton/attention.py`
// explains. WEIGHT and SINK are the types of the norms' weights and of the sinks.

constexpr u32 WARP = 0xFFFFFFFF;
constexpr int GROUP = HEADS / KV_HEADS, BYTES = D * BITS / 8, EACH = D / 32;
constexpr bool PACKED = BITS < 16;
constexpr float LOG2_E = 1.4426950408889634f, LOWEST = -1e30f;  // -inf would give NaN before a row's first key

struct Arguments {
  const NUMBER* qkv;
  NUMBER* out;
  char* states;
  const float *angles, *balance;
  const int *slots, *filled, *padding;
  const WEIGHT *q_norm, *k_norm;
  const SINK* sinks;
  float* partial;
  int* arrivals;
  float eps, scale;           // scores are in units of log 2
  int heads, places, window;  // `heads` counts the key heads of all sequences
};

// Over the lanes that differ from this one in the bits from FROM up.
template <int FROM = 1>
DEVICE float total(float x) {
  for (int bit = FROM; bit < 32; bit *= 2) x += __shfl_xor_sync(WARP, x, bit);
  return x;
}
template <int FROM = 1>
DEVICE float highest(float x) {
  for (int bit = FROM; bit < 32; bit *= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, bit));
  return x;
}

#define EACH_FEATURE _Pragma("unroll") for (int j = 0, d = threadIdx.x % 32; j < EACH; ++j, d += 32)

// A lane has the features d = lane + 32 j.
struct Vector {
  float x[EACH];

  DEVICE float dot(const float* other) const {
    float sum = 0;
    EACH_FEATURE sum += x[j] * other[d];
    return total(sum);
  }

  // What an RMS norm multiplies by.
  DEVICE float unit(float eps) const {
    float sum = 0;
    EACH_FEATURE sum += x[j] * x[j];
    return rsqrtf(total(sum) / D + eps);
  }

  static DEVICE Vector value(const NUMBER* head, float eps) {
    Vector v;
    EACH_FEATURE v.x[j] = widen(head[d]);
    const float unit = NORMS ? v.unit(eps) : 1;
    EACH_FEATURE v.x[j] *= unit;
    return v;
  }

  // A query or a key: normed, and turned by the angles of its position.
  static DEVICE Vector turned(const NUMBER* head, const WEIGHT* norm, const float* angles, float eps) {
    constexpr int HALF = R > 0 ? R / 2 : 1;
    Vector v, mixed;
    EACH_FEATURE {
      const int partner = PAIRED ? d ^ 1 : (d + HALF) % (2 * HALF), pair = PAIRED ? d / 2 : d % HALF;
      const float own = (v.x[j] = widen(head[d])) * (norm ? widen(norm[d]) : 1);
      const float other = widen(head[partner]) * (norm ? widen(norm[partner]) : 1);
      mixed.x[j] = d < R ? own * angles[pair] + (partner > d ? -other : other) * angles[HALF + pair] : own;
    }
    const float unit = norm ? v.unit(eps) : 1;
    EACH_FEATURE mixed.x[j] *= unit;
    return mixed;
  }

  DEVICE void rotate() {
    constexpr int SIZE = D < 128 ? D : 128;
    for (int bit = 1; bit < 32; bit *= 2)
      EACH_FEATURE x[j] = __shfl_xor_sync(WARP, x[j], bit) + (d & bit ? -x[j] : x[j]);
#pragma unroll
    for (int bit = 1; bit < SIZE / 32; bit *= 2) {
      const Vector before = *this;
      EACH_FEATURE x[j] = before.x[j ^ bit] + (j & bit ? -x[j] : x[j]);
    }
    EACH_FEATURE x[j] *= rsqrtf(SIZE);
  }
};

// One key head's keys, or its values.
struct Head {
  char* codes;
  float* scales;

  DEVICE Head(const Arguments& a, int side, int head)
      : codes(a.states + (i64(side) * a.heads + head) * a.places * (BYTES + 4 * PACKED)),
        scales(reinterpret_cast<float*>(codes + i64(a.places) * BYTES)) {}

  DEVICE char* row(int place) const { return codes + i64(place) * BYTES; }

  DEVICE void write(int place, Vector v, bool is_key) const {
    if constexpr (!PACKED) {
      EACH_FEATURE reinterpret_cast<NUMBER*>(row(place))[d] = narrow<NUMBER>(v.x[j]);
    } else {
      v.rotate();
      float largest = 0, own = 0, mixed = 0, theirs = 0;
      EACH_FEATURE largest = fmaxf(largest, fabsf(v.x[j]));
      largest = highest(largest);
      EACH_FEATURE {
        const float unit = v.x[j] / fmaxf(largest, 1e-30f);
        v.x[j] = fminf(fmaxf(floorf(unit * float(1 / STEP) + float(MIDDLE + 0.5)), 0), (1 << BITS) - 1);
        const float level = v.x[j] - float(MIDDLE);
        own += unit * unit, mixed += unit * level, theirs += level * level;
      }
      EACH_FEATURE if (d < BYTES) row(place)[d] = int(BITS == 8 ? v.x[j] : v.x[j] + 16 * v.x[(j + EACH / 2) % EACH]);
      const float ratio = total(is_key ? own : mixed) / fmaxf(total(is_key ? mixed : theirs), 1e-30f);
      if (threadIdx.x % 32 == 0) scales[place] = ratio * largest;
    }
  }
};
