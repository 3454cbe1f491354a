// Block-scaled matrices. Python's tests compare the host's quantiser with torch and transformers.

#include <gmock/gmock.h>

#include <cmath>

#include "comm/job.h"
#include "platform/rig.h"
#include "tensor/quantizer.h"
#include "weights/table/weight_io.h"

namespace lockstep::conformance {
namespace {

// A share of a tensor's rows.
struct Case {
  Coding coding;
  int64_t first = 0;
  int64_t outputs = 0;
  int64_t inputs = 0;

  int64_t tensor_rows() const { return first + outputs + 5; }
};

// Shares that start inside a block, on a panel's edge and off it, and depths that end inside a
// block, a lane and half a lane.
constexpr Case kCases[] = {{Coding::kFp8, 96, 70, 320},
                           {Coding::kFp8, 123, 45, 131},
                           {Coding::kFp8Ue8m0, 0, 33, 6},
                           {Coding::kMxfp4, 3, 70, 288}};

bool has_codings() {
  try {
    make_tested_platform()->coded_bytes({{}, Dtype::kBF16, {1, 1}, Coding::kFp8});
    return true;
  } catch (const InvalidArgument& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr("fp8"));
    return false;
  }
}

Weight declare(Rig& rig, const Case& c) {
  Weight weight{{}, rig.compute(), {c.outputs, c.inputs}, c.coding};
  weight.lead_rows = static_cast<int>(c.first % block_rows(c.coding));
  weight.location = rig.memory(rig.platform().coded_bytes(weight), MemoryTag::kWeights);
  return weight;
}

Box whole_tensor(const Case& c) { return {{-c.first, 0}, {c.tensor_rows(), c.inputs}}; }

// Each code times its scale, in the share and rounded to the compute dtype.
std::vector<float> wanted_values(const Rig& rig, const Case& c, const CodedValues& coded) {
  BlockQuantizer quantizer;
  const auto* first = static_cast<float*>(quantizer.dequantize(coded).data) + c.first * c.inputs;
  std::vector values(first, first + c.outputs * c.inputs);
  if (rig.compute() == Dtype::kF32) return values;
  for (float& value : values) value = static_cast<float>(BFloat16(value));
  return values;
}

std::vector<float> read_back(Rig& rig, const Weight& weight) {
  std::vector<float> values(weight.shape.numel());
  rig.platform().read_weight(weight, Box::whole(weight.shape),
                             TensorView::contiguous(values.data(), Dtype::kF32, weight.shape));
  return values;
}

TEST_P(Conformance, ValuesAreQuantisedAsOnTheHost) {
  if (!has_codings()) return;
  Rig rig(make_tested_platform(), {}, GetParam());
  for (const Case& c : kCases) {
    std::vector<float> values = rig.random(c.tensor_rows() * c.inputs);
    // Magnitudes that reach the subnormal codes, and a block of MXFP4 that is all zeros.
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(values[i], -int(i % 19));
    std::fill_n(&values[(c.first + 1) * c.inputs], 32, 0.0F);
    const Box box = whole_tensor(c);
    const TensorView view = TensorView::contiguous(values.data(), Dtype::kF32, box.extent);
    const Weight weight = declare(rig, c);
    for (int64_t left = 0; left < c.inputs; left += 2 * kCellSide) {
      const int64_t count = std::min<int64_t>(2 * kCellSide, c.inputs - left);
      rig.platform().write_weight(weight, box.narrow(1, left, count), view.narrow(1, left, count));
    }
    EXPECT_EQ(read_back(rig, weight),
              wanted_values(rig, c, BlockQuantizer().quantize(c.coding, view)));
  }
}

void cut_at_random(const Box& box, int cuts, std::mt19937& random, std::vector<Box>& pieces) {
  const auto axis = static_cast<int>(random() % 2);
  if (cuts == 0 || box.extent[axis] == 1) return pieces.push_back(box);
  const auto at = static_cast<int64_t>(1 + random() % (box.extent[axis] - 1));
  cut_at_random(box.narrow(axis, 0, at), cuts - 1, random, pieces);
  cut_at_random(box.narrow(axis, at, box.extent[axis] - at), cuts - 1, random, pieces);
}

// Some pieces are on the host and some on the device. The second part is held transposed.
void write_in_pieces(Rig& rig, const Case& c, Backend& backend, int seed) {
  const std::string name = "model.layers.0.mlp.experts.0.up_proj.weight";
  const Shape shape{c.tensor_rows(), c.inputs};
  const Box own{{c.first, 0}, {c.outputs, c.inputs}};
  const Quantization method = is_fp8(c.coding) ? Quantization::kFp8 : Quantization::kMxfp4;
  weights::WeightTable table(rig.platform(), {to_string(rig.compute()), method},
                             rig.memory(1 << 20, MemoryTag::kWeights));
  table.declare({name, shape, own});
  table.declare({name, shape, own}, weights::WeightTable::Layout::kTransposed);
  weights::WeightIo io(rig.platform(), table);

  const std::vector<float> values = rig.random(shape.numel());
  const TensorView host = TensorView::contiguous(values.data(), Dtype::kF32, shape);
  const comm::Tensor device = comm::Tensor::empty(Dtype::kF32, shape, backend);
  backend.all_reduce(device, host, ReduceOp::kMax);
  backend.synchronize();
  std::mt19937 random(seed);
  for (size_t part = 0; part < 2; ++part) {
    std::vector<Box> pieces;
    cut_at_random(table.cover(part), seed, random, pieces);
    std::ranges::shuffle(pieces, random);
    for (const Box& piece : pieces)
      io.write(part, piece, slice(random() % 2 == 0 ? host : TensorView(device), piece));
    std::vector<float> found(own.numel());
    io.read(part, own, TensorView::contiguous(found.data(), Dtype::kF32, own.extent));
    EXPECT_EQ(found, wanted_values(rig, c, BlockQuantizer().quantize(c.coding, host)));
  }
}

TEST_P(Conformance, AScaleDoesNotDependOnThePiecesOfAnUpdate) {
  if (!has_codings()) return;
  on_ranks(1, [](comm::World& world) {
    Rig rig(make_tested_platform(), {}, GetParam());
    comm::Group group(world, comm::all_ranks(world), "all", tested_backend(rig.platform()));
    for (int seed = 0; seed < 4; ++seed) {
      write_in_pieces(rig, {Coding::kFp8, 140, 260, 300}, group.backend(), seed);
      write_in_pieces(rig, {Coding::kMxfp4, 70, 200, 288}, group.backend(), seed);
    }
  });
}

// Every finite code. Every third block has a scale at the lower end of bfloat16's range.
void fill_at_random(const CodedValues& coded, std::mt19937& random) {
  for (uint8_t& code : std::span(static_cast<uint8_t*>(coded.codes.data), coded.codes.numel())) {
    code = static_cast<uint8_t>(random());
    if (is_fp8(coded.coding) && (code & 0x7F) == 0x7F) code &= 0x80;
  }
  auto* scales = static_cast<float*>(coded.scales.data);
  for (int64_t i = 0; i < coded.scales.numel(); ++i) {
    const float mantissa = is_fp8(coded.coding) ? 1 + float(random() % 4096) / 4096 : 1;
    const bool is_tiny = i % (is_fp8(coded.coding) ? 3 : 500) == 2;
    scales[i] = std::ldexp(mantissa, is_tiny ? -127 : -int(random() % 8));
  }
}

void expect_plain_bits(Rig& rig, const Case& c) {
  const Box box = whole_tensor(c);
  const std::vector<float> zeros(box.numel());
  BlockQuantizer quantizer;
  const CodedValues coded =
      quantizer.quantize(c.coding, TensorView::contiguous(zeros.data(), Dtype::kF32, box.extent));
  std::mt19937 random(c.inputs);
  fill_at_random(coded, random);
  const Weight weight = declare(rig, c);
  rig.platform().write_codes(weight, box, coded);
  const std::vector<float> values = wanted_values(rig, c, coded);
  EXPECT_EQ(read_back(rig, weight), values);

  Recorder& r = rig.recorder();
  const Value x = r.record(op::Cast{}, {rig.input(c.inputs)});
  for (const Weight& matrix : {weight, rig.weight(rig.compute(), weight.shape, values)})
    rig.watch_float32(r.linear(x, {matrix}), c.outputs);
  for (const int rows : {1, 5, 20, 40, 150}) rig.launch(rows);
  for (size_t i = 0; i < rig.results().size(); i += 2)
    EXPECT_EQ(rig.results()[i].values, rig.results()[i + 1].values) << "launch " << i / 2;
}

TEST_P(Conformance, ACodedMatrixGivesTheBitsOfItsValues) {
  if (!has_codings()) return;
  const std::vector<std::string> kernel_sets = make_tested_platform()->kernel_sets();
  for (const std::string& kernel_set : kernel_sets) {
    for (const Case& c : kCases) {
      SCOPED_TRACE(testing::Message() << kernel_set << ", " << c.inputs << " inputs");
      Rig rig(make_tested_platform(), {}, GetParam());
      if (kernel_sets.size() > 1) rig.platform().use_kernel_set(kernel_set);
      expect_plain_bits(rig, c);
    }
  }
}

}  // namespace
}  // namespace lockstep::conformance
