// op::Sample, for all of a rank's rows at once. docs/reference/sampling.md has the rules.

#include <algorithm>
#include <cfloat>

#include "ops/ops.h"
#include "ops/ranking.h"

namespace lockstep::aten {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

bool is_drawn(const SampleRow& row) { return row.scored == kNoToken && row.temperature > 0; }
bool is_truncated(const SampleRow& row) {
  return is_drawn(row) && (row.top_k > 0 || row.top_p < 1);
}
bool reports_processed(const SampleRow& row) {
  return row.logprobs_mode == LogprobsMode::kProcessed;
}

// Never 0 or infinite, so that no product with a logit is NaN.
float inverse_temperature(const SampleRow& row) {
  return row.temperature == 0 ? 1 : std::clamp(1 / row.temperature, FLT_MIN, FLT_MAX);
}

at::Tensor row_max(const at::Tensor& x) { return x.amax(1, /*keepdim=*/true); }
at::Tensor row_sum(const at::Tensor& x) { return x.sum(1, /*keepdim=*/true); }

// Only a mask makes a log-probability infinite.
at::Tensor logprobs_of(const at::Tensor& logits, const at::Tensor& factor) {
  return (logits - row_max(logits))
      .mul_(factor)
      .log_softmax(1)
      .clamp_min_(-FLT_MAX)
      .masked_fill_(logits == -kInfinity, -kInfinity);
}

class Sampler {
 public:
  Sampler(const Launch& launch, std::span<const SampleRow> rows) : step_(launch), rows_(rows) {}

  void run(const op::Sample& destination, const at::Tensor& raw, const at::Tensor& given) const {
    at::Tensor logits = adjust(apply_masks(given));
    const at::Tensor best = row_max(logits);
    const at::Tensor is_valid = row_max(raw).isfinite() & best.isfinite();

    at::Tensor tokens = logits.argmax(1, /*keepdim=*/true);
    if (any(is_drawn)) {
      const at::Tensor weights = weigh(logits, best);
      const at::Tensor draws = column(is_drawn);
      tokens = at::where(draws, draw(weights), tokens);
      if (any(reports_processed) || any(&SampleRow::wants_drawn_logprob))
        logits = logits.masked_fill(draws & (weights == 0), -kInfinity);
    }
    const at::Tensor scored = column([](const SampleRow& row) { return int64_t{row.scored}; });
    tokens = at::where(scored == kNoToken, tokens, scored);

    // The fields of SampleResult.
    const at::Tensor results =
        step_.memory.tensor(destination.results, at::kInt, {std::ssize(rows_), 5}).zero_();
    results.narrow(1, 0, 1).copy_(tokens.masked_fill(~is_valid, kNoToken));
    if (any(&SampleRow::wants_drawn_logprob)) {
      const at::Tensor drawn = logprobs_of(logits, column(inverse_temperature)).gather(1, tokens);
      const at::Tensor is_wanted = is_valid & column(&SampleRow::wants_drawn_logprob);
      results.narrow(1, 4, 1).copy_(drawn.view(at::kInt) * is_wanted);
    }
    if (!any(&SampleRow::wants_logprobs)) return;
    const at::Tensor reported =
        any(reports_processed) ? at::where(column(reports_processed), logits, raw) : raw;
    const at::Tensor details = report(reported, tokens, destination.logprobs);
    results.narrow(1, 1, 3).copy_(details * (is_valid & column(&SampleRow::wants_logprobs)));
  }

 private:
  template <typename Test>
  bool any(const Test& test) const {
    return std::ranges::any_of(rows_, test);
  }

  // [rows, 1]
  template <typename Field>
  at::Tensor column(const Field& field) const {
    using Result = std::remove_cvref_t<std::invoke_result_t<Field, const SampleRow&>>;
    constexpr bool kIsFlag = std::is_same_v<Result, bool>;
    std::vector<std::conditional_t<kIsFlag, uint8_t, Result>> values(rows_.size());
    std::ranges::transform(rows_, values.begin(), field);
    const at::Tensor uploaded = step_.accelerator.upload(values).unsqueeze(1);
    return kIsFlag ? uploaded.view(at::kBool) : uploaded;
  }

