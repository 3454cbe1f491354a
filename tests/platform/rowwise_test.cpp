// The ops that need no cache and no other rank. Widths are odd, to meet the ends of vectors.

#include "platform/rig.h"

namespace lockstep::conformance {
namespace {

constexpr int64_t kWidth = 70;

void launch_several(Rig& rig) {
  for (const int rows : {1, 0, 37, kMaxRows}) rig.launch(rows);
}

TEST_P(Conformance, EmbedGivesNegativeZeroForAnotherRanksToken) {
  compare([](Rig& rig) {
    for (const Dtype dtype : tested_dtypes({rig.compute(), Dtype::kI8})) {
      const Weight table = rig.matrix(dtype, 20, kWidth);
      rig.watch_float32(rig.recorder().record(op::Embed{table, /*first_token=*/5}), kWidth, kExact);
    }
    rig.watch_float32(rig.recorder().record(op::Embed{rig.matrix(rig.compute(), 0, kWidth)}),
                      kWidth, kExact);
    launch_several(rig);
    EXPECT_TRUE(std::signbit(rig.results().front().values.front()));
  });
}

TEST_P(Conformance, AddScaleCastAndConcat) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value a = rig.input(kWidth);
    const Value b = rig.input(kWidth);
    rig.watch_float32(r.record(op::Add{}, {a, b}), kWidth, kExact);
    rig.watch_float32(r.record(op::Scale{0.3F}, {a}), kWidth, kExact);
    const Value left = r.record(op::Cast{}, {a});
    rig.watch(r.record(op::Concat{}, {left, r.record(op::Cast{}, {rig.input(9)})}), kWidth + 9,
              kExact);
    launch_several(rig);
  });
}

TEST_P(Conformance, Norms) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = rig.input(kWidth, /*spread=*/0.01F);  // So that epsilon counts.
    op::RmsNorm rms{rig.vector(kWidth), 1e-4F};
    rig.watch(r.record(rms, {x}), kWidth);
    rms.keeps_float32 = true;
    rig.watch_float32(r.record(rms, {x}), kWidth);
    rms.offset = 1;
    rig.watch_float32(r.record(rms, {x}), kWidth);
    op::LayerNorm layer{rig.vector(kWidth), rig.vector(kWidth), 1e-4F};
    rig.watch(r.record(layer, {x}), kWidth);
    layer.keeps_float32 = true;
    rig.watch_float32(r.record(layer, {x}), kWidth);
    launch_several(rig);
  });
}

TEST_P(Conformance, Activations) {
  compare([](Rig& rig) {
    const Value gate = rig.input(kWidth, /*spread=*/3);
    rig.watch(rig.recorder().record(op::Gelu{}, {gate}), kWidth);
    rig.watch(rig.recorder().record(op::GatedSilu{}, {gate, rig.input(kWidth)}), kWidth);
    rig.watch(rig.recorder().record(op::GatedGelu{}, {gate, rig.input(kWidth)}), kWidth);
    launch_several(rig);
  });
}

TEST_P(Conformance, SoftCapNearZeroAndFarFromIt) {
  compare([](Rig& rig) {
    for (const float spread : {1e-3F, 10.0F, 1e4F})
      rig.watch_float32(rig.recorder().record(op::SoftCap{30}, {rig.input(kWidth, spread)}),
                        kWidth);
    launch_several(rig);
  });
}

TEST_P(Conformance, Columns) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value picked = r.record(op::Columns{2, 5, 14}, {rig.input(kWidth)});
    rig.watch_float32(picked, 25, kExact);
    rig.watch_float32(r.record(op::Columns{7, 3, 25}, {picked}), 3, kExact);
    rig.watch_float32(r.record(op::Columns{0, 0, 25}, {picked}), 0, kExact);
    launch_several(rig);
  });
}

