// Buffers and weights.

#include "platform/rig.h"
#include "tensor/half.h"

namespace lockstep::conformance {
namespace {

Rig::Result read_back(Rig& rig, const Weight& weight, const Box& box) {
  Rig::Result result{std::vector<float>(box.numel()), kExact};
  rig.platform().read_weight(weight, box,
                             TensorView::contiguous(result.values.data(), Dtype::kF32, box.extent));
  return result;
}

TEST_P(Conformance, ABufferKeepsItsContentAsItGrows) {
  compare([](Rig& rig) {
    constexpr size_t kHalf = 1 << 20;
    Region region(rig.platform(), MemoryTag::kKvCache, 2 * kHalf);
    std::vector<float> values = rig.random(100);
    region.grow_to(kHalf);
    rig.platform().upload(region.start() + 256, std::as_bytes(std::span(values)));
    std::ranges::fill(values, 0);  // The source is the caller's again.
    region.grow_to(2 * kHalf);
    rig.platform().copy(region.start() + kHalf, region.start() + 256, 400);
    rig.add_result({rig.download<float>(region.start() + kHalf, 100), kExact});
  });
}

TEST_P(Conformance, ADownloadHasTheBytesOfItsPlaceInTheQueue) {
  compare([](Rig& rig) {
    const std::vector<float> first = rig.random(100);
    const Location place = rig.upload(first);
    const std::unique_ptr<Download> download = rig.platform().start_download(place, 400);
    const std::vector<float> second = rig.random(100);
    rig.platform().upload(place, std::as_bytes(std::span(second)));
    rig.add_result({rig.download<float>(place, 100), kExact});
    EXPECT_TRUE(std::ranges::equal(download->wait(), std::as_bytes(std::span(first))));
  });
}

// More than a platform is likely to stage at once.
TEST_P(Conformance, ALargeWeightCrossesWhole) {
  compare([](Rig& rig) {
    const Weight weight = rig.matrix(rig.compute(), 1201, 2003);
    rig.add_result(read_back(rig, weight, Box::whole(weight.shape)));
  });
}

TEST_P(Conformance, AProgramSurvivesTheDecommitOfItsWeights) {
  compare([](Rig& rig) {
    const Shape shape{5, 9};
    const size_t bytes = rig.platform().weight_bytes(rig.compute(), shape);
    Region region(rig.platform(), MemoryTag::kWeights, bytes);
    const Weight weight{region.start(), rig.compute(), shape};
    rig.watch_float32(
        rig.recorder().linear(rig.recorder().record(op::Cast{}, {rig.input(9)}), {weight}), 5);
    for (int version = 0; version < 2; ++version) {
      region.grow_to(bytes);
      const std::vector<float> values = rig.random(shape.numel());
      rig.platform().write_weight(weight, Box::whole(shape),
                                  TensorView::contiguous(values.data(), Dtype::kF32, shape));
      rig.launch(3);
      region.decommit();
      rig.suspend_and_resume();
    }
  });
}

// The digest depends on it.
TEST_P(Conformance, WeightsReadBackWithTheSameRounding) {
  compare([](Rig& rig) {
    std::vector<Weight> weights = {rig.vector(70)};
    for (const Dtype dtype : tested_dtypes({rig.compute(), Dtype::kI8}))
      weights.push_back(rig.matrix(dtype, 45, 70));
    for (const Weight& weight : weights) {
      rig.add_result(read_back(rig, weight, Box::whole(weight.shape)));
      rig.add_result(read_back(rig, weight, Box::whole(weight.shape).narrow(0, 31, 9)));
    }
  });
}

TEST_P(Conformance, BoxesAreWrittenFromAnyDtypeAndStrides) {
  compare([](Rig& rig) {
    const Weight weight = rig.matrix(rig.compute(), 45, 70);
    const std::vector<float> values = rig.random(12 * 7);
    const std::vector<double> doubles(values.begin(), values.end());
    const std::vector<Float16> halves(values.begin(), values.end());
    const auto write = [&](const Shape& offset, const void* data, Dtype dtype,
                           const Shape& strides) {
      rig.platform().write_weight(weight, {offset, {12, 7}},
                                  {const_cast<void*>(data), dtype, {12, 7}, strides});
    };
    write({0, 0}, doubles.data(), Dtype::kF64, {1, 12});
    write({25, 33}, &halves.back(), Dtype::kF16, {-7, -1});
    write({33, 63}, values.data(), Dtype::kF32, {0, 2});
    rig.add_result(read_back(rig, weight, Box::whole(weight.shape)));
  });
}

// Sleep and the balancing of experts move weights as their bytes.
TEST_P(Conformance, AWeightsBytesCanMove) {
  compare([](Rig& rig) {
    for (const Dtype dtype : tested_dtypes({rig.compute(), Dtype::kI8})) {
      Weight weight = rig.matrix(dtype, 45, 70);
      const size_t bytes = rig.platform().weight_bytes(weight.dtype, weight.shape);
      weight.location = rig.upload(rig.download<std::byte>(weight.location, bytes));
      rig.add_result(read_back(rig, weight, Box::whole(weight.shape)));
    }
  });
}

}  // namespace
}  // namespace lockstep::conformance
