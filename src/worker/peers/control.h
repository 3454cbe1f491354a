#pragma once

#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/mailbox.h"
#include "lockstep/engine.h"

namespace lockstep::worker {

struct AdapterOrigin;

/// A call that some ranks execute together, between two steps: those under one driver, and all that
/// share experts with them.
struct Control {
  enum class Kind : uint8_t {
    kPut,
    kPutAndCommit,
    kLoad,
    kPutAdapter,
    kRemoveAdapter,
    kDigest,
    kSleep,
    kWake,
    kPause,
    kResume,
    kResetCache,
    kShutdown
  };

  Kind kind = Kind::kPut;
  int level = 0;
  MemoryTags tags;
  std::string folder;   ///< Of a checkpoint or an adapter.
  std::string adapter;  ///< Its name.
  std::string source;
  std::string config_json;
  /// Of the config and tokenizer that the caller has checked, as in weights::ModelFolder.
  std::map<std::string, uint64_t> file_hashes;
};

/// A control call as one process made it, with what cannot be sent to another.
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

/// The cause of an error, with the names that there are.
std::string describe_unknown_adapter(const std::string& name,
                                     const std::map<std::string, LoadedAdapter>& loaded);

/// Runs a step, and names the adapter in its refusal.
void for_adapter(const std::string& name, const std::function<void()>& step);

/// The same on all ranks under one driver.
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
  std::exception_ptr refusal;
};

/// Between a rank's thread and the callers in its process. Each call gets one outcome, unless the
/// rank ends.
struct CallerPort {
  Mailbox<LocalCall> calls;
  Mailbox<Outcome> outcomes;
};

}  // namespace lockstep::worker
