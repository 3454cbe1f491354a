#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "base/range.h"
#include "cpu/cpu_platform.h"
#include "lockstep/plugin/recorder.h"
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
  const Matrix matrix(random, {up_to(100), up_to(100)});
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

// Whole panels of values that need no conversion have a faster way of their own.
RC_GTEST_PROP(CpuPlatform, RowsOfAWiderMatrixReadBackAsTheyWere, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto up_to = [&](int64_t limit) { return 1 + static_cast<int64_t>(random() % limit); };
  const Shape shape{31 + up_to(100), 4 * up_to(40)};
  const Matrix wider(random, {shape[0], shape[1] + up_to(9)});
  const TensorView values = wider.view().narrow(1, 1, shape[1]);
  Device device(2);
  const Matrix back(random, shape);
  device.platform->read_weight(device.upload(Dtype::kF32, values), Box::whole(shape), back.view());
  for (int64_t row = 0; row < shape[0]; ++row) {
    const auto written = std::span(wider.values).subspan(row * wider.shape[1] + 1, shape[1]);
    RC_ASSERT(
        std::ranges::equal(written, std::span(back.values).subspan(row * shape[1], shape[1])));
  }
}

// Runs a program whose rows start as those of `input`, and returns what `record` makes of them.
template <typename Record>
std::vector<float> run(Device& device, Dtype compute, const TensorView& input, int64_t width,
                       std::span<const Chunk> chunks, const Record& record,
                       std::span<const int32_t> block_table = {}) {
  const int rows = static_cast<int>(input.shape[0]);
  std::vector<float> result(rows * width);
  const Weight out = device.allocate(Dtype::kF32, {std::ssize(result)});
  Recorder r(compute, rows, 0, 1);
  r.record(op::StoreRows{out.location},
           {record(r, r.record(op::Embed{device.upload(compute, input)}))});
  std::vector<TokenId> tokens(rows);
  std::iota(tokens.begin(), tokens.end(), 0);
  device.platform->compile(std::move(r).finish(), {})
      ->launch({.tokens = tokens, .chunks = chunks, .block_table = block_table});
  device.platform->download(std::as_writable_bytes(std::span(result)), out.location);
  return result;
}

// The product for some rows of the input and some outputs of the matrix.
std::vector<float> multiply(Device& device, Dtype dtype, const TensorView& input,
                            const TensorView& matrix) {
  const Dtype compute = dtype == Dtype::kI8 ? Dtype::kBF16 : dtype;
  return run(device, compute, input, matrix.shape[0], {}, [&](Recorder& r, Value x) {
    return r.linear(r.record(op::Cast{}, {x}), {device.upload(dtype, matrix)});
  });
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

double dot(const Matrix& matrix, int64_t row, const auto* x) {
  return std::inner_product(x, x + matrix.shape[1], &matrix.values[row * matrix.shape[1]], 0.0);
}

RC_GTEST_PROP(CpuPlatform, AnAdapterChangesItsOwnRowsAlone, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int32_t>(random() % limit); };
  const Matrix input(random, {1 + below(below(2) == 0 ? 40 : 600), 1 + below(70)});
  const Matrix matrix(random, {1 + below(70), input.shape[1]});
  const Matrix a(random, {1 + below(40), input.shape[1]});
  const Matrix b(random, {matrix.shape[0], a.shape[0]});
  const Dtype dtype = below(2) == 0 ? Dtype::kF32 : Dtype::kBF16;
  const int64_t outputs = matrix.shape[0];
  std::vector<Chunk> chunks(input.shape[0]);
  // The op has no adapter 5.
  for (int32_t row = 0; row < std::ssize(chunks); ++row)
    chunks[row] = {.first_row = row, .rows = 1, .adapter = std::array{kNoAdapter, 5, 9}[below(3)]};

  Device device(1 + below(3));
  const op::Linear base{device.upload(dtype, matrix.view())};
  op::Linear adapted = base;
  adapted.adapters = {{9, device.upload(dtype, a.view()), device.upload(dtype, b.view()), 0.25F}};
  const auto product = [&](const op::Linear& linear, const TensorView& x, auto rows) {
    return run(device, dtype, x, outputs, rows, [&](Recorder& r, Value value) {
      return r.linear(r.record(op::Cast{}, {value}), linear);
    });
  };
  const int32_t row = below(input.shape[0]);
  const int32_t output = below(outputs);
  const Chunk only{.rows = 1, .adapter = chunks[row].adapter};
  const TensorView x = input.view().narrow(0, row, 1);
  const float mixed = product(adapted, input.view(), std::span(chunks))[row * outputs + output];
  RC_ASSERT(mixed == product(only.adapter == 9 ? adapted : base, x, std::span(&only, 1))[output]);

  std::vector<double> shrunk(a.shape[0]);
  const float* values = &input.values[row * input.shape[1]];
  for (int64_t i = 0; i < a.shape[0]; ++i) shrunk[i] = only.adapter == 9 ? dot(a, i, values) : 0;
  const double exact = dot(matrix, output, values) + 0.25 * dot(b, output, shrunk.data());
  // bfloat16 rounds each of the rank's sums, which are about 8, by up to one part in 256.
  RC_ASSERT(std::abs(mixed - exact) < (dtype == Dtype::kF32 ? 1e-4 : 0.25));
}

