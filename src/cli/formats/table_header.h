#pragma once

#include <string>
#include <vector>

#include "base/json/json.h"

namespace lockstep::cli {

using Cells = std::vector<std::string>;

/// Gives a table's cells the keys and types that a row of JSON would have. Throws InvalidArgument.
class TableHeader {
 public:
  /// With a `prompt_key`, all other columns are data.
  TableHeader(const Cells& names, const std::string& prompt_key);

  Json to_row(const Cells& cells) const;

 private:
  enum class Kind { kData, kUnnamed, kPrompt, kText, kTextOrList, kJson };

  struct Column {
    std::string key;
    Kind kind = Kind::kData;
  };

  static Column column_of(std::string_view name, const std::string& prompt_key);
  static Json value_of(const std::string& cell, Kind kind);

  std::vector<Column> columns_;
};

}  // namespace lockstep::cli
