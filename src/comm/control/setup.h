#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/control/channel.h"
#include "comm/control/link.h"

namespace lockstep::comm {

/// The making of something by several ranks together, over their control links. It succeeds on all
/// members or on none: one that throws tells the others, who throw too, and the job goes on.
class Setup {
 public:
  /// Runs `steps`, which end in a barrier. `what` is their product, such as "group tp:0".
  static void run(const std::shared_ptr<Watcher>& watcher, std::vector<int> ranks,
                  const std::string& what, const std::function<void(Setup&)>& steps);

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  Channel& channel() { return channel_; }
  const std::shared_ptr<Watcher>& watcher() const { return watcher_; }
  bool is_local(int member) const;

  /// The identity of the next channel that the steps make.
  Channel::Id next_id();

  /// Sends parcel i to member i, and returns what each member sent.
  std::vector<Parcel> exchange(std::vector<Parcel> parcels);
  std::vector<std::string> all_gather(const std::string& content);
  /// Throws CommError unless all members describe what they make in the same words.
  void agree_on(const std::string& description);

 private:
  Setup(std::shared_ptr<Watcher> watcher, std::vector<int> ranks, const std::string& what);

  /// Tells the other members of the exception in flight, and throws its first cause.
  [[noreturn]] void give_up(const std::exception& error);

  std::shared_ptr<Watcher> watcher_;
  std::string what_;
  Channel channel_;
  int channels_made_ = 0;
  std::optional<std::string> refusal_;
};

/// One line for each distinct text: "ranks 0, 2: this" and "rank 1: that".
std::string list_by_rank(const std::vector<int>& ranks, const std::vector<std::string>& texts);

}  // namespace lockstep::comm
