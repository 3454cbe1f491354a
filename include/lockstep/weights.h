#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/options.h"
#include "lockstep/tensor.h"

namespace lockstep {

namespace comm {
class Group;
}

/// A trainer's tensor: float64, float32, float16 or bfloat16, with any strides. It is on the host,
/// or on a device of the engine's platform; then the work that writes it must have finished.
/// An engine that holds a matrix in FP8 also takes its codes and its scales, named as in a
/// checkpoint.
struct NamedTensor {
  /// Where `values` lie in a tensor that is sharded. A shard may be empty.
  struct Shard {
    Shape whole;
    Shape offset;
  };

  /// As in the checkpoint. What FSDP, activation checkpointing, DDP, torch.compile and PEFT add to
  /// it is stripped. Experts may come one by one, or fused as transformers holds them.
  std::string name;
  TensorView values;
  std::optional<Shard> shard;
};

/// What Engine::weights_digest() returns once an engine of that dtype holds these whole tensors.
/// `quantization_config` is that section of the model's config.json, if it has one.
LOCKSTEP_API std::string digest(std::span<const NamedTensor> tensors,
                                std::string_view dtype = "bfloat16",
                                Quantization quantization = Quantization::kNone,
                                std::string_view quantization_config = "");

/// A transaction on an engine's weights, in which no request runs. Once a call has thrown, the
/// update is over: the engine serves the old version if nothing was written, and otherwise refuses
/// until every tensor has been sent again. It may outlive its engine.
class LOCKSTEP_API WeightUpdate {
 public:
  WeightUpdate(WeightUpdate&&) noexcept;
  WeightUpdate& operator=(WeightUpdate&&) noexcept;
  /// Abandons it, unless it is over.
  ~WeightUpdate();

  /// Checks all of the tensors and then writes them; they may be changed as soon as this returns.
  /// Throws InvalidArgument for an unknown name, a wrong shape, NaN or infinity.
  ///
  /// The shards come from the engine's own processes, or from the members of `shard_holders`, each
  /// of which makes this call on an engine that has started no workers. That group must outlive the
  /// update.
  void put(std::span<const NamedTensor> tensors, comm::Group* shard_holders = nullptr);
  /// Names some of the tensors that the model needs and the update has not brought whole, or is
  /// empty if there are none. It is for use after a put().
  std::string describe_lacking() const;
  /// Returns the new version. Throws InvalidArgument if no tensor came, or only a part of one.
  int64_t commit();
  /// Other processes that are in put() or commit() get an error with the cause.
  void abandon(const std::string& cause);

 private:
  friend class Engine;
  struct State;
  explicit WeightUpdate(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// Cuts a safetensors stream into shards for WeightUpdate::put(), holding about 16 MiB at a time.
/// Its calls throw InvalidArgument for a stream that is malformed, cut short or too long.
class LOCKSTEP_API SafetensorsReader {
 public:
  /// Fills the start of the buffer and returns how much that was, or 0 at the end.
  using Read = std::function<size_t(std::span<std::byte>)>;

  /// Reads the header.
  explicit SafetensorsReader(Read read);
  ~SafetensorsReader();

  /// An empty shard of each tensor. Putting these checks all names and shapes and writes nothing.
  std::vector<NamedTensor> outline() const;
  /// The next shard, whose values last until the next call, or nothing at the end.
  std::optional<NamedTensor> next();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A trainer's end of one update, for the engines that call Engine::receive_weights() as the other
/// members of the group.
class LOCKSTEP_API WeightSender {
 public:
  explicit WeightSender(comm::Group& group) : group_(group) {}
  WeightSender(const WeightSender&) = delete;
  WeightSender& operator=(const WeightSender&) = delete;
  /// Abandons the update, unless it is over.
  ~WeightSender();

  void put(const NamedTensor& tensor);
  /// Throws InvalidArgument with the cause if an engine has refused the update.
  void commit();
  void abandon(const std::string& cause);

 private:
  comm::Group& group_;
  bool is_over_ = false;
};

}  // namespace lockstep
