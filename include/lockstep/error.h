#pragma once

#include <stdexcept>

#include "lockstep/export.h"

namespace lockstep {

/// The base of all that the library throws. The text gives the cause and, where known, the mend.
class LOCKSTEP_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An option, request or argument is wrong. Nothing was changed.
class LOCKSTEP_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A model cannot be fetched, is damaged or unsupported, or does not fit in memory.
class LOCKSTEP_API ModelError : public Error {
 public:
  using Error::Error;
};

/// A rank died, stalled or made another call than its peers. The group can only be closed.
class LOCKSTEP_API CommError : public Error {
 public:
  using Error::Error;
};

/// The engine is asleep, paused or lacks weights, until wake_up(), resume() or an update.
class LOCKSTEP_API NotServing : public Error {
 public:
  using Error::Error;
};

/// The engine has failed or was shut down, and serves no more requests.
class LOCKSTEP_API EngineError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
