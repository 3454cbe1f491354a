#include "worker/agreement.h"

namespace lockstep::worker {
namespace {

struct Refusal {
  bool is_about_model = false;
  std::string cause;
};

void wire_fields(auto& a, Refusal& m) { a(m.is_about_model, m.cause); }

}  // namespace

void run_together(comm::Group& group, const std::function<void()>& step) {
  std::optional<Refusal> own;
  try {
    step();
  } catch (const InvalidArgument& error) {
    own = {false, error.what()};
  } catch (const ModelError& error) {
    own = {true, error.what()};
  }
  const auto refusals = all_gather_value(group, own);
  for (size_t rank = 0; rank < refusals.size(); ++rank) {
    if (!refusals[rank]) continue;
    const auto& [is_about_model, cause] = *refusals[rank];
    const std::string text = rank == 0 ? cause : fmt::format("on rank {}: {}", rank, cause);
    if (is_about_model) throw ModelError(text);
    throw InvalidArgument(text);
  }
}

}  // namespace lockstep::worker
