#pragma once

#include <functional>
#include <future>
#include <list>
#include <random>

#include "base/json/json.h"
#include "base/range.h"
#include "lockstep/adapters.h"

namespace lockstep {

using Tensors = std::vector<NamedTensor>;

class RandomTensors {
 public:
  explicit RandomTensors(uint32_t seed) : random_(seed) {}

  // Piece `index` of `count` of each tensor, cut along the last axis, unlike any engine's share.
  Tensors shards(int index, int count) const {
    Tensors result = tensors;
    for (auto& [name, values, shard] : result) {
      const int axis = values.ndim() - 1;
      const Range own = even_share(values.shape[axis], count, index);
      shard = {values.shape, Shape::filled(values.ndim(), 0)};
      shard->offset[axis] = own.begin;
      values = values.narrow(axis, own.begin, own.size());
    }
    return result;
  }

  Tensors tensors;

 protected:
  void add(const std::string& name, const Shape& shape) {
    std::vector<float>& values = values_.emplace_back(shape.numel());
    for (float& value : values) value = std::normal_distribution<float>(0, 0.3F)(random_);
    tensors.push_back(
        {name + ".weight", TensorView::contiguous(values.data(), Dtype::kF32, shape)});
  }

 private:
  std::mt19937 random_;
  std::list<std::vector<float>> values_;
};

// All of the fixture's tensors, with random values.
class StateDict : public RandomTensors {
 public:
  explicit StateDict(uint32_t seed) : RandomTensors(seed) {
    add("model.embed_tokens", {101, 70});
    add("lm_head", {101, 70});
    add("model.norm", {70});
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      for (const char* name : {"input_layernorm", "post_attention_layernorm"})
        add(layer + name, {70});
      for (const char* name : {"self_attn.q_norm", "self_attn.k_norm"}) add(layer + name, {10});
      for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) add(layer + name, {10, 70});
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(layer + name, {99, 70});
      add(layer + "self_attn.q_proj", {30, 70});
      add(layer + "self_attn.o_proj", {70, 30});
      add(layer + "mlp.down_proj", {70, 99});
    }
  }
};

// For the fixture's model, with the names of a PEFT model's state dict.
class Lora : public RandomTensors {
 public:
  Lora(uint32_t seed, int rank)
      : RandomTensors(seed),
        config(Json::Object{{"r", rank},
                            {"lora_alpha", 2},
                            {"target_modules", Json::Array{"lm_head", "k_proj", "down_proj"}}}) {
    add_module("lm_head", 101, 70, rank);
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      add_module(layer + "self_attn.k_proj", 10, 70, rank);
      add_module(layer + "mlp.down_proj", 70, 99, rank);
    }
  }

  AdapterTensors whole() const { return with(tensors); }
  AdapterTensors with(const Tensors& others) const { return {config.dump(), others}; }

  AdapterTensors with(std::string_view field, Json value) const {
    Json changed = config;
    changed.set(field, std::move(value));
    return {changed.dump(), tensors};
  }

  Json config;

 private:
  void add_module(const std::string& name, int outputs, int inputs, int rank) {
    add("base_model.model." + name + ".lora_A.default", {rank, inputs});
    add("base_model.model." + name + ".lora_B.default", {outputs, rank});
  }
};

// Runs `count` copies of a function at once, as the processes of a trainer would.
inline void on_threads(int count, const std::function<void(int)>& body) {
  std::list<std::future<void>> threads;
  for (int index = 0; index < count; ++index)
    threads.push_back(std::async(std::launch::async, body, index));
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace lockstep
