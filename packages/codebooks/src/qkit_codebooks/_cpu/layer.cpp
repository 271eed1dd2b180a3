// A whole layer in a byte-sum code, in integers. The inputs are rounded, and in `byte_panels.h` the weights too.
//
// A lone row is multiplied as the words are read. For more, a span of a band is decoded into a panel that all rows use.
#include "../_runtime/native.h"
#include "../_runtime/product.h"
#include "byte_panels.h"
#include "lone_row.h"

namespace qkit::wide {
namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : 6;  // with the operands, their sums fill the registers
constexpr int kByteRows = kLanes == 16 ? 12 : 5;  // likewise, for a panel of bytes
constexpr int kFewRows = 16;                      // that wait for the weights, and not for the arithmetic
constexpr int kMostRows = 132;                    // that one panel serves
constexpr int kWidestBlock = 128;

#if defined(QKIT_X86)
constexpr bool kGainsFromBytes = true, kMayHaveVnni = kLanes == 16;
#elif defined(QKIT_LANES)
constexpr bool kGainsFromBytes = true, kMayHaveVnni = false;
#else
constexpr bool kGainsFromBytes = false, kMayHaveVnni = false;
#endif

using Panel = Shorts[kGroups * kPairs][2];
using Sums = float[kWidestBlock];

// Filled by `_cpu/kernels.py`, in this order. With no SU or SV there are no transforms either.
struct Layer : Product {
  const Spec* spec;
  const uint8_t* trellis;
  const float *SU, *SV, *bias;
  int64_t out_block, in_block, vnni;
  int64_t planes;  // with 2, a prepared row is followed by what its rounding has left over
  int64_t bytes;   // whether a prompt may round the weights to 8 bits

