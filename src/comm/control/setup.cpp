#include "comm/control/setup.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "comm/control/watcher.h"

namespace lockstep::comm {

Setup::Setup(std::shared_ptr<Watcher> watcher, std::vector<int> ranks, const std::string& what)
    : watcher_(std::move(watcher)),
      what_(what),
      channel_(watcher_, watcher_->next_setup(std::move(ranks)), Channel::Patience::kTimeout,
               [this] { return "the making of " + what_; }) {}

void Setup::run(const std::shared_ptr<Watcher>& watcher, std::vector<int> ranks,
                const std::string& what, const std::function<void(Setup&)>& steps) {
  Setup setup(watcher, std::move(ranks), what);
  try {
    setup.channel_.throw_if_stopped();
    steps(setup);
    watcher->begin_finishing(setup.channel_);
    setup.all_gather("");
  } catch (const std::exception& error) {
    setup.give_up(error);
  }
}

void Setup::give_up(const std::exception& error) {
  // A CommError here may only be the symptom of what stopped the setup.
  const bool from_peers = dynamic_cast<const CommError*>(&error) != nullptr;
  if (from_peers && !refusal_ && channel_.stopped()) refusal_ = channel_.reason();
  const std::string cause =
      refusal_.value_or(fmt::format("{} failed: {}", channel_.describe(rank()), error.what()));
  for (int member = 0; member < size(); ++member) {
    watcher_->post(channel_, member, {.refusal = true, .content = cause});
  }
  if (!from_peers) throw;
  fail<CommError>("cannot make {}: {}", what_, refusal_.value_or(error.what()));
}

bool Setup::is_local(int member) const { return watcher_->is_local(channel_.id().ranks[member]); }

Channel::Id Setup::next_id() {
  Channel::Id id = channel_.id();
  id.index = ++channels_made_;
  return id;
}

std::vector<Parcel> Setup::exchange(std::vector<Parcel> parcels) {
  for (int member = 0; member < size(); ++member) {
    if (member != rank()) watcher_->post(channel_, member, std::move(parcels[member]));
  }
  Channel::Wait wait(channel_);
  for (int member = 0; member < size(); ++member) {
    if (member == rank()) continue;
    wait.on(member);
    parcels[member] = watcher_->await_parcel(channel_, member);
    if (!parcels[member].refusal) continue;
    refusal_ = parcels[member].content;
    throw CommError(*refusal_);
  }
  return parcels;
}

std::vector<std::string> Setup::all_gather(const std::string& content) {
  std::vector<Parcel> parcels(size());
  for (Parcel& parcel : parcels) parcel.content = content;
  std::vector<std::string> contents;
  for (Parcel& parcel : exchange(std::move(parcels))) contents.push_back(std::move(parcel.content));
  return contents;
}

void Setup::agree_on(const std::string& description) {
  const std::vector<int>& ranks = channel_.id().ranks;
  const auto all = all_gather(fmt::format("{} of ranks {}", description, ranks));
  if (std::ranges::count(all, all.front()) == size()) return;
  refusal_ = "the ranks are making different things:" + list_by_rank(ranks, all);
  throw CommError(*refusal_);
}

std::string list_by_rank(const std::vector<int>& ranks, const std::vector<std::string>& texts) {
  std::string lines;
  for (auto text = texts.begin(); text != texts.end(); ++text) {
    if (std::find(texts.begin(), text, *text) != text) continue;
    std::vector<int> alike;
    for (size_t i = 0; i < texts.size(); ++i) {
      if (texts[i] == *text) alike.push_back(ranks[i]);
    }
    lines += fmt::format("\n  {} {}: {}", alike.size() == 1 ? "rank" : "ranks",
                         fmt::join(alike, ", "), *text);
  }
  return lines;
}

}  // namespace lockstep::comm
