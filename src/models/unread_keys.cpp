// A test checks that we know every key that transformers looks up to compute these families'
// logits. So one that is in none of these lists means nothing to transformers either.

#include "models/unread_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"

namespace lockstep::models {
namespace {

// Separated by spaces. A star stands for any ending.
constexpr std::string_view kHarmless =
    // Where the file comes from, and how other programs run the model.
    "_* architectures attn_implementation auto_map base_model_* chunk_size_feed_forward dtype "
    "ep_size experts_implementation finetuning_task is_llama_config model_type name_or_path "
    "output_attentions output_hidden_states output_past output_router_logits output_scores "
    "pretraining_tp pruned_heads return_dict* task_specific_params tf_legacy_loss "
    "tokenizer_class torch_dtype torchscript transformers.js_config transformers_version unsloth_* "
    "use_bfloat16 use_cache cache_implementation mamba_ssm_dtype "
    // Training, and heads for other tasks.
    "attention_dropout aux_loss_alpha gradient_checkpointing id2label initializer_range label2id "
    "embd_pdrop init_method resid_pdrop router_jitter_noise neftune_noise_alpha num_labels "
    "problem_type router_aux_loss_coef seq_aux "
    // Parts that these families lack.
    "add_cross_attention cross_attention_hidden_size is_decoder is_encoder_decoder mlp_layer_types "
    "mtp_layer_types perceiver_config qk_layer_norms tie_encoder_decoder use_base_siglip "
    "use_resampler vision_aspect_ratio vision_feature_* mamba_* time_step_* normalization_function "
    // The parts of a larger model that text does not go through. Its three kinds of position are
    // equal.
    "boi_token_* eoi_token_* image_token_index mm_tokens_per_image mrope_interleaved mrope_section "
    "mtp_num_hidden_layers mtp_use_dedicated_embeddings "
    "video_token_id vision_config vision_end_token_id "
    "vision_start_token_id "
    // What the tokenizer, the image processor or the checkpoint's reader sees to.
    "bos_token_id decoder_start_token_id eos_token_id image_token_id max_image_size pad_token_id "
    "sep_token_id size transformers_weights "
    // Sampling, as older versions of transformers saved it here.
    "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping "
    "encoder_no_repeat_ngram_size exponential_decay_length_penalty forced_* length_penalty "
    "max_length min_length no_repeat_ngram_size num_beam* num_return_sequences prefix "
    "remove_invalid_values repetition_penalty suppress_tokens temperature top_k top_p typical_p "
    // Copies of other keys, and keys that only other values of those would bring into play.
    "experts_per_token full_attn_mod initial_context_length interpolate_factor num_experts_per_tok "
    "sliding_window_size "
    "head_dim max_window_layers n_group num_experts num_heads num_local_experts "
    "original_max_position_embeddings pixel_shuffle_factor qk_head_dim rope_interleaved "
    "rope_parameters rope_scaling tie_word_embeddings topk_group use_sliding_window vocab_size";

bool is_harmless(std::string_view key) {
  for (std::string_view rest = kHarmless; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (word.ends_with('*') ? key.starts_with(word.substr(0, word.size() - 1)) : key == word)
      return true;
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
  }
  return false;
}

// For the keys that transformers honours in every family and we in none: whether the value asks for
// what we do anyway.
std::optional<bool> is_neutral(const Config::UnreadKey& unread, int max_positions) {
  const std::string& key = unread.key;
  const Json& value = unread.section[key];
  if (key == "is_causal") return value == Json(true);
  if (key == "layer_types") {
    return value.is_array() && std::ranges::all_of(value.as_array(), [](const Json& type) {
             return type == Json("full_attention");
           });
  }
  if (key == "sliding_window" && unread.section["use_sliding_window"] == Json(false)) return true;
  if (key == "sliding_window" || key == "attention_chunk_size")
    return value.is_number() && value.as_double() >= max_positions;
  if (key == "mlp_only_layers" && value == Json(Json::Array())) return true;
  if (key == "number_of_conv_states") return value == Json(1);
  if (key == "num_kv_shared_layers") return value == Json(0);
  if (key == "per_layer_config" || key == "kv_sharing_modes" || key == "fusion_config")
    return value == Json(Json::Object());
  // transformers would take its masks and caches from such a section.
  if (key == "text_config" || key == "decoder" || key == "generator") return false;
  // Rope parameters for each type of layer.
  if (unread.prefix.ends_with("rope_parameters.") && value.is_object()) return false;
  return std::nullopt;
}

}  // namespace

std::vector<std::string> check_unread_keys(const Config& config, int max_positions) {
  std::vector<std::string> unknown;
  for (const Config::UnreadKey& unread : config.unread_keys()) {
    const std::optional<bool> neutral = is_neutral(unread, max_positions);
    if (neutral && !*neutral) {
      fail<InvalidArgument>("{}{} is {}, which is not supported", unread.prefix, unread.key,
                            unread.section[unread.key].excerpt());
    }
    if (!neutral && !is_harmless(unread.key)) unknown.push_back(unread.prefix + unread.key);
  }
  if (!unknown.empty() && config.has("auto_map")) {
    fail<InvalidArgument>(
        "the model has code of its own (auto_map), which is not run, and keys that only that code "
        "may know: {}. Remove them if they change nothing",
        fmt::join(unknown, ", "));
  }
  return unknown;
}

}  // namespace lockstep::models
