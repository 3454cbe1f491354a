// What the program makes of each row of the tables in src/fields.

#include <gmock/gmock.h>

#include <set>

#include "cli/batch/manifest.h"
#include "cli/common/engine_command.h"
#include "fields/engine_options.h"
#include "fields/json_value.h"
#include "fields/request_fields.h"
#include "fields/sampling_fields.h"
#include "support/changed_rows.h"

namespace lockstep::cli {
namespace {

using fields::FlagOf;
using test::for_each_change;

struct Settings {
  GenerateOptions job;
  EngineOptions engine;
};

Settings read_flags(const std::string& flag) {
  Settings settings;
  const char* const words[] = {"lockstep", flag.c_str()};
  Command::run(2, words, [&](Command program) {
    add_job_flags(program, settings.job);
    for (const FlagOf group : {FlagOf::kAllCommands, FlagOf::kGenerateAndServe, FlagOf::kGenerate})
      add_engine_flags(program, settings.engine, group);
    program.set_action([] { return 0; });
  });
  return settings;
}

// A list or a map has one item here.
std::string typed(const Json& value) {
  if (value.is_array()) return typed(value.as_array().at(0));
  if (value.is_object())
    return value.as_object().at(0).first + "=" + typed(value.as_object()[0].second);
  return value.is_string() ? value.as_string() : value.dump();
}

Settings read_flag_of(const auto& row, const auto& changed) {
  const Json value = fields::json_value(changed.*row.member);
  const std::string name =
      row.name.size() == 1 ? "--" + std::string(row.name) : fields::flag_name(row.name);
  return read_flags(
      name + "=" + (row.placeholder == "JSON" && !value.is_string() ? value.dump() : typed(value)));
}

TEST(Flags, EachSetsItsRow) {
  for_each_change(fields::kEngineOptions, EngineOptions(), [](const auto& row, const auto& wanted) {
    if (row.flag_of == FlagOf::kNoCommand) return;
    EXPECT_EQ(read_flag_of(row, wanted).engine.*row.member, wanted.*row.member);
  });
  for_each_change(
      fields::kSamplingFields, SamplingParams(), [](const auto& row, const auto& wanted) {
        if (row.flag_of == FlagOf::kNoCommand) return;
        EXPECT_EQ(read_flag_of(row, wanted).job.defaults.params.*row.member, wanted.*row.member);
      });
}

Json manifest_of(const EngineOptions& options,
                 const SamplingParams& params = RowDefaults().params) {
  return describe_job(Input({"a"}), {.params = params}, options);
}

std::string refusal(const Json& recorded, const Json& current) try {
  check_same_job(recorded, current, "out");
  return "";
} catch (const InvalidArgument& error) {
  return error.what();
}

Json without(const Json& manifest, std::string_view key) {
  Json::Object entries = manifest.as_object();
  std::erase_if(entries, [key](const auto& entry) { return entry.first == key; });
  return entries;
}

void expect_to_stop_resume(std::string_view name, const Json& changed) {
  const Json usual = manifest_of({});
  const auto names_it = testing::HasSubstr(fmt::format(": {} was ", name));
  EXPECT_THAT(refusal(usual, changed), names_it);
  EXPECT_THAT(refusal(changed, usual), names_it);
  // Jobs that are older than these ran as "neutral" and "none" do, and not as the defaults.
  if (name == "generation_config" || name.ends_with("_parser")) return;
  EXPECT_THAT(refusal(without(usual, name), changed), names_it);
  EXPECT_EQ(refusal(without(usual, name), usual), "");
}

TEST(Resume, IsStoppedByEachOptionThatChangesOutputsAndByNoOther) {
  // Only a loaded model tells what these come to. test_resume.py, test_adapters.py,
  // test_vllm_options.py and
  // text/test_front_ends.py resume real jobs with them.
  const std::set<std::string_view> need_a_model = {
      "model",         "revision",          "dtype",         "lora_modules",       "seed",
      "max_model_len", "kv_cache_tokens",   "chat_template", "chat_template_time", "hf_overrides",
      "tokenizer",     "tokenizer_revision"};
  for_each_change(fields::kEngineOptions, EngineOptions(), [&](const auto& row, const auto& other) {
    if (row.flag_of == FlagOf::kNoCommand || need_a_model.contains(row.name)) return;
    if (row.changes_outputs) return expect_to_stop_resume(row.name, manifest_of(other));
    EXPECT_EQ(manifest_of(other).dump(), manifest_of({}).dump());
  });
}

TEST(Resume, IsStoppedByEachSamplingFlag) {
  for_each_change(fields::kSamplingFields, RowDefaults().params,
                  [](const auto& row, const auto& other) {
                    if (row.flag_of != FlagOf::kNoCommand)
                      expect_to_stop_resume(row.name, manifest_of({}, other));
                  });
}

// Later settings may join these, but no entry may change its spelling.
TEST(Manifest, HasTheEntriesOfItsFormat) {
  const Json expected = Json::parse(R"({"format_version":1,"n":1,"temperature":1.0,"top_p":1.0,
      "top_k":0,"min_p":0.0,"max_tokens":256,"min_tokens":0,"stop":[],"stop_token_ids":[],
      "ignore_eos":false,"include_stop_str_in_output":false,"skip_special_tokens":true,
      "repetition_penalty":1.0,"presence_penalty":0.0,"frequency_penalty":0.0,"logit_bias":{},
      "logprobs":null,"prompt_logprobs":null,"chat":false,"lora":"","images":[],"prompt_key":null,
      "keep_prompt":null,"add_generation_prompt":null,"quantization":"none","load_format":"auto",
      "logprobs_mode":"raw_logprobs","generation_config":"auto","platform":"cpu",
      "allowed_local_media_path":null,"allowed_media_domains":null})");
  Json::Object entries = manifest_of({}).as_object();
  std::erase_if(entries, [&](const auto& entry) { return expected.find(entry.first) == nullptr; });
  EXPECT_EQ(Json(entries).dump(), expected.dump());
}

}  // namespace
}  // namespace lockstep::cli
