// The ops that keep a state for each sequence.

#include "program/ops.h"

namespace lockstep::gpu {
namespace {

void check_limit(const char* key, int64_t value, int limit) {
  if (value <= limit) return;
  throw InvalidArgument("the platform cuda takes a " + std::string(key) + " up to " +
                        std::to_string(limit) + ", not " + std::to_string(value));
}

}  // namespace

void lower_op(Lowering& l, const Op& op, const op::CausalConvolution& convolution) {
  check_limit("linear_conv_kernel_dim", convolution.taps(), Convolution::kMostTaps);
  std::vector<Convolution::Input> inputs(op.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs[i] = {l.columns(op, i), l.matrix(convolution.kernels[i])};
  add_kernel(l, convolve,
             {.batch = l.batch(),
              .inputs = l.table(inputs),
              .taps = static_cast<int>(convolution.taps()),
              .state = l.view(convolution.state),
              .out = l.output(op)},
             l.rows(*op.output));
}

void lower_op(Lowering& l, const Op& op, const op::DeltaRule& rule) {
  check_limit("linear_key_head_dim", rule.key_dim, DeltaRecurrence::kWidestKey);
  const Matrix out = l.output(op);
  if (out.width == 0) return;
  add_kernel(l, apply_delta_rule,
             {.batch = l.batch(),
              .qkv = l.input(op),
              .b = l.columns(op, 1),
              .a = l.columns(op, 2),
              .log_rates = l.vector(rule.log_rate),
              .step_biases = l.vector(rule.step_bias),
              .key_heads = rule.key_heads,
              .group_size = rule.group_size,
              .key_dim = rule.key_dim,
              .value_dim = rule.value_dim,
              .state = l.view(rule.state),
              .factors = l.workspace<DeltaFactors>(l.program().max_rows * rule.value_heads()),
              .out = out},
             l.rows(*op.output));
}

}  // namespace lockstep::gpu
