#include <vector>

#include "cpu/sampler.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

class SampleStage : public Stage {
 public:
  SampleStage(const StageContext& context, const Op& op, const op::Sample& sample)
      : logits_(context.input(op)),
        results_(context.memory.address<SampleResult>(sample.results)),
        top_logprobs_(context.memory.address<TokenLogprob>(sample.top_logprobs)),
        samplers_(context.threads, Sampler(context.kernels, logits_.type.width)) {}

  void run(const Step& step, ThreadTeam::Member& member, float* /*scratch*/) override {
    const Range own = step.rows_of(logits_);
    const auto rows = step.batch.samples.subspan(own.begin, own.size());
    member.for_each(own.size(), [&](int64_t index) {
      TokenLogprob* top = top_logprobs_;
      for (const SampleRow& earlier : rows.first(index)) top += earlier.top_logprobs;
      const SampleRow& row = rows[index];
      const auto adjustments =
          step.batch.adjustments.subspan(row.first_adjustment, row.adjustments);
      results_[index] = samplers_[member.index()].sample(logits_.row(index), row, adjustments, top);
    });
  }

 private:
  Matrix logits_;
  SampleResult* results_;
  TokenLogprob* top_logprobs_;
  std::vector<Sampler> samplers_;
};

}  // namespace

StagePtr make_sample(const StageContext& context, const Op& op) {
  return std::make_unique<SampleStage>(context, op, std::get<op::Sample>(op.operation));
}

}  // namespace lockstep::cpu