  // The masks go to the device as bytes, and are unpacked there.
  at::Tensor apply_masks(const at::Tensor& logits) const {
    const size_t words = std::ranges::max(rows_, {}, &SampleRow::mask_words).mask_words;
    if (words == 0) return logits;
    std::vector<uint8_t> bytes(rows_.size() * words * sizeof(MaskWord), UINT8_MAX);
    for (size_t i = 0; i < rows_.size(); ++i) {
      const auto mask = step_.batch.masks.subspan(rows_[i].first_mask_word, rows_[i].mask_words);
      std::ranges::copy(std::as_bytes(mask),
                        reinterpret_cast<std::byte*>(&bytes[i * words * sizeof(MaskWord)]));
    }
    const std::vector<uint8_t> bit_values = {1, 2, 4, 8, 16, 32, 64, 128};
    const at::Tensor bits =
        step_.accelerator.upload(bytes).unsqueeze(1) & step_.accelerator.upload(bit_values);
    const at::Tensor allowed = bits.view({logits.size(0), -1}).narrow(1, 0, logits.size(1));
    return logits.masked_fill(allowed == 0, -kInfinity);
  }

  // LogitAdjustment::apply(), for all rows.
  at::Tensor adjust(const at::Tensor& logits) const {
    std::vector<int64_t> places;
    std::vector<float> terms;
    for (int64_t i = 0; i < std::ssize(rows_); ++i) {
      const SampleRow& row = rows_[i];
      for (const auto& one :
           step_.batch.adjustments.subspan(row.first_adjustment, row.adjustments)) {
        places.push_back(i * logits.size(1) + one.token);
        terms.insert(terms.end(), {one.bias, one.repetition, one.penalty});
      }
    }
    if (places.empty()) return logits;
    const at::Tensor index = step_.accelerator.upload(places);
    const at::Tensor table = step_.accelerator.upload(terms).view({-1, 3});
    const at::Tensor repetition = table.select(1, 1);
    const at::Tensor x = logits.flatten().index_select(0, index) + table.select(1, 0);
    const at::Tensor penalised =
        at::where(x > 0, x / repetition, x * repetition) - table.select(1, 2);
    const at::Tensor adjusted = at::where(x.isfinite(), penalised.clamp(-FLT_MAX, FLT_MAX), x);
    return logits.flatten().index_copy(0, index, adjusted).view_as(logits);
  }

  // The best token weighs 1, and one that cannot be drawn 0.
  at::Tensor weigh(const at::Tensor& logits, const at::Tensor& best) const {
    constexpr float kLeastExponent = -80;
    const at::Tensor exponents = (logits - best).mul_(column(inverse_temperature));
    at::Tensor weights = exponents.exp().masked_fill_(exponents < kLeastExponent, 0);
    if (any(&SampleRow::min_p)) weights.masked_fill_(weights < column(&SampleRow::min_p), 0);
    if (!any(is_truncated)) return weights;

    const at::Tensor order = Ranking(logits).indices;
    const at::Tensor ranked = weights.gather(1, order);
    const at::Tensor top_k =
        column([](const SampleRow& row) { return row.top_k > 0 ? row.top_k : INT32_MAX; });
    ranked.masked_fill_(at::arange(ranked.size(1), top_k.options()) >= top_k, 0);
    const at::Tensor top_p =
        column([](const SampleRow& row) { return row.top_p < 1 ? row.top_p : kInfinity; });
    const at::Tensor mass = ranked.cumsum(1, at::kDouble);
    // The best token always stays, and each other one unless those before it are enough.
    const at::Tensor is_enough = mass.slice(1, 0, -1) >= mass.slice(1, -1) * top_p;
    ranked.slice(1, 1).masked_fill_(is_enough, 0);
    return weights.scatter_(1, order, ranked);
  }

