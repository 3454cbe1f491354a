#pragma once

#include "base/json/json.h"

namespace lockstep::grammar {

/// The library's dates and times admit 29 February in any year, the year 0 and a 61st second in any
/// minute, which validators refuse. This adds patterns to a schema that rule those out.
Json with_real_dates(const Json& schema);

}  // namespace lockstep::grammar
