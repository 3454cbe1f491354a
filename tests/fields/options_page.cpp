// Prints docs/reference/options.md, which it reads from standard input, with its tables made anew.

#include <fmt/ranges.h>

#include <functional>
#include <iostream>
#include <iterator>

#include "cli/common/flag_values.h"
#include "fields/counters.h"
#include "fields/engine_options.h"
#include "fields/sampling_fields.h"

namespace lockstep::fields {
namespace {

std::string code(std::string_view text) { return fmt::format("`{}`", text); }

template <typename Row, typename T>
std::string flag_cell(const Row& row, const T& value) {
  if (row.flag_of == FlagOf::kNoCommand) return "none";
  const std::string flag = flag_name(row.name);
  if constexpr (std::is_same_v<T, bool>) return code(value ? "--no-" + flag.substr(2) : flag);
  return row.alias.empty() ? code(flag) : code(flag) + ", " + code(flag_name(row.alias));
}

template <typename Row, typename T>
std::string values_cell(const Row& row, const T& value) {
  if (std::is_same_v<T, bool>) return "on, off";
  if (row.range.is_bounded()) return row.range.describe();
  const std::string shown(row.placeholder.empty() ? cli::placeholder_of(value) : row.placeholder);
  if (shown == "N") return "an integer";
  std::string text;
  for (const char letter : shown) text += letter == '|' ? "`, `" : std::string(1, letter);
  return code(text);
}

template <typename Row, typename T>
std::string default_cell(const Row& row, const T& value) {
  if constexpr (std::is_same_v<T, bool>) return value ? "on" : "off";
  if (const std::string text = cli::default_text(value); !text.empty()) return code(text);
  return std::string(row.if_unset.empty() ? "none" : row.if_unset);
}

template <typename Struct>
std::string settings_table(const auto& table, const auto& is_wanted) {
  std::string text = "| Name | Flag | Values | Default | Meaning |\n|---|---|---|---|---|\n";
  const Struct defaults;
  for_each_row(table, defaults, [&](const auto& row, const auto& value) {
    if (!is_wanted(row)) return;
    text += fmt::format("| `{}` | {} | {} | {} | {}{}{} |\n", row.name, flag_cell(row, value),
                        values_cell(row, value), default_cell(row, value), row.help,
                        row.details.empty() ? "" : " ", row.details);
  });
  return text;
}

std::string option_names(const auto& is_wanted) {
  std::vector<std::string> names;
  const EngineOptions defaults;
  for_each_row(kEngineOptions, defaults, [&](const auto& row, const auto& /*value*/) {
    if (is_wanted(row)) names.push_back(code(row.name));
  });
  return fmt::format("{}.\n", fmt::join(names, ", "));
}

std::string counters_table() {
  std::string text = "| In the statistics | In `/metrics` | Meaning |\n|---|---|---|\n";
  const EngineStats stats;
  for_each_row(kCounters, stats, [&](const auto& row, const auto& /*value*/) {
    text +=
        fmt::format("| {} | {} | {} |\n", row.is_in_stats ? code(row.name) : "no",
                    row.metric.empty() ? "no" : fmt::format("`lockstep_{}`", row.metric), row.help);
  });
  return text;
}

bool is_for_prompts(const Setting& row) {
  return row.flag_of == FlagOf::kGenerateAndServe || row.flag_of == FlagOf::kGenerate;
}

std::map<std::string, std::string> generated_parts() {
  return {
      {"engine options",
       settings_table<EngineOptions>(kEngineOptions, std::not_fn(is_for_prompts))},
      {"chats and images", settings_table<EngineOptions>(kEngineOptions, is_for_prompts)},
      {"changes outputs", option_names([](const Setting& row) { return row.changes_outputs; })},
      {"may differ", option_names([](const Setting& row) { return !row.ranks_must_agree; })},
      {"sampling fields",
       settings_table<SamplingParams>(kSamplingFields, [](const Setting&) { return true; })},
      {"counters", counters_table()},
  };
}

}  // namespace
}  // namespace lockstep::fields

int main() {
  std::string page(std::istreambuf_iterator<char>(std::cin), {});
  for (const auto& [name, part] : lockstep::fields::generated_parts()) {
    const std::string mark = fmt::format("<!-- generated: {} -->", name);
    const size_t start = page.find(mark);
    const size_t end = page.find("<!-- end -->", start);
    if (end == std::string::npos) {
      std::cerr << "the page has no " << mark << " with its <!-- end -->\n";
      return 1;
    }
    page.replace(start, end - start, fmt::format("{}\n\n{}\n", mark, part));
  }
  std::cout << page;
}