TEST_P(Conformance, SigmoidGateAndGatedHeadNorm) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = rig.input(kWidth, /*spread=*/0.01F);
    const Value picked = r.record(op::Columns{1, 10, 11}, {rig.input(77, /*spread=*/3)});
    for (const Value gate : {rig.input(1), picked}) {
      rig.watch_float32(r.record(op::SigmoidGate{}, {gate, x}), kWidth);
      rig.watch(r.record(op::SigmoidGate{}, {gate, r.record(op::Cast{}, {x})}), kWidth);
    }
    const op::RmsNorm norm{.scale = rig.vector(kWidth / 2), .epsilon = 1e-4F, .offset = 0.5F};
    rig.watch(r.record(op::GatedHeadNorm{norm}, {picked, x}), kWidth);
    launch_several(rig);
  });
}

TEST_P(Conformance, LinearSumsInFloat32) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = r.record(op::Cast{}, {rig.input(kWidth)});
    rig.watch_float32(r.linear(x, {rig.matrix(rig.compute(), 45, kWidth)}), 45);
    rig.watch_float32(r.linear(x, {rig.matrix(rig.compute(), 3, kWidth), rig.vector(3)}), 3);
    rig.watch_float32(r.linear(x, {rig.matrix(rig.compute(), 1, kWidth)}), 1);
    rig.watch_float32(r.linear(x, {rig.matrix(rig.compute(), 0, kWidth), rig.vector(0)}), 0);
    launch_several(rig);
  });
}

// In the order in which a platform may fuse them, and wider than it may work on at once.
TEST_P(Conformance, AResidualItsNormAndAGatedMlp) {
  compare([](Rig& rig) {
    constexpr int64_t kWide = 1100;
    Recorder& r = rig.recorder();
    const op::RmsNorm norm{rig.vector(kWide), 1e-6F};
    const op::Linear gate{rig.matrix(rig.compute(), 21, kWide), rig.vector(21)};
    const op::Linear up{rig.matrix(rig.compute(), 21, kWide), rig.vector(21)};
    const Value a = rig.input(kWide);
    const Value sum = r.record(op::Add{}, {a, rig.input(kWide)});
    const Value x = r.record(norm, {sum});
    const Value gated = r.linear(x, gate);
    rig.watch(r.record(op::GatedSilu{}, {gated, r.linear(x, up)}), 21);
    rig.watch_float32(sum, kWide, kExact);
    launch_several(rig);
  });
}

// Its depth is a multiple of 64, for which a platform may have kernels of its own.
TEST_P(Conformance, AGatedMlpWithGelu) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = r.record(op::Cast{}, {rig.input(128, /*spread=*/2)});
    const Value gate = r.linear(x, {rig.matrix(rig.compute(), 72, 128)});
    rig.watch(r.record(op::GatedGelu{}, {gate, r.linear(x, {rig.matrix(rig.compute(), 72, 128)})}),
              72);
    launch_several(rig);
  });
}

TEST_P(Conformance, LinearInInt8) {
  compare_in_int8(1, [](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = r.record(op::Cast{}, {rig.input(kWidth)});
    rig.watch_float32(r.linear(x, {rig.matrix(Dtype::kI8, 45, kWidth), rig.vector(45)}), 45,
                      kInt8Step);
    launch_several(rig);
  });
}

op::Linear adapted_linear(Rig& rig) {
  op::Linear linear{rig.matrix(rig.compute(), 45, kWidth)};
  for (const int rank : {3, 8}) {
    linear.adapters.push_back({.id = 100 + rank,
                               .a = rig.matrix(rig.compute(), rank, kWidth),
                               .b = rig.matrix(rig.compute(), 45, rank),
                               .scale = 0.5F});
  }
  return linear;
}

double adapter_tolerance(const Rig& rig) {
  return rig.compute() == Dtype::kF32 ? kFloat32Sums : kBfloat16Step;
}

