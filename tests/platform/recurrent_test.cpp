// The ops that keep a state for each sequence.

#include "platform/sequences.h"

namespace lockstep::conformance {
namespace {

// Some chunks are shorter than a convolution, and others longer than a platform may take at once.
void run_with_states(Sequences& sequences) {
  sequences.step({{1, 1}, {0, 70}, {2, 2}});
  sequences.step({{3, 32}, {0, 33}, {1, 1}});
  sequences.fork(0, 4);
  sequences.restart(3);
  sequences.step({{4, 1}, {3, 1}, {2, 1}, {1, 1}, {0, 4}});
  sequences.step({});
  sequences.step({{0, 1}, {4, 1}, {3, 17}});
}

Value record_convolution(Rig& rig, Sequences& sequences, const std::vector<Value>& inputs,
                         int64_t taps) {
  op::CausalConvolution convolution;
  for (const Value input : inputs)
    convolution.kernels.push_back(
        rig.matrix(rig.compute(), rig.recorder().type(input).width, taps));
  convolution.state = sequences.add_state(convolution.state_floats());
  return rig.recorder().record(convolution, inputs);
}

TEST_P(Conformance, CausalConvolution) {
  compare([](Rig& rig) {
    Sequences sequences(rig);
    for (const int taps : {2, 4, 7}) {
      const Value picked = rig.recorder().record(op::Columns{2, 3, 7}, {rig.input(21)});
      const std::vector<Value> inputs = {picked, rig.input(0), rig.input(270)};
      rig.watch_float32(record_convolution(rig, sequences, inputs, taps), 279);
    }
    run_with_states(sequences);
  });
}

// Of a rule that has only its sizes.
void record_delta_net(Rig& rig, Sequences& sequences, op::DeltaRule rule) {
  Recorder& r = rig.recorder();
  const int64_t heads = rule.value_heads();
  std::vector<float> log_rates = rig.random(heads, 0.3F);
  for (int64_t i = 0; i < heads; ++i)
    log_rates[i] += i % 2 == 0 ? -4 : 1;  // Long and short memories.
  rule.log_rate = rig.weight(rig.compute(), {heads}, log_rates);
  rule.step_bias = rig.vector(heads);
  rule.state = sequences.add_state(rule.state_floats());

  const int64_t width = heads * rule.value_dim;
  const Value qkv = rig.input(int64_t{2} * rule.key_heads * rule.key_dim + width);
  const Value gates = rig.input(2 * heads, /*spread=*/2);
  const Value b = r.record(op::Columns{0, 1, 2}, {gates});
  const Value a = r.record(op::Columns{1, 1, 2}, {gates});
  rig.watch_float32(r.record(rule, {record_convolution(rig, sequences, {qkv}, 4), b, a}), width);
}

TEST_P(Conformance, DeltaRule) {
  // The second has the heads of real models, and the last is a rank that has none.
  const op::DeltaRule rules[] = {{2, 3, 11, 37}, {1, 2, 128, 128}, {0, 2, 16, 16}};
  for (const op::DeltaRule& rule : rules) {
    SCOPED_TRACE(rule.key_dim);
    compare([&](Rig& rig) {
      Sequences sequences(rig);
      record_delta_net(rig, sequences, rule);
      run_with_states(sequences);
    });
  }
}

TEST_P(Conformance, AStateDoesNotDependOnWhereChunksEnd) {
  expect_same_last_row(
      GetParam(),
      [](Rig& rig, Sequences& sequences) { record_delta_net(rig, sequences, {1, 2, 20, 12}); }, 24,
      {{{{0, 100}}},
       {{{1, 40}, {0, 1}}, {{0, 2}}, {{0, 65}, {1, 3}}, {{0, 31}}, {{1, 1}, {2, 9}, {0, 1}}}});
}

}  // namespace
}  // namespace lockstep::conformance
