#include "worker/peers/agreement.h"

#include <algorithm>

namespace lockstep::worker {

void Refusal::raise() const {
  switch (kind) {
    case Kind::kModel: throw ModelError(cause);
    case Kind::kNotServing: throw NotServing(cause);
    case Kind::kComm: throw CommError(cause);
    case Kind::kInvalidArgument: break;
  }
  throw InvalidArgument(cause);
}

std::optional<Refusal> attempt(const std::function<void()>& step) {
  try {
    step();
    return std::nullopt;
  } catch (const InvalidArgument& error) {
    return Refusal{Refusal::Kind::kInvalidArgument, error.what()};
  } catch (const ModelError& error) {
    return Refusal{Refusal::Kind::kModel, error.what()};
  } catch (const NotServing& error) {
    return Refusal{Refusal::Kind::kNotServing, error.what()};
  } catch (const CommError& error) {
    return Refusal{Refusal::Kind::kComm, error.what()};
  }
}

std::optional<Refusal> first_refusal(comm::Group& group, const std::optional<Refusal>& own) {
  const std::vector<std::optional<Refusal>> refusals = all_gather_value(group, own);
  const auto first = std::ranges::min_element(refusals, {}, [](const std::optional<Refusal>& one) {
    return std::pair(!one, one && one->kind == Refusal::Kind::kComm);
  });
  if (!*first) return std::nullopt;
  Refusal refusal = **first;
  constexpr std::string_view kPlace = "on rank ";
  if (first != refusals.begin() && !refusal.cause.starts_with(kPlace)) {
    refusal.cause =
        fmt::format("{}{}: {}", kPlace, group.ranks()[first - refusals.begin()], refusal.cause);
  }
  return refusal;
}

void run_together(comm::Group& group, const std::function<void()>& step) {
  if (const std::optional<Refusal> refusal = first_refusal(group, attempt(step))) refusal->raise();
}

void do_or_fail_job(std::string_view what, const std::function<void()>& step) {
  if (const auto refusal = attempt(step)) fail("cannot {}: {}", what, refusal->cause);
}

void require_same(comm::Group& group, const std::optional<std::string>& own,
                  std::string_view what) {
  const std::vector<std::optional<std::string>> all = all_gather_value(group, own);
  const size_t first =
      std::ranges::find_if(all, &std::optional<std::string>::has_value) - all.begin();
  for (size_t other = first; other < all.size(); ++other) {
    if (!all[other] || all[other] == all[first]) continue;
    fail<InvalidArgument>("the ranks {}: {} on rank {}, but {} on rank {}", what, *all[first],
                          group.ranks()[first], *all[other], group.ranks()[other]);
  }
}

}  // namespace lockstep::worker