  bool has_vnni() const { return kMayHaveVnni && vnni; }
  bool in_bytes(int64_t rows) const {
    return kGainsFromBytes && !has_vnni() && bytes && spec->V == 2 && rows > kFewRows;
  }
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
      frame_span(*layer.spec, part, factor, static_cast<Framed*>(row)[number]);
    else if (layer.in_bytes(rows))
      pair_span(*layer.spec, part, factor, static_cast<Paired*>(row)[number]);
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

// For V = 1, where the frame has nothing to save.
template <int H, int L>
void add_row(const Spec& spec, const Band& band, const Span* x, float* out) {
  const Hash hash(spec);
  const Frame frame(spec);
  for (int64_t first = 0; first < spec.across; first += kGroups, ++x) {
    Words sums[2] = {};
    const auto add = [&](int64_t pair, int vector, Shorts low, Shorts high) QKIT_LAMBDA {
      add_products<false>(sums[vector], frame(0, low, high), Words{} + x->pairs[pair]);
    };
    hash.each_state<H, 1, L>(band, first, std::min<int64_t>(kGroups, spec.across - first), add);
    add_span(*x, sums, out);
  }
}

template <int H, int V>
void decode_panel(const Spec& spec, const Band& band, int64_t first, int64_t groups, Panel& panel) {
  const Frame frame(spec);
  const auto keep = [&](int64_t pair, int vector, Shorts low, Shorts high) QKIT_LAMBDA {
#pragma GCC unroll 2
    for (int v = 0; v < V; ++v) panel[pair + v][vector] = frame(v, low, high);
  };
  Hash(spec).each_state<H, V, 0>(band, first, groups, keep);
}

// Part is Span or Paired, and the panel has the weights that go with it.
template <class Part, int kRows, bool kVnni>
__attribute__((noinline)) void add_tile(const Shorts (*panel)[2], int64_t words, const char* rows, int64_t stride,
                                        float* out) {
  const auto part = [&](int row) QKIT_LAMBDA -> auto& { return *reinterpret_cast<const Part*>(rows + row * stride); };
  Words sums[kRows][2] = {};
#pragma GCC unroll 2
  for (int64_t word = 0; word < words; ++word) {
    const Shorts a = panel[word][0], b = panel[word][1];
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row)
      if constexpr (std::is_same_v<Part, Span>) {
        const Words inputs = Words{} + part(row).pairs[word];
        add_products<kVnni>(sums[row][0], a, inputs), add_products<kVnni>(sums[row][1], b, inputs);
      } else {
        const Shorts ratios = Shorts(Words{} + part(row).ratios[word]);
        const Words sizes = Words{} + part(row).sizes[word];
        add_products<false>(sums[row][0], weighed(a, ratios), sizes);
        add_products<false>(sums[row][1], weighed(b, ratios), sizes);
      }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) add_span(part(row), sums[row], out + row * kWidestBlock);
}

struct Kernels {
  decltype(&decode_panel<2, 1>) decode;
  decltype(&add_row<2, 0>) add = nullptr;  // for a lone row: whole widths have this or the next
  decltype(&multiply_strip<1, 16, false>) strip = nullptr;
  decltype(&decode_bytes<2>) bytes = nullptr;
};

template <int V, int H = 16 / V>
Kernels kernels_up_to(const Layer& layer) {
  constexpr int kShort = H == 6 ? 12 : 16;  // only at 3 bits do short states save work
  const bool is_short = layer.spec->L == 12, has_vnni = layer.has_vnni();
  if constexpr (H > 2)
    if (layer.spec->half_bits < H) return kernels_up_to<V, H - (V == 1 && H <= 8 ? 1 : 2)>(layer);
  if constexpr (V == 2) {
    const auto of_short = has_vnni ? multiply_strip<H / 2, kShort, kMayHaveVnni> : multiply_strip<H / 2, kShort, false>;
    const auto of_any = has_vnni ? multiply_strip<H / 2, 16, kMayHaveVnni> : multiply_strip<H / 2, 16, false>;
    return {decode_panel<H, V>, nullptr, is_short ? of_short : of_any, kGainsFromBytes ? decode_bytes<H> : nullptr};
  } else if constexpr (H % 2 == 0) {
    constexpr int kKnown = H == 12 ? 12 : 0;  // 6 bits is the head's width
    return {decode_panel<H, V>, is_short ? add_row<H, kKnown> : add_row<H, 0>};
  } else {
    return {decode_panel<H, V>};
  }
}

// Sums the planes, and puts the bands' vectors in the order of the outputs.
void gather(const Layer& layer, const Sums* sums, float* row) {
  using Four = float __attribute__((vector_size(16)));
  for (int quad = 0; quad < layer.step / 8; ++quad)
    for (int vector = 0; vector < 2; ++vector) {
      const int from = (quad / kQuads * 2 + vector) * kLanes + quad % kQuads * 4;
      const Four more = layer.planes == 2 ? load<Four>(sums[1] + from) : Four{};
      store(row + quad / 2 * 16 + vector * 8 + quad % 2 * 4, load<Four>(sums[0] + from) + more);
    }
}

void finish(const Layer& layer, int64_t matrix, float* row, int64_t first, float* y) {
  if (layer.SV && layer.out_block > 1) hadamard(row, layer.out_block);
  const int64_t count = std::min(layer.step, layer.outputs - first), at = matrix * layer.outputs + first;
  for (int64_t i = 0; i < count; ++i)
    y[first + i] = row[i] * (layer.SV ? layer.SV[at + i] : 1) + (layer.bias ? layer.bias[at + i] : 0);
}

void multiply(const Product* product, int64_t matrix, const void* prepared, int64_t count, int64_t first, float* y,
              int64_t y_stride) {
  const Layer& layer = *static_cast<const Layer*>(product);
  const Spec& spec = *layer.spec;
  const Kernels kernels = spec.V == 2 ? kernels_up_to<2>(layer) : kernels_up_to<1>(layer);
  const int64_t quad_bytes = 32 * spec.half_bits, strip_bytes = 2 * quad_bytes * spec.across;
  const int64_t bands = layer.step / (2 * kLanes), stride = layer.row_bytes / layer.planes;
  const uint8_t* const strips = layer.trellis + (matrix * spec.down + first / 16) * strip_bytes;
  const uint8_t* const end = layer.trellis + (matrix + 1) * spec.down * strip_bytes;
  alignas(64) Sums sums[kMostRows], ordered;
  for (int64_t i = first; layer.SV && i < std::min(first + layer.step, layer.outputs); i += 16)
    __builtin_prefetch(layer.SV + matrix * layer.outputs + i);  // for `finish`
  if (count * layer.planes == 1 && kernels.strip) {
    for (int64_t i = 0; i < layer.step / 16; ++i)
      kernels.strip(spec, strips + i * strip_bytes, end, static_cast<const Framed*>(prepared), ordered + 16 * i);
    return finish(layer, matrix, ordered, first, y);
  }
  const auto band_of = [&](int64_t number) {
    Band band{{}, end, strip_bytes, int(number % 2 ? -quad_bytes : quad_bytes)};
    for (int64_t q = 0, quad = number * kQuads; q < kQuads; ++q, ++quad)
      band.quads[q] = strips + quad / 2 * strip_bytes + quad % 2 * quad_bytes;
    return band;
  };
  for (int64_t done = 0; done < count * layer.planes; done += kMostRows) {
    const int64_t rows = std::min<int64_t>(kMostRows, count * layer.planes - done);
    const char* x = static_cast<const char*>(prepared) + done * stride;
    const auto add_panel = [&](int64_t band, int64_t span) {
      const int64_t groups = std::min<int64_t>(kGroups, spec.across - span * kGroups);
      float* out = sums[0] + band * 2 * kLanes;
      if (layer.in_bytes(count)) {
        BytePanel panel;
        kernels.bytes(spec, band_of(band), span * kGroups, groups, panel);
        for (int64_t row = 0; row < rows; row += kByteRows)
          with_count<kByteRows>(rows - row, [&](auto tile) {
            add_tile<Paired, tile(), false>(panel, groups * 16, x + row * stride + span * sizeof(Paired), stride,
                                            out + row * kWidestBlock);
          });
      } else {
        Panel panel;
        kernels.decode(spec, band_of(band), span * kGroups, groups, panel);
        for (int64_t row = 0; row < rows; row += kTileRows)
          with_count<kTileRows>(rows - row, [&](auto tile) {
            const auto add = layer.has_vnni() ? add_tile<Span, tile(), kMayHaveVnni> : add_tile<Span, tile(), false>;
            add(panel, groups * kPairs, x + row * stride + span * sizeof(Span), stride, out + row * kWidestBlock);
          });
      }
    };
    std::memset(sums, 0, rows * sizeof(Sums));
    // Few rows wait for the weights, which are best read in order. Many wait for x, of which a span stays in the cache.
    if (count * layer.planes == 1 && kernels.add)
      for (int64_t band = 0; band < bands; ++band)
        kernels.add(spec, band_of(band), reinterpret_cast<const Span*>(x), sums[0] + band * 2 * kLanes);
    else if (rows <= kFewRows)
      for (int64_t i = 0; i < bands * layer.spans(); ++i) add_panel(i / layer.spans(), i % layer.spans());
    else
      for (int64_t i = 0; i < bands * layer.spans(); ++i) add_panel(i % bands, i / bands);
    for (int64_t row = 0; row < rows; row += layer.planes) {
      gather(layer, sums + row, ordered);
      finish(layer, matrix, ordered, first, y + (done + row) / layer.planes * y_stride);
    }
  }
}

}  // namespace

