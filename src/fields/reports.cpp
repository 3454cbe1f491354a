#include "fields/reports.h"

#include "fields/counters.h"
#include "fields/json_value.h"

namespace lockstep::fields {
namespace {

template <typename Table, typename Struct>
void add_members(const Table& table, const Struct& object, Json::Object& report) {
  for_each_row(table, object,
               [&](const auto& row, const auto& value) { report.emplace_back(row.name, value); });
}

}  // namespace

Json::Object report_of(const EnginePlan& plan) {
  Json::Object report;
  add_members(kEnginePlan, plan, report);
  std::vector<Json::Object> ranks;
  for (const RankPlan& rank : plan.ranks) add_members(kRankPlan, rank, ranks.emplace_back());
  report.emplace_back("ranks", ranks);
  Json::Object traffic;
  add_members(kTraffic, plan.traffic, traffic);
  report.emplace_back("traffic", traffic);
  return report;
}

Json::Object report_of(const EngineStats& stats) {
  Json::Object report;
  for_each_row(kCounters, stats, [&](const auto& row, const auto& value) {
    if (row.is_in_stats) report.emplace_back(row.name, value);
  });
  report.emplace_back("acceptance_rate", json_value(stats.acceptance_rate()));
  report.emplace_back("requests_per_replica", stats.requests_per_replica);
  add_members(kExpertStats, stats.experts, report);
  return report;
}

}  // namespace lockstep::fields
