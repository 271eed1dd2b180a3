// A whole layer in a byte-sum code, in integers. The weights are exact, and `inputs.h` rounds the inputs.
//
// One row is multiplied as the weights are made. For more, a span of a band is decoded into a panel that all rows use.
// The panel has 16 bits too: without VNNI, a product of bytes is no faster unless its range is cut to avoid saturation.
#include "../_runtime/native.h"
#include "../_runtime/product.h"
#include "inputs.h"

namespace qkit::wide {
namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // with the operands, their sums fill the registers
constexpr int kMostRows = 132;                    // that one panel serves
constexpr int kWidestBlock = 128;

using Panel = Shorts[kGroups * kPairs][2];
using Sums = float[kWidestBlock];

// Filled by `_cpu/kernels.py`, in this order. With no SU or SV there are no transforms either.
struct Layer : Product {
  const Spec* spec;
  const uint8_t* trellis;
  const float *SU, *SV, *bias;
  int64_t out_block, in_block, vnni;
  int64_t planes;  // with 2, a prepared row is followed by what its rounding has left over

  int64_t spans() const { return ceil_div(spec->across, kGroups); }
};

void prepare(const Product* product, int64_t matrix, const float* x, void* row, int64_t rows) {
  const Layer& layer = *static_cast<const Layer*>(product);
  const float factor = layer.SU ? 1 / std::sqrt(float(layer.in_block * layer.out_block)) : 1;
  for (int64_t number = 0; number < layer.spans(); ++number) {
    alignas(64) float part[kSpan];
    const int64_t first = number * kSpan, count = std::min<int64_t>(kSpan, layer.inputs - first);
    for (int64_t i = 0; i < count; ++i) part[i] = x[first + i];
    for (int64_t i = 0; layer.SU && i < count; ++i) part[i] *= layer.SU[matrix * layer.inputs + first + i];
    std::fill(part + count, part + kSpan, 0.0f);
    for (int64_t i = 0; layer.SU && i < count; i += layer.in_block) hadamard(part + i, layer.in_block);
    if (rows * layer.planes == 1 && layer.spec->V == 2)
      for (int64_t group = first / 64; group < std::min(first / 64 + kGroups, layer.spec->across); ++group)
        frame_group(*layer.spec, part + 64 * group - first, factor, static_cast<Framed*>(row)[group]);
    else
      for (int64_t plane = 0; plane < layer.planes; ++plane)
        round_span(*layer.spec, part, factor, static_cast<Span*>(row)[plane * layer.spans() + number]);
  }
}

// `out` holds a band's two vectors side by side.
template <class Part>
QKIT_INLINE void add_span(const Part& span, const Words (&sums)[2], float* out) {
  for (int i = 0; i < 2; ++i) {
    const Floats sum = __builtin_convertvector(Ints(sums[i] + span.start), Floats);
    store(out + i * kLanes, load(out + i * kLanes) + (sum * span.scale + span.offset));
  }
}

template <int H, int V, int L, bool kVnni>
void add_row(const Spec& spec, const Band& band, const void* row, float* out) {
  const Hash hash(spec);
  const Frame frame(spec);
  for (int64_t first = 0; first < spec.across; first += kGroups) {
    const int64_t groups = std::min<int64_t>(kGroups, spec.across - first);
    Words sums[2][2] = {};  // VNNI takes several cycles for each, so there they are not one chain
    const auto flush = [&](const auto& part) QKIT_LAMBDA {
      add_span(part, {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]}, out);
      sums[0][0] = sums[0][1] = sums[1][0] = sums[1][1] = Words{};
    };
    if constexpr (V == 2) {
      const Framed* x = static_cast<const Framed*>(row) + first;
      const auto add = [&](int64_t tiles, int pair, int vector, Shorts low, Shorts high) QKIT_LAMBDA {
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const auto word = [&](const uint16_t* from) QKIT_LAMBDA { return load<uint32_t>(from + tiles % 2 * 16 + pair); };
          const Shorts ratios = Shorts(Words{} + word(x->ratios[half]));
          add_products<kVnni>(sums[kVnni & half][vector], weighed(half ? high : low, ratios), word(x->sizes[half]));
        }
      };
      hash.each_state<H, V, L>(band, first, groups, add, [&](int64_t tiles) QKIT_LAMBDA {
        if (tiles % 2) flush(*x++);
      });
    } else {
      const Span& x = static_cast<const Span*>(row)[first / kGroups];
      const auto add = [&](int64_t tiles, int pair, int vector, Shorts low, Shorts high) QKIT_LAMBDA {
        add_products<kVnni>(sums[kVnni & pair][vector], frame(0, low, high), x.pairs[16 * tiles + pair]);
      };
      hash.each_state<H, V, L>(band, first, groups, add, [](int64_t) {});
      flush(x);
    }
  }
}

