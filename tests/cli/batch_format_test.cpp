#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <bit>
#include <cmath>

#include "cli/batch/input.h"
#include "cli/bench/rates.h"
#include "fields/request_fields.h"
#include "lockstep/error.h"
#include "protocol/rows/result_format.h"
#include "protocol/rows/row.h"

namespace lockstep::cli {
namespace {

using protocol::classify_row;
using protocol::format_error_row;
using protocol::format_plain_text;
using protocol::format_result_row;
using protocol::parse_row;
using protocol::ParsedRow;
using protocol::RowKind;
using protocol::RowLabels;

using Lines = std::vector<std::pair<int64_t, std::string>>;

Lines split(std::string_view bytes, size_t piece, InputFormat format = InputFormat::kText) {
  const std::unique_ptr<Splitter> splitter = any_splitter("input", format, "");
  std::deque<InputRow> rows;
  for (size_t at = 0; at < bytes.size(); at += piece) splitter->feed(bytes.substr(at, piece), rows);
  splitter->finish(rows);
  Lines lines;
  for (const InputRow& row : rows) lines.emplace_back(row.line, row.text);
  return lines;
}

ParsedRow parse(const std::string& json) {
  return parse_row({3, 5, json, InputFormat::kJsonl}, {});
}

RC_GTEST_PROP(RowSplitter, FindsTheSameLinesWhereverPiecesEnd, ()) {
  const std::string line_end = *rc::gen::element("\n", "\r\n", "\r");
  std::string bytes = *rc::gen::element("", "\xEF\xBB\xBF");
  Lines expected;
  const int count = *rc::gen::inRange(0, 12);
  for (int line = 1; line <= count; ++line) {
    const std::string text = *rc::gen::element("", " \t", "a", " b ", "caf\xC3\xA9");
    bytes += text;
    if (line < count || *rc::gen::arbitrary<bool>()) bytes += line_end;
    if (!text.empty() && text != " \t") expected.emplace_back(line, text);
  }
  RC_ASSERT(split(bytes, *rc::gen::inRange(1, 9)) == expected);
}

rc::Gen<std::string> awkward_text() {
  const auto piece = rc::gen::element("a", " ", ",", "\"", "\\", "\n", "}", "]", "\xC3\xA9");
  return rc::gen::map(rc::gen::container<std::vector<const char*>>(6, piece),
                      [](const auto& pieces) { return fmt::format("x{}", fmt::join(pieces, "")); });
}

RC_GTEST_PROP(RowSplitter, FindsTheSameRowsInAnArrayAndATable, ()) {
  const std::string line_end = *rc::gen::element("\n", "\r\n", "\r");
  Json::Array rows;
  std::string table = "prompt,note" + line_end;
  for (int n = *rc::gen::inRange(1, 6); n > 0; --n) {
    const Json& row =
        rows.emplace_back(Json::Object{{"prompt", *awkward_text()}, {"note", *awkward_text()}});
    for (const auto& [key, cell] : row.as_object()) {
      table += '"';
      for (const char c : cell.as_string()) table.append(c == '"' ? 2 : 1, c);
      table += key == "prompt" ? "\"," : '"' + line_end;
    }
  }
  for (const std::string& bytes : {table, Json(rows).dump(), Json(rows).dump(2)}) {
    Json::Array found;
    const Lines lines = split(bytes, *rc::gen::inRange(1, 9), InputFormat::kAuto);
    for (const auto& [line, text] : lines) found.push_back(Json::parse(text));
    RC_ASSERT(Json(found).dump() == Json(rows).dump());
    RC_ASSERT(lines == split(bytes, bytes.size(), InputFormat::kAuto));
  }
}

TEST(RowSplitter, KeepsNoMoreOfALongLineThanShowsItTooLong) {
  const std::string longest(kMaxRowBytes, 'x');
  const Lines lines = split(longest + "\n" + std::string(kMaxRowBytes + 99, ' ') + "x\nz", 1 << 16);
  ASSERT_EQ(lines.size(), 3);
  EXPECT_FALSE(parse_row({.text = lines[0].second}, {}).error);
  EXPECT_EQ(lines[1].second.size(), kMaxRowBytes + 1);
  EXPECT_EQ(parse_row({.text = lines[1].second}, {}).error,
            "the row is longer than the limit of 16 MiB");
  EXPECT_EQ(lines[2].second, "z");
}

TEST(InputRow, HasTheDigestThatOldSideFilesHold) {
  EXPECT_EQ((InputRow{0, 1, "{}", InputFormat::kJsonl}.digest()), 9641811093611857893U);
}

TEST(Row, SetsEverySamplingField) {
  Json fields = Json::parse(R"({"n":2,"temperature":0.5,"top_p":0.25,"top_k":3,"min_p":0.125,
      "seed":-4,"max_tokens":5,"min_tokens":1,"truncate_prompt_tokens":8,"stop":["a","b"],
      "stop_token_ids":[6],"ignore_eos":true,
      "include_stop_str_in_output":true,"skip_special_tokens":false,
      "repetition_penalty":1.5,"presence_penalty":0.75,"frequency_penalty":-0.5,
      "logit_bias":{"7":-1.5},"logprobs":0,"prompt_logprobs":-1,"structured_outputs":null,
      "bad_words":["c"],"allowed_token_ids":[9],"return_drawn_logprobs":true})");
  Json row = fields;
  row.set("prompt", "hi");
  const ParsedRow parsed = parse(row.dump());
  EXPECT_EQ(parsed.error, std::nullopt);
  EXPECT_EQ(to_json(parsed.request.params).dump(), fields.dump());
  EXPECT_EQ(parsed.request.seed_index, 3);
  EXPECT_TRUE(parsed.labels.extra.empty());
}

TEST(Row, TakesNullForAbsentAndPassesTemplateVariables) {
  const ParsedRow parsed = parse(R"({"prompt":null,"messages":[{"role":"user"}],"images":[],
      "max_tokens":null,"tools":[1],"chat_template_kwargs":{"x":2},"note":null})");
  EXPECT_EQ(parsed.request.params.max_tokens, 256);
  EXPECT_EQ(std::get<Chat>(parsed.request.prompt).variables_json, R"({"x":2,"tools":[1]})");
  EXPECT_EQ(Json(parsed.labels.extra).dump(), R"({"note":null})");
}

