#pragma once

namespace lockstep::cli {

inline constexpr int kExitDone = 0;
inline constexpr int kExitRowsFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitFailed = 3;

}  // namespace lockstep::cli
