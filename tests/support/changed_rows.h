#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "fields/enum_names.h"
#include "fields/table.h"
#include "lockstep/request.h"

/// Lets a test change any row of a table, so that a new row is tested with no further work.
namespace lockstep::test {

template <typename T>
void change(T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    value = !value;
  } else if constexpr (std::is_enum_v<T>) {
    // Two names may have one value.
    value = std::ranges::find_if(kNames<T>, [&](const auto& name) {
              return name.second != value;
            })->second;
  } else if constexpr (std::is_arithmetic_v<T>) {
    value += 1;
  } else {
    value += "x";
  }
}

inline void change(StructuredOutputs& wanted) { change(wanted.regex); }

template <typename T>
void change(std::optional<T>& value) {
  change(value ? *value : value.emplace());
}

template <typename T>
void change(std::vector<T>& list) {
  change(list.emplace_back());
}

template <typename Key, typename Value>
void change(std::map<Key, Value>& entries) {
  Key key{};
  change(key);
  change(entries[key]);
}

/// Calls check(row, changed) for each row, with a copy of `object` in which only that row differs.
template <typename Table, typename Struct, typename Check>
void for_each_change(const Table& table, const Struct& object, const Check& check) {
  fields::for_each_row(table, object, [&](const auto& row, const auto& /*value*/) {
    SCOPED_TRACE(std::string(row.name));
    Struct changed = object;
    change(changed.*row.member);
    check(row, changed);
  });
}

}  // namespace lockstep::test
