#pragma once

#include <string>

#include "base/json/json.h"
#include "lockstep/info.h"

/// Where the time of `bench engine` goes.
namespace lockstep::cli {

/// What the first rank did between two readings, for one of that many runs.
Json ops_between(const EngineStats& before, const EngineStats& after, int runs);

/// Gives each op with arithmetic its "roofline_share": the share of its time that it would need at
/// the tighter of the limits, which are those of all ranks together.
Json with_roofline_shares(const Json& ops, const Roofline& limits, int ranks);

/// A table for each workload of a report whose ops were timed, beside the roofline if it has one.
std::string op_tables(const Json& report);

}  // namespace lockstep::cli
