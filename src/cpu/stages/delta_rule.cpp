#include "cpu/stages/state_view.h"
#include "lockstep/plugin/scalar_math.h"

namespace lockstep::cpu {
namespace {

static_assert(op::DeltaRule::kColumns == kPanelWidth);

// A task is one value head of one chunk. The head's state is a list of panels, and each takes a run
// of tokens in turn, so that it stays in the L1 cache.
class DeltaRuleStage : public Stage {
 public:
  DeltaRuleStage(const StageContext& context, const Op& op, const op::DeltaRule& rule)
      : kernels_(context.kernels),
        rule_(rule),
        state_(context.memory, rule.state),
        log_rates_(context.vector(rule.log_rate)),
        step_biases_(context.vector(rule.step_bias)),
        qkv_(context.input(op, 0)),
        b_(context.input(op, 1)),
        a_(context.input(op, 2)),
        out_(context.output(op)),
        // With these scales, an RMS norm gives a key the length 1, and a query 1 / sqrt(key_dim).
        key_scale_(rule.key_dim, 1 / std::sqrt(static_cast<float>(rule.key_dim))),
        query_scale_(rule.key_dim, 1 / static_cast<float>(rule.key_dim)) {}

  size_t scratch_floats() const override { return 2 * kRunTokens * rule_.key_dim; }
  std::string_view name() const override { return "delta rule"; }

  Work work(const Launch& launch) const override {
    const auto floats = static_cast<double>(rule_.state_floats());
    return {6 * floats * static_cast<double>(launch.batch.rows()),
            2 * sizeof(float) * floats * static_cast<double>(launch.batch.chunks.size())};
  }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const int64_t heads = rule_.value_heads();
    member.for_each(std::ssize(launch.batch.chunks) * heads, [&](int64_t task) {
      const Chunk& chunk = launch.batch.chunks[task / heads];
      const int64_t head = task % heads;
      float* const state = state_.open(chunk, head * rule_.head_floats(), rule_.head_floats());
      const int64_t end = chunk.first_row + chunk.rows;
      for (int64_t first = chunk.first_row; first < end; first += kRunTokens)
        run_tokens({first, std::min(first + kRunTokens, end)}, head, state, scratch);
    });
  }

 private:
  static constexpr int64_t kRunTokens = 8;

  // `room` gets the row's query and key.
  DeltaStep prepare(int64_t row, int64_t head, float* room) const {
    const int64_t size = rule_.key_dim;
    const float epsilon = op::DeltaRule::kEpsilon / static_cast<float>(size);
    const float* query = qkv_.row(row) + head / rule_.group_size * size;
    kernels_.rms_norm(room, query, {query_scale_.data(), epsilon}, size);
    kernels_.rms_norm(room + size, query + rule_.key_heads * size, {key_scale_.data(), epsilon},
                      size);
    const auto [decay, beta] =
        delta_gates(b_.row(row)[head], a_.row(row)[head], log_rates_[head], step_biases_[head]);
    return {.query = room,
            .key = room + size,
            .key_dim = key_scale_.size(),
            .decay = decay,
            .beta = beta};
  }

  void run_tokens(Range rows, int64_t head, float* state, float* scratch) const {
    DeltaStep steps[kRunTokens];
    for (int64_t i = 0; i < rows.size(); ++i)
      steps[i] = prepare(rows.begin + i, head, scratch + 2 * i * rule_.key_dim);
    const int64_t values_start = int64_t{2} * rule_.key_heads * rule_.key_dim;
    for (int64_t first = 0; first < rule_.value_dim; first += kPanelWidth) {
      const int64_t column = head * rule_.value_dim + first;
      const int64_t width = std::min<int64_t>(kPanelWidth, rule_.value_dim - first);
      for (int64_t i = 0; i < rows.size(); ++i) {
        float values[kPanelWidth] = {};
        std::copy_n(qkv_.row(rows.begin + i) + values_start + column, width, values);
        DeltaStep step = steps[i];
        step.state = state + first * rule_.key_dim;
        step.values = values;
        kernels_.delta_step(step);
        std::copy_n(values, width, out_.row(rows.begin + i) + column);
      }
    }
  }

  const KernelSet& kernels_;
  op::DeltaRule rule_;
  StateView state_;
  const float* log_rates_;
  const float* step_biases_;
  Matrix qkv_;
  Matrix b_;
  Matrix a_;
  Matrix out_;
  std::vector<float> key_scale_;
  std::vector<float> query_scale_;
};

}  // namespace

void add_stages(const StageContext& context, const Op& op, const op::DeltaRule& rule,
                Stages& stages) {
  stages.push_back(std::make_unique<DeltaRuleStage>(context, op, rule));
}

}  // namespace lockstep::cpu
