// op::Sample. Tokens and ranks must be the built-in platform's, so that a seed draws the same.

#include "platform/rig.h"

namespace lockstep::conformance {
namespace {

constexpr int kVocabulary = 777;
constexpr int kLogitRows = 12;

// Few distinct values, so that cuts and lists meet ties. Three rows are broken, and one is masked
// but for two tokens.
std::vector<float> make_logits(Rig& rig) {
  std::vector<float> logits = rig.random(int64_t{kLogitRows} * kVocabulary, /*spread=*/3);
  for (float& logit : logits) logit = std::round(logit * 2) / 2;
  logits[5] = NAN;
  logits[kVocabulary + 5] = INFINITY;
  std::fill_n(&logits[2 * kVocabulary], 2 * kVocabulary - 2, -INFINITY);
  return logits;
}

class RandomRows {
 public:
  explicit RandomRows(int seed) : random_(seed) {
    for (int i = 0; i < 40; ++i) add_row();
  }

  Batch batch(size_t first, size_t count) const {
    return {.samples = std::span(rows_).subspan(first, count),
            .adjustments = adjustments_,
            .listed_tokens = listed_};
  }

 private:
  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  void add_row() {
    SampleRow row{.source_row = static_cast<int32_t>(random_() % kLogitRows),
                  .scored = one_of({kNoToken, kNoToken, kNoToken, kVocabulary - 1}),
                  .temperature = one_of({0.0F, 0.7F, 1.0F, 1.9F}),
                  .min_p = one_of({0.0F, 0.0F, 0.03F}),
                  .top_p = one_of({1.0F, 1.0F, 0.83F, 0.001F}),
                  .top_k = one_of({0, 0, 1, 13, kVocabulary}),
                  .uniform = std::uniform_real_distribution<double>()(random_),
                  .first_adjustment = static_cast<int32_t>(adjustments_.size()),
                  .adjustments = one_of({0, 0, 60}),
                  .wants_logprobs = one_of({false, true, true}),
                  .logprobs_mode = static_cast<LogprobsMode>(random_() % 3),
                  .first_listed_token = static_cast<int32_t>(listed_.size())};
    for (int32_t i = 0; i < row.adjustments; ++i) {
      adjustments_.push_back(
          {i * 11, one_of({0.0F, 4.0F, -INFINITY}), one_of({1.0F, 2.0F}), one_of({0.0F, 0.5F})});
    }
    if (row.wants_logprobs) {
      row.top_logprobs = one_of({0, 5, 5, kVocabulary});
      row.listed_tokens = one_of({0, 3});
    }
    for (int32_t i = 0; i < row.listed_tokens; ++i) listed_.push_back(random_() % kVocabulary);
    rows_.push_back(row);
  }

  std::mt19937 random_;
  std::vector<SampleRow> rows_;
  std::vector<LogitAdjustment> adjustments_;
  std::vector<TokenId> listed_;
};

void read_samples(Rig& rig, const op::Sample& sample, std::span<const SampleRow> rows) {
  Rig::Result integers{.tolerance = kExact};
  Rig::Result logprobs{.tolerance = kFloat32Sums};
  const auto results = rig.download<SampleResult>(sample.results, rows.size());
  size_t room_start = 0;
  for (size_t i = 0; i < rows.size(); room_start += rows[i++].logprobs_room()) {
    const SampleResult& result = results[i];
    integers.values.push_back(result.token);
    if (result.token == kNoToken || !rows[i].wants_logprobs) continue;
    integers.values.push_back(result.rank);
    integers.values.push_back(result.top_logprobs);
    logprobs.values.push_back(result.logprob);
    const Location room = sample.logprobs + room_start * sizeof(TokenLogprob);
    const int count = rows[i].listed_tokens + result.top_logprobs;
    for (const auto [token, logprob] : rig.download<TokenLogprob>(room, count)) {
      integers.values.push_back(token);
      logprobs.values.push_back(logprob);
    }
  }
  rig.add_result(integers);
  rig.add_result(logprobs);
}

void run_samples(Rig& rig, int inputs) {
  std::vector<Value> logits(inputs);
  for (Value& value : logits)
    value = rig.recorder().gather_rows(rig.upload(make_logits(rig)), kVocabulary);
  const op::Sample sample{rig.memory(kMaxRows * sizeof(SampleResult)),
                          rig.memory(kMaxRows * sizeof(TokenLogprob) * 2 * kVocabulary)};
  rig.recorder().sample(logits, sample);
  for (int seed = 0; seed < 3; ++seed) {
    const RandomRows rows(seed);
    // Alone, a row may take a shorter way.
    for (const Batch& batch :
         {rows.batch(0, 36), rows.batch(36, 1), rows.batch(37, 1), rows.batch(38, 2)}) {
      rig.launch(batch);
      read_samples(rig, sample, batch.samples);
    }
  }
}

TEST_P(Conformance, Sample) {
  compare([](Rig& rig) { run_samples(rig, 1); });
}

TEST_P(Conformance, SampleAfterAProcessor) {
  compare([](Rig& rig) { run_samples(rig, 2); });
}

}  // namespace
}  // namespace lockstep::conformance