  // A parallel sum need not be monotonic, so it is only compared where there is weight. Rounding
  // can put the place past the end, which means the last such token.
  at::Tensor draw(const at::Tensor& weights) const {
    const at::Tensor mass = weights.cumsum(1, at::kDouble).masked_fill_(weights == 0, -1);
    const at::Tensor total = row_max(mass);
    const at::Tensor is_past = (mass > total * column(&SampleRow::uniform)) | (mass == total);
    return is_past.view(at::kByte).argmax(1, /*keepdim=*/true);
  }

  // Returns each row's log-probability as its bits, its rank, and its number of best tokens.
  at::Tensor report(const at::Tensor& logits, const at::Tensor& tokens, Location lists) const {
    const at::Tensor factor = column([](const SampleRow& row) {
      return row.logprobs_mode == LogprobsMode::kRaw ? 1 : inverse_temperature(row);
    });
    const at::Tensor is_impossible = logits == -kInfinity;
    const at::Tensor logprobs = logprobs_of(logits, factor);
    if (any(&SampleRow::logprobs_room)) write_lists(logits, logprobs, lists);
    const at::Tensor rank = 1 + row_sum(logits > logits.gather(1, tokens));
    const at::Tensor best = row_sum(~is_impossible).minimum(column(&SampleRow::top_logprobs));
    return at::cat({logprobs.gather(1, tokens).view(at::kInt), rank, best}, 1);
  }

  void write_lists(const at::Tensor& logits, const at::Tensor& logprobs, Location lists) const {
    const int64_t most = std::ranges::max(rows_, {}, &SampleRow::top_logprobs).top_logprobs;
    const std::span<const TokenId> listed = step_.batch.listed_tokens;
    // The candidates are the batch's listed tokens, and then each row's best.
    at::Tensor candidates = step_.upload_indices(listed);
    if (most > 0) candidates = at::cat({candidates, Ranking(logits).best(most).flatten()});
    std::vector<int64_t> picks;
    std::vector<int64_t> row_starts;
    for (int64_t i = 0; i < std::ssize(rows_); ++i) {
      const SampleRow& row = rows_[i];
      for (int32_t k = 0; k < row.listed_tokens; ++k) picks.push_back(row.first_listed_token + k);
      for (int32_t k = 0; k < row.top_logprobs; ++k)
        picks.push_back(std::ssize(listed) + i * most + k);
      row_starts.resize(picks.size(), i * logits.size(1));
    }
    const at::Tensor tokens = candidates.index_select(0, step_.accelerator.upload(picks));
    const at::Tensor values =
        logprobs.flatten().index_select(0, tokens + step_.accelerator.upload(row_starts));
    // The fields of TokenLogprob.
    step_.memory.tensor(lists, at::kInt, {std::ssize(picks), 2})
        .copy_(at::stack({tokens.to(at::kInt), values.view(at::kInt)}, 1));
  }

  const Launch& step_;
  std::span<const SampleRow> rows_;
};

static_assert(sizeof(SampleResult) == 5 * sizeof(int32_t));
static_assert(sizeof(TokenLogprob) == 2 * sizeof(int32_t));

}  // namespace

at::Tensor evaluate(const op::Sample& sample, const Call& call) {
  const auto [first, count] = call.launch.rows_of(call.input_type());
  if (count == 0) return {};
  const Sampler sampler(call.launch, call.launch.batch.samples.subspan(first, count));
  sampler.run(sample, call.input(0), call.input(call.op.inputs.size() - 1));
  return {};
}

at::Tensor evaluate(const op::KeepTokens& /*keep*/, const Call& /*call*/) {
  throw InvalidArgument("the torch platforms do not run ahead, and have no op KeepTokens");
}

}  // namespace lockstep::aten
