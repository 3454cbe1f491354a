// The arithmetic is float32 in transformers' order: the position multiplies a frequency's error.

#include "models/rope.h"

#include <cmath>
#include <numbers>

#include "base/error.h"

namespace lockstep::models {
namespace {

std::vector<float> unscaled_frequencies(double theta, int head_dim) {
  std::vector<float> frequencies;
  for (int i = 0; i < head_dim; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(head_dim);
    // Rounding from double hides the last bit in which libms differ.
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, double{exponent})));
  }
  return frequencies;
}

// Slows the long wavelengths, keeps the short ones, and blends those in between.
void scale_as_llama3(const Config& rope, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.positive("factor"));
  const auto low = static_cast<float>(rope.positive("low_freq_factor"));
  const auto high = static_cast<float>(rope.positive("high_freq_factor"));
  const auto context = static_cast<float>(rope.positive("original_max_position_embeddings"));
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * (2 * std::numbers::pi_v<float>);
    const float turns = 1 / wavelength * context;
    if (turns <= low) {
      frequency /= factor;
    } else if (turns < high) {
      const float kept = (turns - low) / (high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

}  // namespace

std::vector<float> read_rope_frequencies(const Config& config, int head_dim) {
  static const Json kEmpty = Json::Object();
  const char* key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Config rope = config.has(key) ? config.section(key) : Config(kEmpty);
  if (rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1)) != 1) {
    fail<InvalidArgument>("partial_rotary_factor is not supported");
  }

  const double theta = rope.positive("rope_theta", config.positive("rope_theta", 10000));
  std::vector<float> frequencies = unscaled_frequencies(theta, head_dim);
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type == "llama3") {
    scale_as_llama3(rope, frequencies);
  } else if (type == "linear") {
    for (float& frequency : frequencies) frequency /= static_cast<float>(rope.positive("factor"));
  } else if (type != "default") {
    fail<InvalidArgument>("the rope type {} is not supported; default, linear and llama3 are",
                          type);
  }
  return frequencies;
}

}  // namespace lockstep::models