RC_GTEST_PROP(CpuPlatform, FullAttentionSeesEveryRow, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int32_t>(random() % limit); };
  const int head_dim = 1 + below(40);
  const Matrix x(random, {1 + below(300), int64_t{2} * head_dim});
  const int64_t width = x.shape[1];
  std::vector<float> identity(width * width);
  for (int64_t i = 0; i < width; ++i) identity[i * width + i] = 1;

  Device device(1 + below(3));
  const Dtype dtype = below(2) == 0 ? Dtype::kF32 : Dtype::kBF16;
  const op::Linear widen{
      device.upload(dtype, TensorView::contiguous(identity.data(), Dtype::kF32, {width, width}))};
  const auto result = run(device, dtype, x.view(), width, {}, [&](Recorder& r, Value v) {
    return r.linear(r.record(op::FullAttention{head_dim, 0.125F}, {v, v, v}), widen);
  });

  const int32_t row = below(x.shape[0]);
  const int32_t column = below(width);
  const float* head = &x.values[column - column % head_dim];
  double total = 0;
  double sum = 0;
  for (int64_t key = 0; key < x.shape[0]; ++key) {
    const float* query = head + row * width;
    const double weight =
        std::exp(std::inner_product(query, query + head_dim, head + key * width, 0.0) / 8);
    total += weight;
    sum += weight * x.values[key * width + column];
  }
  RC_ASSERT(std::abs(result[row * width + column] - sum / total) <
            (dtype == Dtype::kF32 ? 1e-5 : 0.03));
}

// Runs attention over one sequence, with a row of `x` for each token, and returns `width` columns.
template <typename Record>
std::vector<float> attend(Device& device, const Matrix& x, const KvShape& shape, int64_t width,
                          const Record& record) {
  const Chunk chunk{.rows = static_cast<int32_t>(x.shape[0])};
  const size_t block_bytes = device.platform->kv_block_bytes(shape);
  std::vector<int32_t> table(ceil_div(chunk.rows, kBlockTokens));
  std::iota(table.rbegin(), table.rend(), 0);
  const Weight room =
      device.allocate(Dtype::kF32, {std::ssize(table) * static_cast<int64_t>(block_bytes / 4)});
  std::vector<float> identity(width * width);
  for (int64_t i = 0; i < width; ++i) identity[i * width + i] = 1;
  const op::Linear widen{device.upload(
      Dtype::kBF16, TensorView::contiguous(identity.data(), Dtype::kF32, {width, width}))};
  const auto record_all = [&](Recorder& r, Value all) {
    const auto columns = [&](int64_t first, int64_t count) {
      return r.record(op::Columns{first, count, x.shape[1]}, {all});
    };
    return r.linear(record(r, KvCache{shape, room.location, block_bytes}, columns), widen);
  };
  return run(device, Dtype::kBF16, x.view(), width, {&chunk, 1}, record_all, table);
}

