#pragma once

#include <cfenv>

namespace lockstep {

/// Rounds to nearest and keeps denormals while it lives. Threads inherit their creator's mode, and
/// a host program (torch.set_flush_denormal, say) may have changed that.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace lockstep
