#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "base/os/report_file.h"
#include "lockstep/comm/group.h"
#include "lockstep/info.h"
#include "lockstep/plugin/platform.h"

namespace lockstep::worker {

inline constexpr ReportKind kTraceFile{"a trace", R"({"traceEvents":[)"};

/// Where one rank's time goes: sums by kind of op, and on request every op's place in time.
class OpProfile {
 public:
  using Clock = std::chrono::steady_clock;

  /// Keeps a timeline from now on, with times counted from `origin`.
  void start_timeline(Clock::time_point origin) { origin_ = origin; }
  void set_in_prefill(bool in_prefill) { in_prefill_ = in_prefill; }
  void add(const OpRecord& record);

  const std::vector<OpTime>& times() const { return times_; }
  /// Collective. The first member writes all the timelines, as Chrome's trace events.
  void write_trace(comm::Group& group, const std::string& path) const;

 private:
  struct Event {
    size_t kind;  // In times_.
    Clock::duration start;
    Clock::duration length;
  };

  std::string format_events(int rank) const;

  bool in_prefill_ = false;
  std::vector<OpTime> times_;
  std::optional<Clock::time_point> origin_;
  std::vector<Event> events_;
};

}  // namespace lockstep::worker