QKIT_API void qkit_bytesum_product(ParallelFor, Layer* layer) {
  layer->prepare = prepare, layer->multiply = multiply;
  layer->step = std::max<int64_t>(layer->out_block, 64);
  const int64_t framed = layer->planes == 1 && layer->spec->V == 2 ? layer->spans() * sizeof(Framed) : 0;
  layer->row_bytes = std::max<int64_t>(framed, layer->planes * layer->spans() * sizeof(Span));
}

// y [count, outputs] from x [count, inputs]. `rows` has room for them as they are prepared.
QKIT_API void qkit_bytesum_linear(ParallelFor run, const Layer* layer, const float* x, int64_t count, char* rows,
                                  float* y) {
  constexpr int64_t kGrain = 1 << 18;  // below so many weights, waking a thread costs more than it saves
  for_each_task(run, count, kGrain / 8 / layer->inputs + 1,
                [&](int64_t row) { prepare(layer, 0, x + row * layer->inputs, rows + row * layer->row_bytes, count); });
  for_each_task(run, ceil_div(layer->outputs, layer->step),
                kGrain / (layer->step * layer->inputs * (count + 3) / 4) + 1,
                [&](int64_t task) { multiply(layer, 0, rows, count, task * layer->step, y, layer->outputs); });
}

}  // namespace qkit::wide
