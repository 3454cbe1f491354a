#include <gmock/gmock.h>

#include <set>

#include "base/wire.h"
#include "fields/counters.h"
#include "fields/engine_options.h"
#include "fields/json_value.h"
#include "fields/reports.h"
#include "fields/request_fields.h"
#include "fields/sampling_fields.h"
#include "support/changed_rows.h"
#include "worker/peers/messages.h"

namespace lockstep::fields {
namespace {

using test::for_each_change;

template <typename Struct>
void expect_each_row_travels(const auto& table) {
  for_each_change(table, Struct(), [](const auto& row, const Struct& sent) {
    const auto received = wire::decode<Struct>(wire::encode(sent));
    EXPECT_EQ(json_value(received.*row.member).dump(), json_value(sent.*row.member).dump());
    EXPECT_NE(json_value(received.*row.member).dump(), json_value(Struct().*row.member).dump());
  });
}

TEST(Tables, EachRowReachesAnotherProcess) {
  expect_each_row_travels<EngineOptions>(kEngineOptions);
  expect_each_row_travels<SamplingParams>(kSamplingFields);
  expect_each_row_travels<EngineStats>(kCounters);
}

TEST(Tables, EachSamplingFieldIsReadAsItIsWritten) {
  for_each_change(kSamplingFields, SamplingParams(), [](const auto& row, const auto& params) {
    SamplingParams read;
    EXPECT_TRUE(set_sampling_field(read, row.name, to_json(params)[row.name]));
    EXPECT_EQ(read.*row.member, params.*row.member);
  });
}

TEST(Tables, EachCounterIsReportedSomewhere) {
  for_each_change(kCounters, EngineStats(), [](const auto& row, const EngineStats& stats) {
    EXPECT_THAT(Json(report_of(stats))[row.name].dump(),
                testing::MatchesRegex(row.is_in_stats ? "1(\\.0)?" : "null"));
    EXPECT_TRUE(row.is_in_stats || !row.metric.empty());
  });
}

template <typename Struct>
void expect_own_names_and_whole_sentences(const auto& table) {
  std::set<std::string_view> names;
  for_each_change(table, Struct(), [&](const auto& row, const Struct& /*changed*/) {
    EXPECT_TRUE(names.insert(row.name).second);
    EXPECT_THAT(std::string(row.help), testing::MatchesRegex("[A-Z].*\\."));
  });
}

TEST(Tables, EachRowHasItsOwnNameAndAWholeSentence) {
  expect_own_names_and_whole_sentences<EngineOptions>(kEngineOptions);
  expect_own_names_and_whole_sentences<SamplingParams>(kSamplingFields);
  expect_own_names_and_whole_sentences<EngineStats>(kCounters);
}

template <typename Struct>
std::string refusal(const auto& table, const Struct& object) try {
  check_ranges(table, object);
  return "";
} catch (const InvalidArgument& error) {
  return error.what();
}

TEST(Ranges, HoldTheirEndsAndNothingBeyond) {
  const auto of_options = [](const EngineOptions& o) { return refusal(kEngineOptions, o); };
  EXPECT_EQ(of_options({}), "");
  EXPECT_EQ(of_options({.threads = 1, .max_num_seqs = 1 << 20, .gpu_memory_utilization = 1}), "");
  EXPECT_EQ(of_options({.threads = 0}), "threads is 0; it must be from 1 to 1024");
  EXPECT_EQ(of_options({.kv_cache_tokens = kMaxTokens + 1}),
            "kv_cache_tokens is 34359738369; it must be from 1 to 34359738368");
  EXPECT_EQ(of_options({.gpu_memory_utilization = 0}),
            "gpu_memory_utilization is 0; it must be above 0 and at most 1");
}

// A batch job's output holds these texts.
TEST(Ranges, OfSamplingFieldsKeepTheirWords) {
  const auto of_params = [](const SamplingParams& p) { return refusal(kSamplingFields, p); };
  EXPECT_EQ(of_params({}), "");
  EXPECT_EQ(of_params({.n = 0}), "n is 0; it must be from 1 to 16384");
  EXPECT_EQ(of_params({.temperature = HUGE_VAL}), "temperature is inf; it must be 0 or more");
  EXPECT_EQ(of_params({.top_p = NAN}), "top_p is nan; it must be above 0 and at most 1");
  EXPECT_EQ(of_params({.top_k = -2}), "top_k is -2; it must be positive, or 0 or -1 for off");
  EXPECT_EQ(of_params({.repetition_penalty = 0}), "repetition_penalty is 0; it must be above 0");
  EXPECT_EQ(of_params({.presence_penalty = 2.5}),
            "presence_penalty is 2.5; it must be from -2 to 2");
  EXPECT_EQ(of_params({.logprobs = -2}), "logprobs is -2; it must be 0 or more, or -1 for all");
}

}  // namespace
}  // namespace lockstep::fields
