// Runs one byte-sum layer with no Python, so that an emulator can. `test_product.py` writes its input.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "layer.cpp"

template <class T>
std::vector<T> given(int64_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != values.size()) std::exit(1);
  return values;
}

int32_t in_turn(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* data) {
  return body(begin, end, data), 0;
}

int main() {
  const auto sizes = given<int64_t>(5);
  const int64_t rows = sizes[0], outputs = sizes[1], inputs = sizes[2];
  const qkit::Spec spec = given<qkit::Spec>(1)[0];
  const auto trellis = given<uint8_t>(spec.down * spec.across * 64 * spec.half_bits);
  const auto SU = given<float>(inputs), SV = given<float>(outputs), bias = given<float>(outputs);
  const auto x = given<float>(rows * inputs);
  qkit::wide::Layer layer{{nullptr, nullptr, 0, 0, outputs, inputs},
                          &spec,
                          trellis.data(),
                          SU.data(),
                          SV.data(),
                          bias.data(),
                          sizes[3],
                          sizes[4],
                          0,
                          1,
                          1};
  qkit::wide::qkit_bytesum_product(in_turn, &layer);
  std::vector<char> prepared(rows * layer.row_bytes);
  std::vector<float> y(rows * outputs);
  qkit::wide::qkit_bytesum_linear(in_turn, &layer, x.data(), rows, prepared.data(), y.data());
  return std::fwrite(y.data(), sizeof(float), y.size(), stdout) != y.size();
}
