#pragma once

#include <functional>
#include <memory>

#include "base/mailbox.h"
#include "lockstep/engine.h"

namespace lockstep {

struct OutputStream::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  /// Fills `outputs`, and closes it after the last.
  OutputCallback callback() const;

  RequestId id = 0;
  std::shared_ptr<Mailbox<RequestOutput>> outputs = std::make_shared<Mailbox<RequestOutput>>();
  std::function<void()> abort;
};

}  // namespace lockstep
