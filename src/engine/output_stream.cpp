#include <functional>
#include <memory>

#include "base/mailbox.h"
#include "engine/engine_impl.h"

namespace lockstep {

struct OutputStream::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (abort) abort();
  }

  RequestId id = 0;
  std::shared_ptr<Mailbox<RequestOutput>> outputs = std::make_shared<Mailbox<RequestOutput>>();
  std::function<void()> abort;
};

OutputStream Engine::submit(Request request) {
  auto state = std::make_unique<OutputStream::State>();
  state->id = submit(std::move(request), [outputs = state->outputs](RequestOutput output) {
    const bool is_last = output.status != RequestStatus::kRunning;
    outputs->push(std::move(output));
    if (is_last) outputs->close();
  });
  state->abort = [engine = std::weak_ptr(impl_), id = state->id] {
    if (const std::shared_ptr<Impl> impl = engine.lock()) impl->dispatcher().abort(id);
  };
  return OutputStream(std::move(state));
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
