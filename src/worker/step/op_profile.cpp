#include "worker/step/op_profile.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/json/json.h"
#include "base/os/log.h"

namespace lockstep::worker {
namespace {

// About 100 MB of text for each rank.
constexpr size_t kMaxEvents = 1'000'000;

double microseconds(OpProfile::Clock::duration time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

}  // namespace

void OpProfile::add(const OpRecord& record) {
  auto kind = std::ranges::find_if(times_, [&](const OpTime& time) {
    return time.in_prefill == in_prefill_ && time.op == record.name;
  });
  if (kind == times_.end()) kind = times_.insert(kind, {std::string(record.name), in_prefill_});
  kind->seconds += std::chrono::duration<double>(record.end - record.start).count();
  kind->flops += record.work.flops;
  kind->bytes += record.work.bytes;

  if (!origin_ || events_.size() == kMaxEvents) return;
  events_.push_back({static_cast<size_t>(kind - times_.begin()), record.start - *origin_,
                     record.end - record.start});
  if (events_.size() == kMaxEvents) log::warning("the trace ends after {} ops", kMaxEvents);
}

std::string OpProfile::format_events(int rank) const {
  std::string text = fmt::format(
      R"({{"ph":"M","name":"process_name","pid":{0},"args":{{"name":"rank {0}"}}}})", rank);
  for (const Event& event : events_) {
    const OpTime& kind = times_[event.kind];
    fmt::format_to(std::back_inserter(text),
                   ",\n"
                   R"({{"ph":"X","name":{},"cat":"{}","pid":{},"tid":0,"ts":{:.3f},"dur":{:.3f}}})",
                   Json(kind.op).dump(), kind.in_prefill ? "prefill" : "decode", rank,
                   microseconds(event.start), microseconds(event.length));
  }
  return text;
}

void OpProfile::write_trace(comm::Group& group, const std::string& path) const {
  const std::vector<std::string> ranks =
      group.gather_bytes(format_events(group.ranks()[group.rank()]));
  if (ranks.empty()) return;
  try {
    kTraceFile.write(path, fmt::format("{}\n{}\n]}}\n", kTraceFile.start, fmt::join(ranks, ",\n")));
  } catch (const Error& error) {
    log::error("the trace is lost: {}", error.what());
  }
}

}  // namespace lockstep::worker
