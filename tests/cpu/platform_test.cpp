#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "cpu/cpu_platform.h"
#include "platform/recorder.h"
#include "platform/region.h"
#include "tensor/half.h"

namespace lockstep::cpu {
namespace {

// Values that bfloat16 holds exactly, so that one reference serves both dtypes.
struct Matrix {
  Matrix(std::mt19937& random, const Shape& extent) : shape(extent), values(extent.numel()) {
    std::normal_distribution<float> normal;
    for (float& value : values) value = static_cast<float>(BFloat16(normal(random)));
  }

  TensorView view() const { return TensorView::contiguous(values.data(), Dtype::kF32, shape); }

  Shape shape;
  std::vector<float> values;
};

class Device {
 public:
  explicit Device(int threads)
      : platform(make_platform({.threads = threads})),
        memory_(*platform, MemoryTag::kWeights, kBytes) {
    memory_.grow_to(kBytes);
  }

  Weight allocate(Dtype dtype, const Shape& shape) {
    return {memory_.start() + std::exchange(used_, used_ + platform->weight_bytes(dtype, shape)),
            dtype, shape};
  }

  Weight upload(Dtype dtype, const TensorView& values) {
    const Weight weight = allocate(dtype, values.shape);
    platform->write_weight(weight, Box::whole(values.shape), values);
    return weight;
  }

  std::unique_ptr<Platform> platform;

 private:
  static constexpr size_t kBytes = 2 << 20;

  Region memory_;
  size_t used_ = 0;
};

RC_GTEST_PROP(CpuPlatform, AWeightWrittenInBoxesReadsBackWhole, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto up_to = [&](int64_t limit) { return 1 + static_cast<int64_t>(random() % limit); };
  const Matrix matrix(random, {up_to(100), up_to(20)});
  Device device(2);
  const Weight weight = device.allocate(up_to(2) == 1 ? Dtype::kF32 : Dtype::kBF16, matrix.shape);
  const int axis = static_cast<int>(up_to(2) - 1);
  const int64_t cut = up_to(matrix.shape[axis]);
  const Box whole = Box::whole(matrix.shape);
  for (const Box& box :
       {whole.narrow(axis, cut, matrix.shape[axis] - cut), whole.narrow(axis, 0, cut)}) {
    device.platform->write_weight(weight, box, slice(matrix.view(), box));
  }
  const Matrix back(random, matrix.shape);
  device.platform->read_weight(weight, whole, back.view());
  RC_ASSERT(back.values == matrix.values);
}

// The product for some rows of the input and some outputs of the matrix.
std::vector<float> multiply(Device& device, Dtype dtype, const TensorView& input,
                            const TensorView& matrix) {
  const int rows = static_cast<int>(input.shape[0]);
  std::vector<float> result(rows * matrix.shape[0]);
  const Weight out = device.allocate(Dtype::kF32, {std::ssize(result)});
  // With so large an epsilon the norm only divides by 2^32 and rounds to the compute dtype.
  const std::vector<float> scale(input.shape[1], 0x1p32F);
  const Weight scales = device.upload(
      Dtype::kF32, TensorView::contiguous(scale.data(), Dtype::kF32, {input.shape[1]}));
  const Dtype compute = dtype == Dtype::kI8 ? Dtype::kBF16 : dtype;
  Recorder r(compute, rows, 0, 1);
  const Value x = r.rms_norm(r.embed({device.upload(compute, input)}), {scales, 0x1p64F});
  r.store_rows(r.linear(x, {device.upload(dtype, matrix)}), out.location);

  std::vector<TokenId> tokens(rows);
  std::iota(tokens.begin(), tokens.end(), 0);
  device.platform->compile(std::move(r).finish(), {})->launch({.tokens = tokens});
  device.platform->download(std::as_writable_bytes(std::span(result)), out.location);
  return result;
}

// Rounds each block to multiples of its largest magnitude / 127.
std::vector<double> to_levels(const float* values, int64_t count, int64_t block) {
  std::vector<double> rounded;
  for (int64_t first = 0; first < count; first += block) {
    const std::span part(values + first, std::min(block, count - first));
    const float largest = std::abs(std::ranges::max(part, {}, [](float x) { return std::abs(x); }));
    for (const float x : part)
      rounded.push_back(std::rint(x * (127 / largest)) * (largest / 127.0));
  }
  return rounded;
}

double int8_product(const float* x, const float* w, int64_t count) {
  const std::vector<double> inputs = to_levels(x, count, 64);
  return std::inner_product(inputs.begin(), inputs.end(), to_levels(w, count, count).begin(), 0.0);
}

RC_GTEST_PROP(CpuPlatform, AProductsBitsDependOnlyOnItsRowAndOutput, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const Matrix input(random, {1 + below(40), 1 + below(300)});
  const Matrix matrix(random, {1 + below(70), input.shape[1]});
  const Dtype dtype = std::array{Dtype::kF32, Dtype::kBF16, Dtype::kI8}[below(3)];
  const int64_t row = below(input.shape[0]);
  const int64_t output = below(matrix.shape[0]);
  const float* x = &input.values[row * input.shape[1]];
  const float* w = &matrix.values[output * input.shape[1]];
  const double exact = dtype == Dtype::kI8 ? int8_product(x, w, input.shape[1])
                                           : std::inner_product(x, x + input.shape[1], w, 0.0);

  Device device(static_cast<int>(1 + below(3)));
  for (const std::string& kernel_set : device.platform->kernel_sets()) {
    device.platform->use_kernel_set(kernel_set);
    const float in_batch =
        multiply(device, dtype, input.view(), matrix.view())[row * matrix.shape[0] + output];
    const float alone = multiply(device, dtype, input.view().narrow(0, row, 1),
                                 matrix.view().narrow(0, output, 1))[0];
    RC_ASSERT(in_batch == alone);
    RC_ASSERT(std::abs(alone - exact) < 1e-4);
  }
}

TEST(CpuPlatform, AHandleSurvivesDecommit) {
  Device device(1);
  std::mt19937 random(1);
  const Matrix first(random, {8});
  const Weight weight = device.upload(Dtype::kF32, first.view());
  device.platform->decommit(weight.location.buffer);
  device.platform->commit(weight.location, 128);
  const Matrix back(random, {8});
  device.platform->read_weight(weight, Box::whole({8}), back.view());
  EXPECT_EQ(back.values, std::vector<float>(8, 0));  // The pages really went back to the system.
}

}  // namespace
}  // namespace lockstep::cpu
