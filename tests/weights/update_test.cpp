#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <limits>
#include <numeric>
#include <random>

#include "lockstep/error.h"
#include "support/expect_error.h"
#include "weights/load/ledger.h"
#include "weights/table/copy_plan.h"
#include "weights/table/inspection.h"
#include "weights/table/names.h"

namespace lockstep::weights {
namespace {

const Shape kShape{4, 3, 5};

std::vector<TensorPart> random_parts(std::mt19937& random, size_t count) {
  std::vector<TensorPart> parts;
  for (size_t i = 0; i < count; ++i) {
    Box box = Box::whole(kShape);
    for (int axis = 0; axis < kShape.ndim(); ++axis) {
      const int64_t start = random() % kShape[axis];
      if (random() % 2 == 0) box = box.narrow(axis, start, random() % (kShape[axis] - start + 1));
    }
    parts.push_back({i % 2 == 0 ? "even" : "odd", kShape, box});
  }
  return parts;
}

// The offers from which the plan fills one element of a need.
std::vector<size_t> planned_sources(const CopyPlan& plan, size_t need, const Box& element) {
  std::vector<size_t> sources;
  for (const Copy& copy : plan.copies) {
    if (copy.need == need && intersect(copy.box, element)) sources.push_back(copy.offer);
  }
  return sources;
}

RC_GTEST_PROP(CopyPlan, FillsEachNeededElementOnceFromItsFirstOffer, (uint32_t seed)) {
  std::mt19937 random(seed);
  const std::vector<TensorPart> needs = random_parts(random, 4);
  const std::vector<TensorPart> offers = random_parts(random, random() % 12);
  const CopyPlan plan = plan_copies(needs, offers);
  for (size_t need = 0; need < needs.size(); ++need) {
    bool is_complete = true;
    for (int64_t i = 0; i < kShape.numel(); ++i) {
      const Box element{{i / 15, i / 5 % 3, i % 5}, {1, 1, 1}};
      const auto first = std::ranges::find_if(offers, [&](const TensorPart& offer) {
        return offer.name == needs[need].name && intersect(offer.box, element);
      });
      std::vector<size_t> expected;
      if (intersect(needs[need].box, element)) {
        if (first != offers.end()) expected.push_back(first - offers.begin());
        is_complete = is_complete && first != offers.end();
      }
      RC_ASSERT(planned_sources(plan, need, element) == expected);
    }
    RC_ASSERT(is_complete == (std::ranges::count(plan.incomplete, need) == 0));
  }
}

TEST(CopyPlan, RefusesAnUnknownNameOrAnotherShape) {
  using Parts = std::vector<TensorPart>;
  const Parts needs{{"w", {2, 3}, Box::whole({2, 3})}};
  const Parts unknown{{"v", {2, 3}, Box::whole({2, 3})}};
  const Parts transposed{{"w", {3, 2}, Box::whole({3, 2})}};
  EXPECT_ERROR(plan_copies(needs, unknown), ModelError, "has no tensor v");
  EXPECT_ERROR(plan_copies(needs, transposed), ModelError,
               "w has the shape [3, 2], but the config implies [2, 3]");
}

TEST(Names, LoseTheirWrappers) {
  EXPECT_EQ(unwrapped_name("module._orig_mod.base_model.model.model.layers.0._fsdp_wrapped_module._"
                           "checkpoint_wrapped_module.mlp.up_proj.base_layer.weight"),
            "model.layers.0.mlp.up_proj.weight");
  EXPECT_EQ(unwrapped_name("model.module.weight"), "model.module.weight");
}

RC_GTEST_PROP(Fingerprint, AddsUpOverAnyCutAndSeesAnySwap, (uint32_t seed)) {
  std::mt19937 random(seed);
  std::vector<float> values(kShape.numel());
  std::iota(values.begin(), values.end(), 0.0F);
  const TensorView whole = TensorView::contiguous(values.data(), Dtype::kF32, kShape);
  const auto fingerprint = [&](const Box& box) {
    return inspect(slice(whole, box), box.offset, Dtype::kBF16, true).fingerprint;
  };
  std::vector<TensorPart> offers = random_parts(random, 6);
  std::erase_if(offers, [](const TensorPart& offer) { return offer.name != "even"; });
  offers.push_back({"even", kShape, Box::whole(kShape)});
  uint64_t sum = 0;
  for (const Copy& copy : plan_copies({&offers.back(), 1}, offers).copies)
    sum += fingerprint(copy.box);
  RC_ASSERT(sum == fingerprint(Box::whole(kShape)));
  std::swap(values[random() % 30], values[30 + random() % 30]);
  RC_ASSERT(sum != fingerprint(Box::whole(kShape)));
}

TEST(Inspection, FindsAnInfinityAtEveryPlaceOfEveryLength) {
  for (int64_t length = 1; length < 100; ++length) {
    std::vector<float> values(length, -1.0F);
    const TensorView view = TensorView::contiguous(values.data(), Dtype::kF32, {length});
    for (const Dtype dtype : {Dtype::kF32, Dtype::kBF16}) {
      EXPECT_TRUE(inspect(view, {0}, dtype, false).is_finite);
      for (float& value : values) {
        value = -std::numeric_limits<float>::infinity();
        EXPECT_FALSE(inspect(view, {0}, dtype, false).is_finite);
        value = -1;
      }
    }
  }
}

TEST(Ledger, TakesATiedTensorUnderEitherNameButNotTwoValues) {
  const TensorPart embedding{"embedding", {2}, Box::whole({2})};
  const TensorPart head{"head", {2}, Box::whole({2})};
  Ledger ledger({&embedding, 1}, {{"head", "embedding"}});
  const auto receive = [&](const TensorPart& part, uint64_t fingerprint) {
    return ledger.receive(std::vector<Offer>{{.part = part, .fingerprint = fingerprint}}).size();
  };
  ledger.discard_all();
  EXPECT_EQ(receive(head, 7), 1);
  EXPECT_EQ(receive(embedding, 7), 0);
  ledger.commit();
  EXPECT_EQ(ledger.describe_missing(), "");
  receive(embedding, 8);
  EXPECT_ERROR(receive(head, 9), InvalidArgument, "in the update they differ");
}

}  // namespace
}  // namespace lockstep::weights
