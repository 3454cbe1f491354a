#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "base/error.h"

/// A table is a std::tuple with a row for each member of a struct. Code that would otherwise list
/// the members walks the table, and completeness.cpp holds each table to its struct.
namespace lockstep::fields {

/// `Facts` is what this kind of table says about a member.
template <typename Facts, typename Member>
struct Row : Facts {
  std::string_view name;
  Member member;
};

/// The row of a member that no walk visits. A comment beside it says which code handles it.
template <typename Member>
struct Unwalked {
  Member member;
};

template <typename Member>
constexpr Unwalked<Member> unwalked(Member member) {
  return {member};
}

/// Calls visit(row, value) for each member of `object`, in the order of the table.
template <typename Table, typename Struct, typename Visitor>
void for_each_row(const Table& table, Struct& object, const Visitor& visit) {
  const auto visit_row = [&](const auto& row) {
    if constexpr (requires { row.name; }) visit(row, object.*row.member);
  };
  std::apply([&](const auto&... rows) { (visit_row(rows), ...); }, table);
}

/// The values that a number may have. With any bound, it must also be finite.
struct Bounds {
  std::optional<double> min;
  std::optional<double> above;  ///< In place of `min`, if that value itself is wrong.
  std::optional<double> max;
  std::string_view wording;  ///< In place of the one that describe() would make.

  bool is_bounded() const { return min || above; }

  bool contains(double value) const {
    return std::isfinite(value) && (min ? value >= *min : value > *above) && !(max && value > *max);
  }

  /// Such as "from 1 to 64".
  std::string describe() const {
    if (!wording.empty()) return std::string(wording);
    if (min)
      return max ? fmt::format("from {} to {}", *min, *max) : fmt::format("{} or more", *min);
    return fmt::format("above {}{}", *above, max ? fmt::format(" and at most {}", *max) : "");
  }
};

template <typename T>
void check_range(std::string_view name, const T& value, const Bounds& range) {
  if constexpr (std::is_arithmetic_v<T>) {
    if (range.is_bounded() && !range.contains(static_cast<double>(value)))
      fail<InvalidArgument>("{} is {}; it must be {}", name, value, range.describe());
  }
}

template <typename T>
void check_range(std::string_view name, const std::optional<T>& value, const Bounds& range) {
  if (value) check_range(name, *value, range);
}

/// Throws InvalidArgument for the first member that is outside its row's `range`.
template <typename Table, typename Struct>
void check_ranges(const Table& table, const Struct& object) {
  for_each_row(table, object,
               [](const auto& row, const auto& value) { check_range(row.name, value, row.range); });
}

}  // namespace lockstep::fields
