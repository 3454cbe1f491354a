#include <vector>

#include "cpu/kernels/sampler.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

class SampleStage : public Stage {
 public:
  SampleStage(const StageContext& context, const Op& op, const op::Sample& sample)
      : logits_(context.input(op)),
        processed_(context.matrix(op.inputs.back())),
        results_(context.memory.address<SampleResult>(sample.results)),
        logprobs_(context.memory.address<TokenLogprob>(sample.logprobs)),
        slots_(sample.slots ? context.memory.address<TokenSlot>(*sample.slots) : nullptr),
        tokens_(op.output ? context.output(op) : Matrix()),
        samplers_(context.threads, Sampler(context.kernels, logits_.type.width)) {}

  std::string_view name() const override { return "sample"; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* /*scratch*/) override {
    const Range own = launch.rows_of(logits_);
    const auto rows = launch.batch.samples.subspan(own.begin, own.size());
    member.for_each(own.size(), [&](int64_t index) {
      TokenLogprob* logprobs = logprobs_;
      for (const SampleRow& earlier : rows.first(index)) logprobs += earlier.logprobs_room();
      const Sampler::Logits logits{logits_.row(index), processed_.row(index)};
      SampleRow row = rows[index];
      row.uniform = row.place(slots_);
      results_[index] = samplers_[member.index()].sample(logits, row, launch.batch, logprobs);
      if (slots_ != nullptr) *tokens_.row(index) = static_cast<float>(results_[index].token);
    });
  }

 private:
  Matrix logits_;
  Matrix processed_;
  SampleResult* results_;
  TokenLogprob* logprobs_;
  const TokenSlot* slots_;
  Matrix tokens_;
  std::vector<Sampler> samplers_;
};

}  // namespace

void add_stages(const StageContext& context, const Op& op, const op::Sample& sample,
                Stages& stages) {
  stages.push_back(std::make_unique<SampleStage>(context, op, sample));
}

}  // namespace lockstep::cpu
