#include "base/error.h"
#include "layers/vision.h"
#include "models/families/family.h"

namespace lockstep::models {
namespace {

constexpr int kMaxTileSize = 4096;
constexpr int kMaxPatches = 1 << 16;

struct EncoderConfig : VisionSpec {
  int layers = 0;
  int heads = 0;
  int mlp_width = 0;
  float norm_epsilon = 0;
  int text_hidden = 0;
};

class EncoderLayer {
 public:
  EncoderLayer(layers::Context& context, const std::string& name, const EncoderConfig& c)
      : attention_norm_(context, name + ".layer_norm1", c.hidden, c.norm_epsilon),
        attention_(context, name + ".self_attn", c.hidden, c.heads),
        mlp_norm_(context, name + ".layer_norm2", c.hidden, c.norm_epsilon),
        mlp_(context, name + ".mlp", c.hidden, c.mlp_width) {}

  Value record(Recorder& r, Value x) const {
    x = r.record(op::Add{}, {x, attention_.record(r, attention_norm_.record(r, x))});
    return r.record(op::Add{}, {x, mlp_.record(r, mlp_norm_.record(r, x))});
  }

 private:
  layers::LayerNorm attention_norm_;
  layers::FullAttention attention_;
  layers::LayerNorm mlp_norm_;
  layers::GeluMlp mlp_;
};

class Encoder : public VisionEncoder {
 public:
  Encoder(layers::Context& context, const EncoderConfig& c)
      : embedding_(context, "model.vision_model.embeddings",
                   {c.hidden, VisionSpec::kChannels, c.patch_size, c.patches()}),
        norm_(context, "model.vision_model.post_layernorm", c.hidden, c.norm_epsilon),
        connector_(context, "model.connector.modality_projection.proj", c.merged_width(),
                   context.split(c.text_hidden), false) {
    for (int i = 0; i < c.layers; ++i)
      layers_.emplace_back(context, fmt::format("model.vision_model.encoder.layers.{}", i), c);
  }

  Value record_patches(Recorder& r, Value pixels) const override {
    Value x = embedding_.record(r, pixels);
    for (const EncoderLayer& layer : layers_) x = layer.record(r, x);
    return norm_.record_in_float32(r, x);
  }

  Value record_tokens(Recorder& r, Value merged) const override {
    return connector_.record(r, r.record(op::Cast{}, {merged}));
  }

 private:
  layers::PatchEmbedding embedding_;
  std::vector<EncoderLayer> layers_;
  layers::LayerNorm norm_;
  layers::Linear connector_;
};

void check_encoder(const Config& vision, const EncoderConfig& c) {
  if (const std::string name = vision.text("hidden_act", "gelu_pytorch_tanh");
      name != "gelu_pytorch_tanh") {
    fail<InvalidArgument>("the encoder's activation {} is not supported; gelu_pytorch_tanh is",
                          name);
  }
  if (vision.size("num_channels", VisionSpec::kChannels) != VisionSpec::kChannels)
    fail<InvalidArgument>("num_channels must be {}", VisionSpec::kChannels);
  if (c.hidden % c.heads != 0) {
    fail<InvalidArgument>("the encoder's hidden_size ({}) is no multiple of its {} heads", c.hidden,
                          c.heads);
  }
  if (c.side() == 0 || c.side() % c.merge != 0 || c.patches() > kMaxPatches) {
    fail<InvalidArgument>(
        "a tile has {0} x {0} patches; that must be a multiple of scale_factor ({1}), and {2} in "
        "all at most",
        c.side(), c.merge, kMaxPatches);
  }
}

EncoderConfig read_encoder(const Config& config, int text_hidden) {
  const Config vision = config.section("vision_config");
  const EncoderConfig c{{.tile_size = vision.size("image_size", 224, kMaxTileSize),
                         .patch_size = vision.size("patch_size", 32),
                         .hidden = vision.size("hidden_size", 1152),
                         .merge = config.size("scale_factor", 2)},
                        vision.size("num_hidden_layers", 12, Config::kMaxLayers),
                        vision.size("num_attention_heads", 16),
                        vision.size("intermediate_size", 3072),
                        static_cast<float>(vision.positive("layer_norm_eps", 1e-6)),
                        text_hidden};
  check_encoder(vision, c);
  return c;
}

// A SigLIP encoder, a connector, and Llama.
ModelSpec read_idefics3(const Config& config) {
  const Config text = config.section("text_config");
  if (const std::string type = text.text("model_type", "llama"); type != "llama")
    fail<InvalidArgument>("the text model {} is not supported; llama is", type);
  LlamaConfig llama = read_llama_config(text);
  llama.prefix = "model.text_model";
  llama.tied = config.flag("tie_word_embeddings", false);
  text.record("tie_word_embeddings", llama.tied);
  llama.takes_images = true;

  const EncoderConfig encoder = read_encoder(config, llama.hidden);
  ModelSpec spec = make_spec(llama);
  spec.vision = encoder;
  spec.build_encoder = [encoder](layers::Context& context) {
    return std::make_unique<Encoder>(context, encoder);
  };
  return spec;
}

}  // namespace

Family idefics3_family() {
  return {.architecture = "Idefics3ForConditionalGeneration",
          .model_type = "idefics3",
          .read = read_idefics3,
          .names = {.embeddings = {"model.text_model.embed_tokens.weight"}}};
}

Family smolvlm_family() {
  Family smolvlm = idefics3_family();
  smolvlm.architecture = "SmolVLMForConditionalGeneration";
  smolvlm.model_type = "smolvlm";
  return smolvlm;
}

}  // namespace lockstep::models
