// The calls that change an engine's weights, adapters or memory.

#include "base/os/log.h"
#include "engine/engine_impl.h"
#include "engine/setup/adapter_files.h"
#include "weights/hub/hub.h"
#include "weights/hub/hub_cache.h"

namespace lockstep {
namespace {

namespace control = worker::control;
using weights::Unconfirmed;

// While it lives, this thread alone may make control calls, and new requests wait.
class Turn {
 public:
  Turn(engine::Dispatcher& dispatcher, const ControlOptions& options,
       const std::string& adapter = "")
      : dispatcher_(dispatcher) {
    dispatcher.begin_turn(options, adapter);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { dispatcher_.end_turn(); }

  worker::Outcome call(const worker::LocalCall& call) { return dispatcher_.call(call); }

 private:
  engine::Dispatcher& dispatcher_;
};

const ControlOptions kBetweenSteps{.running = RunningRequests::kKeep};

// Reads the files that a call needs. If that fails, the engine's other processes may already be
// waiting in the call. Abandon it there too, or they would take our next call for this one.
void read_or_abandon(Engine& engine, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    engine.begin_update(kBetweenSteps).abandon(error.what());
    throw;
  }
}

// Returns the adapter's new version, or 0 if it is gone.
int64_t change_adapter(engine::Dispatcher& dispatcher, const ControlOptions& options,
                       const std::string& name, const worker::LocalCall& call) {
  // The ranks will reject an empty name, so don't finish or abort the running requests first.
  const worker::Status status =
      Turn(dispatcher, name.empty() ? kBetweenSteps : options, name).call(call).status;
  return status.adapters.contains(name) ? status.adapters.at(name).info.version : 0;
}

}  // namespace

struct WeightUpdate::State {
  State(std::shared_ptr<engine::Dispatcher> owner, const ControlOptions& options)
      : dispatcher(std::move(owner)), turn(std::in_place, *dispatcher, options) {}

  ~State() {
    try {
      abandon("it was dropped before its commit");
    } catch (...) {
      log::debug("the wait to abandon an update was interrupted");
    }
  }

  int64_t call(worker::LocalCall local) {
    const std::lock_guard lock(mutex);
    if (!turn) fail<InvalidArgument>("this weight update is over");
    if (local.tensors.empty() && local.shard_holders == nullptr)
      local.shard_holders = shard_holders;
    shard_holders = local.shard_holders;
    try {
      const worker::Outcome outcome = turn->call(local);
      lacking = outcome.lacking;
      if (std::get<control::PutWeights>(local.control).commits) turn.reset();
      return outcome.status.weight_version;
    } catch (...) {
      turn.reset();
      throw;
    }
  }

  void abandon(const std::string& cause) {
    try {
      call({.control = control::PutWeights(), .abandoned = cause});
    } catch (const Error& expected) {
      log::debug("{}", expected.what());
    }
  }

