// Attention over a paged cache, through the steps that a scheduler would make.

#include <cmath>

#include "platform/sequences.h"

namespace lockstep::conformance {
namespace {

constexpr int kHeadDim = 12;

// Scores and weights are rounded on the way, and a platform may do that at other places.
double attention_tolerance(const Rig& rig) {
  return rig.compute() == Dtype::kF32 ? 4 * kFloat32Sums : 3 * kBfloat16Step;
}

Value make_angles(Rig& rig, int rotary_dim) {
  op::RotaryAngles angles{.scale = 1.1F};
  for (int i = 0; i < rotary_dim / 2; ++i) angles.frequencies.push_back(std::pow(0.3F, i));
  return rig.recorder().record(angles);
}

void run_a_job(Sequences& sequences) {
  sequences.step({{0, 150}, {1, 1}, {2, 9}});
  sequences.step({{3, 32}, {0, 120}, {1, 1}});
  sequences.fork(0, 4);
  sequences.step({{4, 1}, {3, 1}, {2, 1}, {1, 1}, {0, 4}});
  sequences.take_back(0, 3);
  sequences.step({{0, 1}, {1, 33}, {4, 1}});
  sequences.step({});
  sequences.step({{0, 1}, {4, 1}});
}

void run_briefly(Sequences& sequences) {
  sequences.step({{0, 40}, {1, 1}});
  sequences.step({{0, 1}, {1, 2}});
}

struct Heads {
  int queries = 0;
  int keys = 0;
  int first = 0;
  int group_size = 1;
  bool has_norms = false;
  int dim = kHeadDim;
  int unturned = 0;  // The elements of a head that no angle turns.
  float norm_offset = 0;
  int window = 0;
  float soft_cap = 0;
  bool has_sinks = false;
};

void record_attention(Rig& rig, Sequences& sequences, const Heads& heads) {
  const int64_t width = int64_t{heads.queries} * heads.dim;
  op::RotaryKvWrite write{
      sequences.add_cache({rig.compute(), heads.keys, heads.dim}, heads.window)};
  if (heads.has_norms) {
    write.query_norm = {
        .scale = rig.vector(heads.dim), .epsilon = 1e-6F, .offset = heads.norm_offset};
    write.key_norm = {
        .scale = rig.vector(heads.dim), .epsilon = 1e-6F, .offset = heads.norm_offset};
  }
  std::vector<Value> inputs = {rig.input(width), rig.input(int64_t{heads.keys} * heads.dim),
                               rig.input(int64_t{heads.keys} * heads.dim)};
  if (heads.unturned < heads.dim) inputs.push_back(make_angles(rig, heads.dim - heads.unturned));
  Recorder& r = rig.recorder();
  const Value rotated = r.record(write, inputs);
  rig.watch(rotated, width);
  op::PagedAttention attention{write.cache, heads.first, heads.group_size,
                               1 / std::sqrt(static_cast<float>(heads.dim)), heads.soft_cap};
  if (heads.has_sinks)
    attention.sinks = rig.weight(rig.compute(), {heads.queries}, rig.random(heads.queries, 3));
  rig.watch(r.record(attention, {rotated}), width, attention_tolerance(rig));
}

// Layers that are all in one program.
std::function<void(Rig&)> attention_case(const std::vector<Heads>& layers,
                                         void (*run)(Sequences&)) {
  return [=](Rig& rig) {
    Sequences sequences(rig);
    for (const Heads& heads : layers) record_attention(rig, sequences, heads);
    run(sequences);
  };
}

TEST_P(Conformance, RotaryAnglesAtFarPositions) {
  compare([](Rig& rig) {
    rig.watch_float32(make_angles(rig, kHeadDim), kHeadDim);
    const std::vector<Chunk> chunks = {{0, 3, 0}, {3, 2, 131'000}};
    rig.launch({.tokens = count_from(0, 5), .chunks = chunks});
  });
}

TEST_P(Conformance, PagedAttention) {
  // The last is a rank that has only some heads of its two groups.
  for (const Heads& heads : {Heads{2, 2}, Heads{6, 2, 0, 3, true}, Heads{3, 2, 2, 3}}) {
    SCOPED_TRACE(heads.queries);
    compare(attention_case({heads}, run_a_job));
  }
}

TEST_P(Conformance, HeadsThatTurnInPartOrNotAtAll) {
  compare(
      attention_case({{.queries = 2, .keys = 2, .has_norms = true, .unturned = 8, .norm_offset = 1},
                      {.queries = 1, .keys = 1, .dim = 71, .unturned = 5},
                      {.queries = 2, .keys = 2, .unturned = kHeadDim}},
                     run_briefly));
}

// The windows are one key, less than a block, and less and more than a span. Each has a full layer
// beside it.
TEST_P(Conformance, AttentionWithAWindow) {
  for (const int window : {1, 21, 200, 260}) {
    SCOPED_TRACE(window);
    compare(attention_case({{.queries = 2, .keys = 1, .group_size = 2, .window = window}, {1, 1}},
                           run_a_job));
  }
}

TEST_P(Conformance, AttentionWithSinksAndASoftCap) {
  compare(
      attention_case({{.queries = 3, .keys = 2, .first = 2, .group_size = 3, .has_sinks = true},
                      {.queries = 1, .keys = 1, .soft_cap = 0.7F},
                      {.queries = 2, .keys = 2, .window = 45, .soft_cap = 2, .has_sinks = true}},
                     run_a_job));
}

// Each head of the projection is a query and then its gate, which a platform may read in place.
TEST_P(Conformance, GatedAttention) {
  compare([](Rig& rig) {
    constexpr int64_t kDim = kHeadDim;
    Sequences sequences(rig);
    Recorder& r = rig.recorder();
    const KvCache cache = sequences.add_cache({rig.compute(), 1, kHeadDim});
    const Value both = rig.input(6 * kDim);
    const Value q = r.record(op::Columns{0, kDim, 2 * kDim}, {both});
    const Value k = r.record(op::Columns{3, kDim, 6 * kDim}, {both});
    const Value v = r.record(op::Columns{1, 2, kDim}, {both});
    const Value heads = r.record(op::PagedAttention{cache, 0, 3, 0.3F},
                                 {r.record(op::RotaryKvWrite{cache}, {q, k, v})});
    const Value gate = r.record(op::Columns{kDim, kDim, 2 * kDim}, {both});
    rig.input(6 * kDim);  // It would take the memory of `both`, if that were free by now.
    rig.watch(r.record(op::SigmoidGate{}, {gate, heads}), 3 * kDim, attention_tolerance(rig));
    run_briefly(sequences);
  });
}

struct LatentHeads {
  int latent = 0;
  int rotary = 0;
  int plain = 0;
  int value = 0;
  bool rotates_neighbours = true;
};

void run_latent_attention(Rig& rig, const LatentHeads& heads, void (*run)(Sequences&)) {
  constexpr int64_t kHeads = 3;
  const auto [latent, rotary, plain, value, rotates_neighbours] = heads;
  Sequences sequences(rig);
  op::LatentAttention attention{sequences.add_cache({rig.compute(), 1, latent + rotary, latent}),
                                {rig.vector(latent), 1e-6F},
                                {},
                                rotates_neighbours,
                                1 / std::sqrt(static_cast<float>(plain + rotary))};
  for (int head = 0; head < kHeads; ++head) {
    attention.heads.push_back(
        {rig.matrix(rig.compute(), latent, plain), rig.matrix(rig.compute(), value, latent)});
  }
  const Value q = rig.input(kHeads * (plain + rotary));
  const Value kv = rig.input(latent + rotary);
  rig.watch(rig.recorder().record(attention, {q, kv, make_angles(rig, rotary)}), kHeads * value,
            attention_tolerance(rig));
  run(sequences);
}

TEST_P(Conformance, LatentAttention) {
  for (const bool rotates_neighbours : {true, false}) {
    compare([&](Rig& rig) {
      run_latent_attention(rig, {22, 6, 10, 14, rotates_neighbours}, run_a_job);
    });
  }
}

// The sizes of real models, for which a platform may have kernels of their own.
TEST_P(Conformance, AttentionWithLargeHeads) {
  const Heads all[] = {
      {.queries = 2, .keys = 1, .group_size = 2, .dim = 64, .window = 7, .has_sinks = true},
      {.queries = 2, .keys = 2, .dim = 96},
      {.queries = 2, .keys = 1, .group_size = 2, .has_norms = true, .dim = 128, .soft_cap = 2},
      {.queries = 2, .keys = 1, .group_size = 2, .has_norms = true, .dim = 256, .unturned = 192}};
  for (const Heads& heads : all) {
    SCOPED_TRACE(heads.dim);
    compare(attention_case({heads}, run_briefly));
  }
  compare([](Rig& rig) { run_latent_attention(rig, {512, 64, 128, 128}, run_briefly); });
}

TEST_P(Conformance, FullAttention) {
  compare([](Rig& rig) {
    constexpr int64_t kWidth = 3 * kHeadDim;
    const Value q = rig.input(kWidth);
    const Value k = rig.input(kWidth);
    const Value v = rig.input(kWidth);
    rig.watch(rig.recorder().record(op::FullAttention{kHeadDim, 0.3F}, {q, k, v}), kWidth,
              attention_tolerance(rig));
    for (const int rows : {1, 36, kMaxRows}) rig.launch(rows);
  });
}

TEST_P(Conformance, ARowDoesNotDependOnItsBatch) {
  expect_same_last_row(
      GetParam(),
      [](Rig& rig, Sequences& sequences) { record_attention(rig, sequences, {6, 2, 0, 3}); },
      6 * kHeadDim, {{{{0, 100}}}, {{{1, 40}, {0, 60}}, {{0, 39}}, {{1, 1}, {2, 9}, {0, 1}}}});
}

// The row is at position 299, so one window starts in the first span and the other in the second.
TEST_P(Conformance, NorDoesARowWithAWindow) {
  for (const int window : {280, 30}) {
    const Heads heads{.queries = 2,
                      .keys = 1,
                      .group_size = 2,
                      .window = window,
                      .soft_cap = 2,
                      .has_sinks = true};
    expect_same_last_row(
        GetParam(),
        [&](Rig& rig, Sequences& sequences) { record_attention(rig, sequences, heads); },
        2 * kHeadDim,
        {{{{0, 140}}, {{0, 160}}}, {{{0, 159}}, {{1, 9}, {0, 140}}, {{1, 1}, {0, 1}}}});
  }
}

}  // namespace
}  // namespace lockstep::conformance
