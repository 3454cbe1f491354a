#include "worker/peers/control.h"

#include <fmt/format.h>

#include <vector>

#include "worker/peers/agreement.h"

namespace lockstep::worker {

std::string describe_unknown_adapter(const std::string& name,
                                     const std::map<std::string, LoadedAdapter>& loaded) {
  constexpr size_t kNamed = 8;
  std::vector<std::string_view> names;
  for (const auto& [other, adapter] : loaded) {
    names.emplace_back(names.size() < kNamed ? std::string_view(other) : "...");
    if (names.size() > kNamed) break;
  }
  if (names.empty()) return fmt::format("there is no adapter \"{}\"; none is loaded", name);
  return fmt::format("there is no adapter \"{}\"; these are loaded: {}", name,
                     fmt::join(names, ", "));
}

void for_adapter(const std::string& name, const std::function<void()>& step) {
  std::optional<Refusal> refusal = attempt(step);
  if (!refusal) return;
  refusal->cause = fmt::format("the adapter \"{}\": {}", name, refusal->cause);
  refusal->raise();
}

}  // namespace lockstep::worker