// The latents are 1 or -1, which their norm leaves alone, and the angles are 0.
RC_GTEST_PROP(CpuPlatform, ALatentCacheInFp8HoldsWhatFp8Can, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int32_t>(random() % limit); };
  constexpr int kPlain = 8;
  const int latent = 1 + below(70);
  const int rotary = 2 + 2 * below(8);
  Matrix x(random, {1 + below(300), kPlain + 2 * rotary + latent});
  Matrix scales(random, {latent});
  for (Matrix* matrix : {&x, &scales})
    for (float& value : matrix->values) value = E4m3::decode(E4m3::encode(value));
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    const int64_t column = i % x.shape[1] - kPlain - rotary;
    if (column >= 0 && column < latent) x.values[i] = std::copysign(1.0F, x.values[i]);
  }
  Device device(1 + below(3));
  op::LatentAttention attention{
      .latent_norm = {device.upload(Dtype::kF32, scales.view())},
      .heads = {{device.upload(Dtype::kBF16, Matrix(random, {latent, kPlain}).view()),
                 device.upload(Dtype::kBF16, Matrix(random, {kPlain, latent}).view())}},
      .scale = 0.05F};
  const auto record = [&](Recorder& r, const KvCache& cache, const auto& columns) {
    attention.cache = cache;
    return r.record(attention,
                    {columns(0, kPlain + rotary), columns(kPlain + rotary, latent + rotary),
                     r.record(op::RotaryAngles{std::vector<float>(rotary / 2)})});
  };
  const auto with = [&](bool is_fp8) {
    return attend(device, x, {Dtype::kBF16, 1, latent + rotary, latent, is_fp8}, kPlain, record);
  };
  RC_ASSERT(with(true) == with(false));
}

// A row holds the queries of two heads, and then the key and the value of one.
RC_GTEST_PROP(CpuPlatform, ACacheInFp8GivesTheBitsOfAPlainOneWithItsValues, (uint32_t seed)) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t limit) { return static_cast<int32_t>(random() % limit); };
  const int64_t dim = 1 + below(70);
  Matrix x(random, {1 + below(300), 4 * dim});
  Matrix rounded = x;
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    if (i / dim % 4 < 2) continue;
    x.values[i] = std::ldexp(x.values[i], below(20) - 10);  // From subnormal to saturated.
    rounded.values[i] = E4m3::decode(E4m3::encode(x.values[i]));
  }
  Device device(1 + below(3));
  const std::vector<std::string> sets = device.platform->kernel_sets();
  device.platform->use_kernel_set(sets[below(std::ssize(sets))]);
  const auto record = [&](Recorder& r, const KvCache& cache, const auto& columns) {
    const Value q = r.record(op::RotaryKvWrite{cache},
                             {columns(0, 2 * dim), columns(2 * dim, dim), columns(3 * dim, dim)});
    return r.record(op::PagedAttention{cache, 0, 2, 0.01F}, {q});
  };
  const auto with = [&](const Matrix& rows, bool is_fp8) {
    return attend(device, rows, {Dtype::kBF16, 1, static_cast<int>(dim), 0, is_fp8}, 2 * dim,
                  record);
  };
  RC_ASSERT(with(x, true) == with(rounded, false));

  // The first token's last key or value reaches the last output.
  x.values[(3 + below(2)) * dim - 1] = std::array{NAN, -NAN, INFINITY}[below(3)];
  RC_ASSERT(std::isnan(with(x, true).back()));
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