RC_GTEST_PROP(Row, OfAnyValuesGivesAnOutputRowThatResumeRecognises, ()) {
  const auto key = rc::gen::element("prompt", "messages", "prompt_token_ids", "id", "stop", "n",
                                    "logit_bias", "tools", "error", "outputs");
  const auto value = rc::gen::element("null", "1e99", "-1", "\"]}\"", "[]", "[[\"\\n\"]]",
                                      "{\"a\":{}}", "[{\"role\":\"x\"}]", "\"\xFF\"");
  std::string json = "{\"x\":0";
  for (int n = *rc::gen::inRange(0, 5); n > 0; --n)
    json += std::string(",\"") + *key + "\":" + *value;
  const ParsedRow parsed = parse(json + "}");
  std::string line = parsed.error ? format_error_row(parsed.labels, *parsed.error)
                                  : format_result_row(parsed.labels, parsed.request.params, {});
  RC_ASSERT(line.find('\n') == line.size() - 1);
  line.pop_back();
  RC_ASSERT(Json::parse(line)["error"].is_null() == !parsed.error);
  RC_ASSERT(classify_row(line, 3) == (parsed.error ? RowKind::kError : RowKind::kResult));
  RC_ASSERT(classify_row(line, 30) == RowKind::kForeign);
}

TEST(ResultRow, HasTheDocumentedForm) {
  const RequestOutput output{
      .prompt_token_ids = {1, 2},
      .prompt_logprobs = {{-3.25F}},
      .num_cached_tokens = 1,
      .outputs =
          {{0, " hi", {7}, {{-0.5F, 1, {{7, -0.5F}, {9, -1.5F}}}}, FinishReason::kLength, {}, 42}},
  };
  EXPECT_EQ(format_result_row({0, "a"}, {.logprobs = 2, .prompt_logprobs = 0}, output),
            R"({"index":0,"id":"a","prompt_token_ids":[1,2],"prompt_logprobs":[null,-3.25],)"
            R"("outputs":[{"index":0,"text":" hi","token_ids":[7],"token_logprobs":[-0.5],)"
            R"("top_logprobs":[[[7,-0.5],[9,-1.5]]],"finish_reason":"length","stop_reason":null,)"
            "\"seed\":42}]}\n");
}

RC_GTEST_PROP(ResultRow, FloatsReadBackExactly, ()) {
  const auto logprob = std::bit_cast<float>(*rc::gen::resize(100, rc::gen::arbitrary<uint32_t>()));
  RC_PRE(std::isfinite(logprob));
  const RequestOutput output{.prompt_logprobs = {{logprob}}};
  const Json row = Json::parse(format_result_row({}, {.prompt_logprobs = 0}, output));
  RC_ASSERT(row["prompt_logprobs"].as_array().at(1).as_double() == static_cast<double>(logprob));
}

TEST(Rates, CountOnlyTheStepsInWhichAllStreamsDecode) {
  // Steps take 2 s while both run, and 1 s otherwise.
  const std::vector<Arrival> early = {{1, 1}, {2, 2}, {3, 3}, {5, 4}, {7, 5}};
  const std::vector<Arrival> late = {{3.001, 1}, {5.001, 2}, {7.001, 3}, {8, 4}, {9, 5}};
  EXPECT_NEAR(joint_decode_rate({early, late}).value(), 1, 1e-9);
  EXPECT_EQ(joint_decode_rate({early, {{8, 1}, {9, 2}}}), std::nullopt);
  EXPECT_EQ(median({5, 1, 2}), 2);
  EXPECT_EQ(median({5, 1, 2, 3}), 2.5);
}

}  // namespace
}  // namespace lockstep::cli