template <int H, int V>
void decode_panel(const Spec& spec, const Band& band, int64_t first, int64_t groups, Panel& panel) {
  const Frame frame(spec);
  const auto keep = [&](int64_t tiles, int pair, int vector, Shorts low, Shorts high) QKIT_LAMBDA {
#pragma GCC unroll 2
    for (int v = 0; v < V; ++v) panel[16 * tiles + pair + v][vector] = frame(v, low, high);
  };
  Hash(spec).each_state<H, V, 0>(band, first, groups, keep, [](int64_t) {});
}

template <int kRows, bool kVnni>
__attribute__((noinline)) void add_tile(const Panel& panel, int64_t pairs, const char* rows, int64_t stride, float* out) {
  Words sums[kRows][2] = {};
#pragma GCC unroll 2
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const Shorts a = panel[pair][0], b = panel[pair][1];
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const uint32_t inputs = load<uint32_t>(rows + row * stride + 4 * pair);
      add_products<kVnni>(sums[row][0], a, inputs), add_products<kVnni>(sums[row][1], b, inputs);
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row)
    add_span(*reinterpret_cast<const Span*>(rows + row * stride), sums[row], out + row * kWidestBlock);
}

#if defined(QKIT_X86) && defined(__AVX512BW__)
constexpr bool kMayHaveVnni = true;
#else
constexpr bool kMayHaveVnni = false;
#endif

struct Kernels {
  decltype(&decode_panel<2, 1>) decode;
  decltype(&add_row<2, 1, 0, false>) add;  // only for whole widths
};

template <int V, int H = 16 / V>
Kernels kernels_up_to(const Layer& layer) {
  if constexpr (H > 2)
    if (layer.spec->half_bits < H) return kernels_up_to<V, H - (V == 1 && H <= 8 ? 1 : 2)>(layer);
  if constexpr (V == 2 && kMayHaveVnni)
    if (layer.vnni) return {decode_panel<H, V>, layer.spec->L == 12 ? add_row<H, V, 12, true> : add_row<H, V, 0, true>};
  if constexpr ((V == 2 && !kMayHaveVnni) || H == 12)  // the widths of most layers and of the head
    if (layer.spec->L == 12) return {decode_panel<H, V>, add_row<H, V, 12, false>};
  if constexpr (H % 2 == 0) return {decode_panel<H, V>, add_row<H, V, 0, false>};
  return {decode_panel<H, V>, nullptr};
}

// `sums` has each band's two vectors in turn.
void finish(const Layer& layer, int64_t matrix, const Sums* sums, int64_t first, float* y) {
  alignas(64) Sums row = {};
  for (int64_t plane = 0; plane < layer.planes; ++plane)
    for (int quad = 0; quad < layer.step / 8; ++quad)
      for (int vector = 0; vector < 2; ++vector) {
        const float* from = sums[plane] + (quad / kQuads * 2 + vector) * kLanes + quad % kQuads * 4;
        for (int i = 0; i < 4; ++i) row[quad / 2 * 16 + vector * 8 + quad % 2 * 4 + i] += from[i];
      }
  if (layer.SV && layer.out_block > 1) hadamard(row, layer.out_block);
  const int64_t count = std::min(layer.step, layer.outputs - first), at = matrix * layer.outputs + first;
  for (int64_t i = 0; layer.SV && i < count; ++i) row[i] *= layer.SV[at + i];
  for (int64_t i = 0; layer.bias && i < count; ++i) row[i] += layer.bias[at + i];
  std::copy_n(row, count, y + first);
}

