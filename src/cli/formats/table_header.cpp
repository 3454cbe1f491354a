#include "cli/formats/table_header.h"

#include <algorithm>
#include <set>

#include "base/ascii.h"
#include "base/error.h"
#include "fields/request_fields.h"
#include "protocol/rows/row_keys.h"

namespace lockstep::cli {
namespace {

// "Max Tokens" is max_tokens.
std::string key_spelling(std::string_view name) {
  std::string key = lower_case(name);
  std::ranges::replace(key, ' ', '_');
  return key;
}

void check_utf8(const std::string& cell) {
  const auto is_ascii = [](unsigned char c) { return c < 0x80; };
  if (std::ranges::all_of(cell, is_ascii) || Json::parse(Json(cell).dump()) == cell) return;
  fail<InvalidArgument>("{} is not UTF-8; save the table as UTF-8", Json(cell).excerpt());
}

Json parse_or_keep(const std::string& cell) try {
  return Json::parse(cell);
} catch (const InvalidArgument&) {
  return cell;
}

Json text_or_messages(const std::string& cell) {
  if (cell.starts_with("[{'role':") || cell.starts_with("[{'content':")) {
    fail<InvalidArgument>("these messages are printed by Python; write them with json.dumps");
  }
  if (!cell.starts_with('[')) return cell;
  const Json parsed = parse_or_keep(cell);
  const auto is_message = [](const Json& item) {
    return item.is_object() && item["role"].is_string();
  };
  const bool is_chat = parsed.is_array() && !parsed.as_array().empty() &&
                       std::ranges::all_of(parsed.as_array(), is_message);
  return is_chat ? parsed : Json(cell);
}

}  // namespace

TableHeader::TableHeader(const Cells& names, const std::string& prompt_key) {
  std::set<std::string> keys;
  for (const std::string& name : names) {
    check_utf8(name);
    Column column = column_of(trim(name), prompt_key);
    if (column.kind == Kind::kUnnamed) column.key = fmt::format("column {}", columns_.size() + 1);
    if (!keys.insert(column.key).second) {
      fail<InvalidArgument>("the header has the column {} twice", Json(column.key).excerpt());
    }
    columns_.push_back(std::move(column));
  }
  if (prompt_key.empty() ? std::ranges::any_of(keys, protocol::is_prompt_key)
                         : keys.contains(prompt_key)) {
    return;
  }
  fail<InvalidArgument>(
      "the header {} has no column {}. It must come first; --prompt-key names the column of "
      "prompts, and --input-format text takes each line for one",
      Json(names).excerpt(), Json(prompt_key.empty() ? "prompt" : prompt_key).excerpt());
}

TableHeader::Column TableHeader::column_of(std::string_view name, const std::string& prompt_key) {
  const std::string key = key_spelling(name);
  if (name.empty()) return {.kind = Kind::kUnnamed};
  if (!prompt_key.empty() && key == key_spelling(prompt_key)) return {prompt_key, Kind::kPrompt};
  if (key == "id") return {key, Kind::kText};
  if (!prompt_key.empty() || !protocol::is_request_key(key))
    return {std::string(name), Kind::kData};
  if (key == "prompt") return {key, Kind::kPrompt};
  if (key == "lora") return {key, Kind::kText};
  return {key, key == "stop" || key == "images" ? Kind::kTextOrList : Kind::kJson};
}

// A cell that is not what its key needs stays text, for the row's reader to refuse.
Json TableHeader::value_of(const std::string& cell, Kind kind) {
  if (kind == Kind::kPrompt) return text_or_messages(cell);
  if (kind == Kind::kTextOrList && (cell.starts_with("[\"") || cell == "[]")) {
    return parse_or_keep(cell);
  }
  if (kind != Kind::kJson) return cell;
  const std::string word = lower_case(trim(cell));
  return word == "true" || word == "false" ? Json(word == "true") : parse_or_keep(cell);
}

Json TableHeader::to_row(const Cells& cells) const {
  const auto last_filled = std::ranges::find_if_not(cells.rbegin(), cells.rend(),
                                                    [](const auto& cell) { return cell.empty(); });
  if (cells.size() < columns_.size() || cells.rend() - last_filled > std::ssize(columns_)) {
    fail<InvalidArgument>("the row has {} cells, but the header has {}", cells.size(),
                          columns_.size());
  }
  Json::Object row;
  for (size_t i = 0; i < columns_.size(); ++i) {
    const Column& column = columns_[i];
    if (cells[i].empty() && column.kind != Kind::kData) continue;
    under_key(column.key, [&] {
      check_utf8(cells[i]);
      row.emplace_back(column.key, value_of(cells[i], column.kind));
    });
  }
  return row;
}

}  // namespace lockstep::cli
