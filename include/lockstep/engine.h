#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/adapters.h"
#include "lockstep/error.h"
#include "lockstep/export.h"
#include "lockstep/info.h"
#include "lockstep/options.h"
#include "lockstep/request.h"
#include "lockstep/weights.h"

namespace lockstep {

/// Gets a request's outputs in order; the last has a status other than kRunning. All callbacks run
/// on one thread of the engine, which is not the one that computes. They may call submit() and
/// abort(), but must not wait for an output, make a control call or destroy the engine.
using OutputCallback = std::function<void(RequestOutput)>;

/// A request's outputs, for a caller that would rather wait than be called. Destroying it aborts
/// the request. It may outlive its engine.
class LOCKSTEP_API OutputStream {
 public:
  OutputStream(OutputStream&&) noexcept;
  OutputStream& operator=(OutputStream&&) noexcept;
  ~OutputStream();

  RequestId id() const;
  /// Waits for the next output, or returns nothing after the last. Throws EngineError if the engine
  /// has failed; a request that fails alone gives an output with the status kFailed.
  std::optional<RequestOutput> next();
  /// Waits for all that remains, and adds it up.
  RequestOutput collect();

 private:
  friend class Engine;
  struct State;
  explicit OutputStream(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// What a control call does with the requests that were submitted before it. Those that other
/// threads submit meanwhile wait for its end.
enum class RunningRequests : uint8_t {
  kFinish,  ///< It waits for them.
  kAbort,   ///< They end with their partial output.
  kKeep,    ///< They go on afterwards, with their KV computed again.
};

struct ControlOptions {
  RunningRequests running = RunningRequests::kFinish;
  /// Called a few times a second while the call waits for requests or for another thread's update.
  /// If it throws, the call is given up and has changed nothing.
  std::function<void()> poll;
};

/// Which memory to put to sleep or to wake.
struct MemoryTags {
  bool weights = true;
  bool kv_cache = true;  ///< With it go the scratch memory, the graphs and the device groups.
};

/// A model that runs on EngineOptions::world_size() ranks: one on a thread of this
/// process, the others in worker processes. Any thread may call any method.
class LOCKSTEP_API Engine {
 public:
  /// Returns once every rank has its weights. Throws InvalidArgument, ModelError or EngineError.
  explicit Engine(const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Queues a request, having fetched and decoded its images on this thread. Throws InvalidArgument
  /// for a bad one, NotServing, and EngineError once the engine has ended; `on_output` is then
  /// never called. `images_read` gets the images_digest() of what this call read.
  RequestId submit(Request request, OutputCallback on_output, uint64_t* images_read = nullptr);
  OutputStream submit(Request request);
  /// Of the pixels of a request's images, or 0 if it has none. It fetches them and throws as
  /// submit() does, but runs nothing.
  uint64_t images_digest(Request request) const;
  /// Runs all the requests together, and returns their outputs in the same order.
  std::vector<RequestOutput> generate(std::vector<Request> requests);
  /// Ends a request with what it has so far and FinishReason::kAbort, unless it has ended already.
  void abort(RequestId id);
  /// The most memory that submit() takes to decode the request's images, going by their headers.
  /// It loads them for that, and leaves what is wrong with them for submit() to refuse.
  int64_t decoding_bytes(const Request& request) const;

  /// What a request starts from before its caller's own settings: `params`, and over them those of
  /// generation_config.json that the option generation_config gives to such a prompt. Throws
  /// InvalidArgument if they include one that the engine lacks.
  SamplingParams default_params(bool is_chat, SamplingParams params = {}) const;

  std::vector<TokenId> tokenize(std::string_view text, bool add_special_tokens = true) const;
  /// What a request makes of a text. Unlike tokenize(), it adds no BOS to a text that begins with
  /// one, and throws InvalidArgument, early, if there are more than max_model_len tokens. A text
  /// that `will_be_truncated` may be longer.
  std::vector<TokenId> tokenize_prompt(std::string_view text, bool add_special_tokens = true,
                                       bool will_be_truncated = false) const;
  std::string detokenize(std::span<const TokenId> tokens, bool skip_special_tokens = true) const;
  /// What the token adds in the middle of a text. It may begin or end within a character.
  std::string token_bytes(TokenId token) const;
  /// As for a request that names the adapter `lora`, which may have a template of its own.
  std::string apply_chat_template(const Chat& chat, const std::string& lora = "") const;
  /// Its tokens, with a placeholder for each image and no limit on their number.
  std::vector<TokenId> tokenize_chat(const Chat& chat, const std::string& lora = "") const;
  TokenizerInfo tokenizer_info() const;

  /// One transaction, checked whole before the first write; see WeightUpdate. Returns the version.
  /// Every update wakes the weights' memory.
  int64_t update_weights(std::span<const NamedTensor> tensors, const ControlOptions& options = {},
                         comm::Group* shard_holders = nullptr);
  /// The same in pieces. Until it is over, this thread's other calls that need the weights throw.
  WeightUpdate begin_update(const ControlOptions& options = {});
  /// From a whole checkpoint, in a folder or on the hub, that is checked before the first write.
  /// Throws ModelError if its config or tokenizer is not the engine's, or the hub cannot be asked.
  int64_t update_weights_from_disk(const std::string& model, const ControlOptions& options = {},
                                   const std::string& revision = "main");
  /// From the WeightSender of member `src`. If that dies, this throws CommError and the engine
  /// lives.
  int64_t receive_weights(comm::Group& group, int src = 0, const ControlOptions& options = {});
  /// 0 at the start, and one more with each commit.
  int64_t weight_version() const;
  /// The hub commit of that version. Empty if it came from another folder or from tensors.
  std::string model_commit() const;
  /// Of the weights and all adapters, and the same on every layout; see digest(). Throws NotServing
  /// while weights are missing.
  std::string weights_digest();

  /// Adds or replaces a LoRA adapter, from a PEFT folder or a hub name, and returns its version. If
  /// it throws InvalidArgument or ModelError, the old version goes on serving. In these three calls
  /// `options.running` concerns only the requests that name this adapter.
  int64_t load_adapter(const std::string& name, const std::string& source,
                       const ControlOptions& options = {});
  /// The same from a trainer's tensors. `shard_holders` is as in WeightUpdate::put().
  int64_t update_adapter(const std::string& name, const AdapterTensors& adapter,
                         const ControlOptions& options = {}, comm::Group* shard_holders = nullptr);
  /// Requests that are kept fail. Throws InvalidArgument for an unknown name.
  void remove_adapter(const std::string& name, const ControlOptions& options = {});
  /// In the order of their names.
  std::vector<AdapterInfo> adapters() const;

  /// Level 1 keeps the weights in host memory, and level 2 discards them. Both keep the adapters
  /// there.
  void sleep(int level = 1, MemoryTags tags = {}, const ControlOptions& options = {});
  void wake_up(MemoryTags tags = {});
  bool is_sleeping() const;
  /// Until resume(), nothing is computed and requests are refused. Kept ones outlast any updates.
  void pause(const ControlOptions& options = {});
  void resume();
  bool is_paused() const;
  /// Running requests go on, with their KV computed again.
  void reset_prefix_cache();

  const EnginePlan& plan() const;
  /// The names of the configs, tokenizer files and weights that the engine started from.
  std::vector<std::string> model_files() const;
  /// Where one of those lies, which is in plan().model_path or plan().tokenizer_path.
  std::string path_of_model_file(const std::string& name) const;
  /// Throws ModelError if one of those, or of the adapters' files, is no longer as it was when the
  /// engine read it.
  void check_model_files() const;
  /// The one in the options, or the one that was drawn.
  int64_t seed() const;
  /// The next number of the counter behind Request::seed_index. A caller that submits from several
  /// threads takes these in its own order, so that its seeds do not depend on theirs.
  uint64_t take_seed_index();
  EngineStats stats() const;
  /// Throws EngineError if the engine has failed or was shut down.
  void check_health() const;
  /// Throws that too, and whatever else submit() would for any request of this thread.
  void check_serving() const;

  /// Replicas that share experts across processes wait for each other in control calls and in
  /// shutdown(), without a deadline. Those waits call `poll` a few times a second. If it throws,
  /// the job fails on every rank, and the call throws the same. Set it before other threads call.
  void poll_while_waiting_for_replicas(std::function<void()> poll);
  /// Aborts what is running, delivers those outputs and ends the workers. Repeatable.
  void shutdown();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

/// Under `external_launcher`, launched process 0 constructs the Engine and every other one calls
/// this. It runs that process's ranks until the Engine shuts down, and throws if the job fails.
LOCKSTEP_API void follow_engine(const EngineOptions& options);

/// For the Python package's actors on Ray. Runs a rank in a worker process, as an Engine elsewhere
/// has assigned it, and waits for its end. Returns the cause if it crashed or was killed.
LOCKSTEP_API std::optional<std::string> run_placed_rank(int rank, std::string_view assignment);

}  // namespace lockstep
