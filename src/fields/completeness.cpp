// Fails to compile unless each table has exactly one row for each member of its struct.

#include <boost/pfr/tuple_size.hpp>

#include "fields/counters.h"
#include "fields/engine_options.h"
#include "fields/reports.h"
#include "fields/sampling_fields.h"

namespace lockstep::fields {
namespace {

template <typename A, typename B>
constexpr bool is_same_member(A a, B b) {
  if constexpr (std::is_same_v<A, B>) return a == b;
  return false;
}

template <typename Struct, typename... Values>
constexpr bool are_all_members(Values Struct::*... members) {
  const auto count = [&](auto wanted) { return (int{is_same_member(wanted, members)} + ...); };
  return sizeof...(members) == boost::pfr::tuple_size_v<Struct> && ((count(members) == 1) && ...);
}

constexpr bool is_complete(const auto& table) {
  return std::apply([](const auto&... rows) { return are_all_members(rows.member...); }, table);
}

static_assert(is_complete(kEngineOptions),
              "each member of EngineOptions needs one row in fields/engine_options.h");
static_assert(is_complete(kSamplingFields),
              "each member of SamplingParams needs one row in fields/sampling_fields.h");
static_assert(is_complete(kCounters),
              "each member of EngineStats needs one row in fields/counters.h");
static_assert(is_complete(kExpertStats),
              "each member of ExpertStats needs one row in fields/reports.h");
static_assert(is_complete(kEnginePlan),
              "each member of EnginePlan needs one row in fields/reports.h");
static_assert(is_complete(kRankPlan), "each member of RankPlan needs one row in fields/reports.h");

}  // namespace
}  // namespace lockstep::fields