void multiply(const Product* product, int64_t matrix, const void* prepared, int64_t count, int64_t first, float* y,
              int64_t y_stride) {
  const Layer& layer = *static_cast<const Layer*>(product);
  const Spec& spec = *layer.spec;
  const Kernels kernels = spec.V == 2 ? kernels_up_to<2>(layer) : kernels_up_to<1>(layer);
  const int64_t quad_bytes = 32 * spec.half_bits, strip_bytes = 2 * quad_bytes * spec.across;
  const int64_t bands = layer.step / (2 * kLanes), stride = layer.row_bytes / layer.planes;
  const auto band_of = [&](int64_t number) {
    Band band{{}, layer.trellis + (matrix + 1) * spec.down * strip_bytes, int(number % 2 ? -quad_bytes : quad_bytes)};
    for (int q = 0; q < kQuads; ++q) {
      const int64_t quad = number * kQuads + q;
      band.quads[q] = layer.trellis + (matrix * spec.down + first / 16 + quad / 2) * strip_bytes + quad % 2 * quad_bytes;
    }
    return band;
  };
  alignas(64) Sums sums[kMostRows];
  for (int64_t done = 0; done < count * layer.planes; done += kMostRows) {
    const int64_t rows = std::min<int64_t>(kMostRows, count * layer.planes - done);
    const char* x = static_cast<const char*>(prepared) + done * stride;
    const auto add_panel = [&](int64_t band, int64_t span) {
      Panel panel;
      const int64_t groups = std::min<int64_t>(kGroups, spec.across - span * kGroups);
      kernels.decode(spec, band_of(band), span * kGroups, groups, panel);
      for (int64_t row = 0; row < rows; row += kTileRows)
        with_count<kTileRows>(rows - row, [&](auto tile) {
          const auto add = kMayHaveVnni && layer.vnni ? add_tile<tile(), kMayHaveVnni> : add_tile<tile(), false>;
          add(panel, groups * kPairs, x + row * stride + span * sizeof(Span), stride, sums[row] + band * 2 * kLanes);
        });
    };
    std::memset(sums, 0, rows * sizeof(Sums));
    // Few rows wait for the weights, which are best read in order. Many wait for x, of which a span stays in the cache.
    if (count * layer.planes == 1 && kernels.add)
      for (int64_t band = 0; band < bands; ++band)
        kernels.add(spec, band_of(band), x, sums[0] + band * 2 * kLanes);
    else if (rows <= 16)
      for (int64_t i = 0; i < bands * layer.spans(); ++i) add_panel(i / layer.spans(), i % layer.spans());
    else
      for (int64_t i = 0; i < bands * layer.spans(); ++i) add_panel(i % bands, i / bands);
    for (int64_t row = 0; row < rows; row += layer.planes)
      finish(layer, matrix, sums + row, first, y + (done + row) / layer.planes * y_stride);
  }
}

}  // namespace

QKIT_API void qkit_bytesum_product(ParallelFor, Layer* layer) {
  layer->prepare = prepare, layer->multiply = multiply;
  layer->step = std::max<int64_t>(layer->out_block, 64);
  const int64_t framed = layer->planes == 1 && layer->spec->V == 2 ? layer->spec->across * sizeof(Framed) : 0;
  layer->row_bytes = std::max<int64_t>(framed, layer->planes * layer->spans() * sizeof(Span));
}

// y [count, outputs] from x [count, inputs]. `rows` has room for them as they are prepared.
QKIT_API void qkit_bytesum_linear(ParallelFor run, const Layer* layer, const float* x, int64_t count, char* rows,
                                  float* y) {
  constexpr int64_t kGrain = 1 << 18;  // below so many weights, waking a thread costs more than it saves
  for_each_task(run, count, kGrain / 8 / layer->inputs + 1,
                [&](int64_t row) { prepare(layer, 0, x + row * layer->inputs, rows + row * layer->row_bytes, count); });
  for_each_task(run, ceil_div(layer->outputs, layer->step), kGrain / (layer->step * layer->inputs * (count + 3) / 4) + 1,
                [&](int64_t task) { multiply(layer, 0, rows, count, task * layer->step, y, layer->outputs); });
}

}  // namespace qkit::wide
