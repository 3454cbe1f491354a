#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>
#include <system_error>

#include "lockstep/error.h"

namespace lockstep {

/// fail<ModelError>("{} has no tensor {}", path, name)
template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

/// After a failed system call: "cannot open x: No such file or directory".
template <typename E = Error, typename... Args>
[[noreturn]] void fail_errno(fmt::format_string<Args...> format, Args&&... args) {
  const int code = errno;
  fail<E>("{}: {}", fmt::format(format, std::forward<Args>(args)...),
          std::generic_category().message(code));
}

/// For what only a fault of ours can break. It throws, since the library never aborts its host.
inline void check_invariant(bool holds, std::string_view what) {
  if (!holds) fail("internal error: expected that {}", what);
}

}  // namespace lockstep
