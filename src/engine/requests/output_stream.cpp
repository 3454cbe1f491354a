#include "engine/requests/output_stream.h"

namespace lockstep {

OutputStream::State::~State() {
  if (abort) abort();
}

OutputCallback OutputStream::State::callback() const {
  return [mailbox = outputs](RequestOutput output) {
    const bool is_last = output.status != RequestStatus::kRunning;
    mailbox->push(std::move(output));
    if (is_last) mailbox->close();
  };
}

OutputStream::OutputStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
OutputStream::OutputStream(OutputStream&&) noexcept = default;
OutputStream& OutputStream::operator=(OutputStream&&) noexcept = default;
OutputStream::~OutputStream() = default;

RequestId OutputStream::id() const { return state_->id; }

std::optional<RequestOutput> OutputStream::next() {
  std::optional<RequestOutput> output = state_->outputs->pop();
  if (output && output->status == RequestStatus::kEngineFailed) throw EngineError(output->error);
  return output;
}

RequestOutput OutputStream::collect() {
  RequestOutput total{.id = id()};
  while (std::optional<RequestOutput> piece = next()) total.append(std::move(*piece));
  return total;
}

}  // namespace lockstep
