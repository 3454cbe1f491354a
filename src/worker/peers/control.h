#pragma once

#include <fmt/core.h>

#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <variant>

#include "base/mailbox.h"
#include "base/os/file_stamp.h"
#include "lockstep/engine.h"
#include "text/chat/chat_template.h"

namespace lockstep::worker {

/// The arguments of each control call. Controller::apply() says what the call does.
///
/// The ranks compare the texts of describe() to find out whether they have all made the same call.
/// So a text names each argument that must be equal, but no folder, which may differ between hosts.
namespace control {

/// One step of a weight update. WeightStore compares the ranks' steps itself.
struct PutWeights {
  bool commits = false;

  static std::string describe() { return "an update"; }
};

struct LoadWeights {
  std::string folder;
  /// Of the config and tokenizer that the caller has checked, as in weights::ModelFolder.
  std::map<std::string, uint64_t> file_hashes;

  static std::string describe() { return "update_weights_from_disk"; }
};

struct PutAdapter {
  std::string name;
  std::string config_json;
  std::string source;  ///< This and the folder are empty if the tensors come from a trainer.
  std::string folder;

  std::string describe() const { return fmt::format("an update of \"{}\"", name); }
};

struct RemoveAdapter {
  std::string name;

  std::string describe() const { return fmt::format("remove_adapter(\"{}\")", name); }
};

struct DigestWeights {
  static std::string describe() { return "weights_digest"; }
};

struct Sleep {
  int level = 0;
  MemoryTags tags;

  std::string describe() const {
    return fmt::format("sleep({}, weights={}, kv_cache={})", level, tags.weights, tags.kv_cache);
  }
};

struct WakeUp {
  MemoryTags tags;

  std::string describe() const {
    return fmt::format("wake_up(weights={}, kv_cache={})", tags.weights, tags.kv_cache);
  }
};

struct Pause {
  static std::string describe() { return "pause"; }
};

struct Resume {
  static std::string describe() { return "resume"; }
};

struct ResetPrefixCache {
  static std::string describe() { return "reset_prefix_cache"; }
};

/// A replica that is shutting down makes this call, so that replicas that wait in another call get
/// an error instead of waiting for ever.
struct Shutdown {
  static std::string describe() { return "shutdown"; }
};

}  // namespace control

/// A call that ranks execute together, between two steps. They are the ranks under one driver, and
/// all ranks that share experts with them.
using Control =
    std::variant<control::PutWeights, control::LoadWeights, control::PutAdapter,
                 control::RemoveAdapter, control::DigestWeights, control::Sleep, control::WakeUp,
                 control::Pause, control::Resume, control::ResetPrefixCache, control::Shutdown>;

/// What an adapter's folder says besides its matrices. Only the process that read it has one.
struct AdapterOrigin {
  /// These two come from a tokenizer that a trainer has saved there, if they are not the model's.
  std::optional<text::ChatTemplate> chat_template;
  std::optional<TokenId> eos_token;

  std::set<std::string> files;  ///< See AdapterInfo::files.
  FileStamps stamps;
};

/// A control call, with the arguments that cannot leave the process that made it.
struct LocalCall {
  Control control;
  std::span<const NamedTensor> tensors;
  comm::Group* shard_holders = nullptr;
  std::optional<std::string> abandoned;  ///< The cause, if the caller gives the update up.
  std::shared_ptr<const AdapterOrigin> origin;
};

struct LoadedAdapter {
  int32_t id = 0;  ///< As in Chunk::adapter. Each version has its own.
  AdapterInfo info;
  std::shared_ptr<const AdapterOrigin> origin;
};

/// The error message for an adapter that is not loaded. It lists those that are.
std::string describe_unknown_adapter(const std::string& name,
                                     const std::map<std::string, LoadedAdapter>& loaded);

/// Runs a step, and names the adapter in its refusal.
void for_adapter(const std::string& name, const std::function<void()>& step);

/// The state that control calls change. It is the same on all ranks under one driver.
struct Status {
  int64_t weight_version = 0;
  std::string missing_weights;
  MemoryTags asleep{false, false};
  bool is_updating = false;
  bool has_draft_weights = true;
  std::map<std::string, LoadedAdapter> adapters;
  bool is_paused = false;

  bool is_asleep() const { return asleep.weights || asleep.kv_cache; }
  bool can_serve() const { return !is_asleep() && !is_paused && missing_weights.empty(); }
};

struct Outcome {
  Status status;
  std::string digest;
  std::string lacking;  ///< See WeightUpdate::describe_lacking().
  std::exception_ptr refusal;
};

/// Between a rank's thread and the callers in its process. Each call gets one outcome, unless the
/// rank ends.
struct CallerPort {
  Mailbox<LocalCall> calls;
  Mailbox<Outcome> outcomes;
};

}  // namespace lockstep::worker
