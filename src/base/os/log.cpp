#include "base/os/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <mutex>

#include "base/env.h"
#include "base/os/outlet.h"

namespace lockstep::log {
namespace {

// spdlog's own sink would wait for a stalled reader, and its queue needs a thread, which a forked
// child lacks.
class StandardErrorSink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    print_to_standard_error({line.data(), line.size()});
  }
  void flush_() override {}
};

// Not in spdlog's registry, which belongs to the host program, and never destroyed, since threads
// may log while that program exits.
spdlog::logger& logger() {
  static spdlog::logger* const instance = [] {
    auto* made = new spdlog::logger("lockstep", std::make_shared<StandardErrorSink>());
    made->set_pattern("[%H:%M:%S lockstep %l] %v");
    const std::string name = env("LOCKSTEP_LOG_LEVEL").value_or("info");
    const auto level = spdlog::level::from_str(name);
    if (level == spdlog::level::off && name != "off") {
      made->warn("LOCKSTEP_LOG_LEVEL={} is not debug, info, warning, error or off", name);
    } else {
      made->set_level(level);
    }
    return made;
  }();
  return *instance;
}

}  // namespace

void write(Level level, std::string_view message) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  logger().log(kLevels[static_cast<int>(level)], spdlog::string_view_t(message));
}

}  // namespace lockstep::log