  std::shared_ptr<engine::Dispatcher> dispatcher;  // Keeps the engine's state alive.
  std::mutex mutex;
  std::optional<Turn> turn;
  std::string lacking = "every tensor";
  comm::Group* shard_holders = nullptr;  // Those of the last put(). They must hear how it ends.
};

WeightUpdate::WeightUpdate(std::unique_ptr<State> state) : state_(std::move(state)) {}
WeightUpdate::WeightUpdate(WeightUpdate&&) noexcept = default;
WeightUpdate& WeightUpdate::operator=(WeightUpdate&&) noexcept = default;
WeightUpdate::~WeightUpdate() = default;

void WeightUpdate::put(std::span<const NamedTensor> tensors, comm::Group* shard_holders) {
  state_->call({control::PutWeights(), tensors, shard_holders});
}

std::string WeightUpdate::describe_lacking() const {
  const std::lock_guard lock(state_->mutex);
  return state_->lacking;
}

int64_t WeightUpdate::commit() { return state_->call({control::PutWeights{.commits = true}}); }
void WeightUpdate::abandon(const std::string& cause) { state_->abandon(cause); }

WeightUpdate Engine::begin_update(const ControlOptions& options) {
  const std::shared_ptr<engine::Dispatcher> dispatcher(impl_, &impl_->dispatcher());
  return WeightUpdate(std::make_unique<WeightUpdate::State>(dispatcher, options));
}

int64_t Engine::update_weights(std::span<const NamedTensor> tensors, const ControlOptions& options,
                               comm::Group* shard_holders) {
  return Turn(impl_->dispatcher(), options)
      .call({control::PutWeights{.commits = true}, tensors, shard_holders})
      .status.weight_version;
}

int64_t Engine::update_weights_from_disk(const std::string& model, const ControlOptions& options,
                                         const std::string& revision) {
  control::LoadWeights load;
  read_or_abandon(*this, [&] {
    load.folder = std::filesystem::absolute(weights::resolve_model(model, weights::ModelFiles::kAll,
                                                                   {revision, Unconfirmed::kNever},
                                                                   impl_->options.download_dir));
    const weights::ModelFolder folder(load.folder);
    impl_->model.get().check_fits(folder);
    impl_->model_sampling.check_same(folder.path());
    folder.check_unchanged();
    load.file_hashes = folder.hashes();
  });
  Turn turn(impl_->dispatcher(), options);
  const int64_t version = turn.call({load}).status.weight_version;
  const std::string commit = weights::commit_of(load.folder);
  if (!commit.empty()) log::info("the weights of version {} are commit {}", version, commit);
  const std::scoped_lock lock(impl_->commit_mutex);
  impl_->commit = {version, commit};
  return version;
}

std::string Engine::model_commit() const {
  const int64_t version = weight_version();
  const std::scoped_lock lock(impl_->commit_mutex);
  return impl_->commit.first == version ? impl_->commit.second : "";
}

int64_t Engine::weight_version() const { return impl_->dispatcher().status().weight_version; }

std::string Engine::weights_digest() {
  return Turn(impl_->dispatcher(), kBetweenSteps).call({control::DigestWeights()}).digest;
}

int64_t Engine::load_adapter(const std::string& name, const std::string& source,
                             const ControlOptions& options) {
  control::PutAdapter put{.name = name, .source = source};
  weights::Revision revision;
  if (impl_->has_started) {
    const bool replaces = impl_->dispatcher().status().adapters.contains(name);
    revision.use_cache = replaces ? Unconfirmed::kNever : Unconfirmed::kIfOffline;
  }
  std::optional<engine::AdapterFiles> files;
  read_or_abandon(*this, [&] {
    put.folder = std::filesystem::absolute(weights::resolve_model(
        source, weights::ModelFiles::kAdapter, revision, impl_->options.download_dir));
    files.emplace(put.folder, impl_->model.get(), impl_->options);
  });
  const AdapterTensors adapter = files->adapter();
  put.config_json = adapter.config_json;
  return change_adapter(impl_->dispatcher(), options, name,
                        {.control = put, .tensors = adapter.tensors, .origin = files->origin()});
}

int64_t Engine::update_adapter(const std::string& name, const AdapterTensors& adapter,
                               const ControlOptions& options, comm::Group* shard_holders) {
  const control::PutAdapter put{.name = name, .config_json = adapter.config_json};
  return change_adapter(impl_->dispatcher(), options, name, {put, adapter.tensors, shard_holders});
}

void Engine::remove_adapter(const std::string& name, const ControlOptions& options) {
  change_adapter(impl_->dispatcher(), options, name, {control::RemoveAdapter{name}});
}

std::vector<AdapterInfo> Engine::adapters() const {
  const worker::Status status = impl_->dispatcher().status();
  std::vector<AdapterInfo> list;
  list.reserve(status.adapters.size());
  for (const auto& [name, adapter] : status.adapters) list.push_back(adapter.info);
  return list;
}

void Engine::sleep(int level, MemoryTags tags, const ControlOptions& options) {
  // The ranks will reject a wrong level, so don't finish or abort the running requests first.
  const bool is_valid = level == 1 || level == 2;
  Turn(impl_->dispatcher(), is_valid ? options : kBetweenSteps).call({control::Sleep{level, tags}});
}

void Engine::wake_up(MemoryTags tags) {
  Turn(impl_->dispatcher(), kBetweenSteps).call({control::WakeUp{tags}});
}

bool Engine::is_sleeping() const { return impl_->dispatcher().status().is_asleep(); }

void Engine::pause(const ControlOptions& options) {
  Turn(impl_->dispatcher(), options).call({control::Pause()});
}

void Engine::resume() { Turn(impl_->dispatcher(), kBetweenSteps).call({control::Resume()}); }
bool Engine::is_paused() const { return impl_->dispatcher().status().is_paused; }

void Engine::reset_prefix_cache() {
  Turn(impl_->dispatcher(), kBetweenSteps).call({control::ResetPrefixCache()});
}

}  // namespace lockstep