TEST_P(Conformance, AdaptersApplyToTheirChunksAndToRowsSelectedFromThem) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = r.record(op::Cast{}, {rig.input(kWidth)});
    const op::Linear linear = adapted_linear(rig);
    rig.watch_float32(r.linear(x, linear), 45, adapter_tolerance(rig));
    rig.watch_float32(r.linear(r.record(op::SelectRows{}, {x}), linear), 45,
                      adapter_tolerance(rig));
    const std::vector<Chunk> chunks = {{.first_row = 0, .rows = 2, .adapter = 108},
                                       {.first_row = 2, .rows = 1},
                                       {.first_row = 3, .rows = 2, .adapter = 103},
                                       {.first_row = 5, .rows = 1, .adapter = 7},
                                       {.first_row = 6, .rows = 1, .adapter = 108}};
    const std::vector<int32_t> outputs = {6, 5, 4, 2, 1, 1, 0};
    rig.launch({.tokens = count_from(0, 7), .chunks = chunks, .output_rows = outputs});
    const std::vector<Chunk> long_chunks = {{.first_row = 0, .rows = 90, .adapter = 103},
                                            {.first_row = 90, .rows = 10, .adapter = 108}};
    const std::vector<int32_t> all = count_from(0, 100);
    rig.launch({.tokens = all, .chunks = long_chunks, .output_rows = all});
  });
}

TEST_P(Conformance, AdaptersApplyToTheirSamples) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = r.record(
        op::Cast{}, {r.record(op::GatherRows{rig.upload(rig.random(4 * kWidth)), kWidth})});
    rig.watch_float32(r.linear(x, adapted_linear(rig)), 45, adapter_tolerance(rig));
    const std::vector<SampleRow> samples = {
        {.source_row = 3, .adapter = 103}, {.source_row = 3}, {.source_row = 0, .adapter = 108}};
    rig.launch({.samples = samples});
  });
}

TEST_P(Conformance, SelectAndGatherRows) {
  compare([](Rig& rig) {
    Recorder& r = rig.recorder();
    const Value x = r.record(op::GatherRows{rig.upload(rig.random(9 * kWidth)), kWidth});
    rig.watch_float32(r.record(op::SelectRows{}, {x}), kWidth, kExact);
    const std::vector<int32_t> sources = {8, 0, 3, 3, 5};
    for (const std::vector<int32_t>& outputs : {std::vector{4, 0, 2}, std::vector<int32_t>()}) {
      rig.launch({.tokens = sources, .source_rows = sources, .output_rows = outputs},
                 std::ssize(outputs));
    }
  });
}

TEST_P(Conformance, ReplaceRows) {
  compare([](Rig& rig) {
    const Value x = rig.input(kWidth);
    const Location stored = rig.upload(rig.random(4 * kWidth));
    rig.watch_float32(rig.recorder().record(op::ReplaceRows{stored}, {x}), kWidth, kExact);
    rig.watch_float32(x, kWidth, kExact);
    const std::vector<int32_t> sources = {kNoRow, 3, 0, kNoRow, 3};
    rig.launch({.tokens = count_from(0, 5), .source_rows = sources});
    rig.launch(5);
  });
}

TEST_P(Conformance, RouteInEveryStyle) {
  compare([](Rig& rig) {
    using Score = op::Route::Score;
    constexpr int64_t kExperts = 12;
    const Weight bias = rig.weight(Dtype::kF32, {kExperts}, rig.random(kExperts, 0.1F));
    const op::Route routes[] = {
        {.top_k = 3},
        {.top_k = 3, .groups = 4, .kept_groups = 2, .scale = 16},
        {Score::kSigmoid, 3, bias, 3, 2, /*group_top=*/2, /*normalises=*/true, 2.5F}};
    for (const float spread : {1.0F, 1e-30F}) {  // The second makes all scores equal.
      const Value logits = rig.input(kExperts, spread);
      for (const op::Route& route : routes)
        rig.watch_float32(rig.recorder().record(route, {logits}), 6);
    }
    launch_several(rig);
  });
}

TEST_P(Conformance, RouteAmongHundredsOfExperts) {
  compare([](Rig& rig) {
    const op::Route route{.top_k = 10, .normalises = true};
    rig.watch_float32(rig.recorder().record(route, {rig.input(512)}), 20, kFloat32Sums / 512);
    rig.launch(9);
  });
}

}  // namespace
}  // namespace lockstep::conformance
