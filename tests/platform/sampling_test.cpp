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
  RandomRows(int seed, bool has_masks) : random_(seed) {
    for (int i = 0; i < 40; ++i) add_row();
    if (!has_masks) return;
    for (SampleRow& row : rows_) add_mask(row);
  }

  Batch batch(size_t first, size_t count) const {
    return {.samples = std::span(rows_).subspan(first, count),
            .adjustments = adjustments_,
            .listed_tokens = listed_,
            .masks = masks_};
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

  // From no token to all. The bits past the vocabulary are as random as the others.
  void add_mask(SampleRow& row) {
    row.wants_drawn_logprob = row.scored == kNoToken && one_of({false, true, true});
    if (row.scored != kNoToken || one_of({false, false, false, true})) return;
    row.first_mask_word = static_cast<int32_t>(masks_.size());
    row.mask_words = (kVocabulary + kMaskWordBits - 1) / kMaskWordBits;
    const unsigned percent = one_of({0, 1, 1, 50, 50, 97, 100});
    for (int32_t i = 0; i < row.mask_words; ++i) {
      MaskWord& word = masks_.emplace_back();
      for (int bit = 0; bit < kMaskWordBits; ++bit)
        word |= MaskWord{random_() % 100 < percent} << bit;
    }
  }

  std::mt19937 random_;
  std::vector<SampleRow> rows_;
  std::vector<LogitAdjustment> adjustments_;
  std::vector<TokenId> listed_;
  std::vector<MaskWord> masks_;
};

void read_samples(Rig& rig, const op::Sample& sample, std::span<const SampleRow> rows) {
  Rig::Result integers{.tolerance = kExact};
  Rig::Result logprobs{.tolerance = kFloat32Sums};
  const auto results = rig.download<SampleResult>(sample.results, rows.size());
  size_t room_start = 0;
  for (size_t i = 0; i < rows.size(); room_start += rows[i++].logprobs_room()) {
    const SampleResult& result = results[i];
    integers.values.push_back(result.token);
    if (result.token == kNoToken) continue;
    if (rows[i].wants_drawn_logprob) logprobs.values.push_back(result.drawn_logprob);
    if (!rows[i].wants_logprobs) continue;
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

void run_samples(Rig& rig, int inputs, bool has_masks = false) {
  std::vector<Value> logits(inputs);
  for (Value& value : logits)
    value = rig.recorder().record(op::GatherRows{rig.upload(make_logits(rig)), kVocabulary});
  const op::Sample sample{rig.memory(kMaxRows * sizeof(SampleResult)),
                          rig.memory(kMaxRows * sizeof(TokenLogprob) * 2 * kVocabulary)};
  rig.recorder().record(sample, logits);
  for (int seed = 0; seed < 3; ++seed) {
    const RandomRows rows(seed, has_masks);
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

TEST_P(Conformance, SampleUnderMasks) {
  compare([](Rig& rig) { run_samples(rig, 1, /*has_masks=*/true); });
}

void sample_large_rows(Rig& rig, bool has_many_ties) {
  constexpr int kLarge = 20'011;
  std::vector<float> values = rig.random(kLarge, 3);
  for (float& value : values) value = has_many_ties ? std::round(value) : value;
  const Value logits = rig.recorder().record(op::GatherRows{rig.upload(values), kLarge});
  const op::Sample sample{rig.memory(3 * sizeof(SampleResult)), rig.memory(1 << 16)};
  rig.recorder().record(sample, {logits});
  const std::vector<SampleRow> rows = {
      {.temperature = 0.8F, .top_p = 0.95F, .uniform = 0.7, .wants_logprobs = true},
      {.temperature = 1, .top_k = 50, .uniform = 0.2, .wants_logprobs = true, .top_logprobs = 1500},
      {.temperature = 0}};
  rig.launch({.samples = rows});
  read_samples(rig, sample, rows);
}

// A platform may give a real model's rows more threads.
TEST_P(Conformance, SampleFromALargeVocabulary) {
  compare([](Rig& rig) { sample_large_rows(rig, false); });
}

TEST_P(Conformance, SampleAmongThousandsOfTies) {
  compare([](Rig& rig) { sample_large_rows(rig, true); });
}

// What lets a step be queued before the host has seen the last one's tokens.
TEST_P(Conformance, TokensAndTheirHistoryPassThroughSlots) {
  if (!make_tested_platform()->traits().runs_ahead) GTEST_SKIP() << "it does not run ahead";
  compare_on(2, [](Rig& rig) {
    Recorder& r = rig.recorder();
    const Location slots = rig.upload(std::vector<TokenSlot>(4));
    const Value logits = r.record(op::GatherRows{rig.upload(rig.random(kVocabulary)), kVocabulary});
    const Value own = r.record(op::AllToAll{{kVocabulary, kVocabulary}}, {logits});
    const op::Sample sample{rig.memory(4 * sizeof(SampleResult)), rig.memory(8), slots};
    r.record(op::KeepTokens{slots}, {r.record(op::JoinRows{}, {r.record(sample, {own})})});
    std::vector<SampleRow> rows(3, {.temperature = 1, .uniform = 0.3, .history = 5, .seed = 9});
    rows[0].slot = 3;
    rows[2].slot = 1;
    rows[2].history = 6;
    for (int step = 0; step < 3; ++step) {
      rig.launch({.samples = rows});
      rows[0].follows_slot = rows[2].follows_slot = true;
    }
    for (const auto [history, token] : rig.download<TokenSlot>(slots, 4))
      rig.add_result({{static_cast<float>(history >> 40), static_cast<float>(token)}, kExact});
  });
  compare([](Rig& rig) {
    const Location slots = rig.upload(std::vector<TokenSlot>{{.token = 7}, {.token = 2}, {}});
    rig.watch_float32(rig.recorder().record(op::Embed{rig.matrix(rig.compute(), 9, 5), 0, slots}),
                      5, kExact);
    const std::vector<TokenId> tokens = {token_in_slot(1), 4, token_in_slot(0), token_in_slot(2)};
    rig.launch({.tokens = tokens});
  });
}

TEST_P(Conformance, SampleAfterAProcessor) {
  compare([](Rig& rig) { run_samples(rig, 2); });
}

}  // namespace
}  // namespace lockstep::conformance
