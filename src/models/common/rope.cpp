// The arithmetic is float32 in transformers' order: the position multiplies a frequency's error.

#include "models/common/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace lockstep::models {
namespace {

std::vector<float> periods_of(double theta, int head_dim) {
  std::vector<float> periods;
  for (int i = 0; i < head_dim; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(head_dim);
    // Rounding from double hides the last bit in which libms differ.
    periods.push_back(static_cast<float>(std::pow(theta, double{exponent})));
  }
  return periods;
}

// One beside the rope's parameters overrides theirs, as in transformers.
double read_original_context(const Config& config, const Config& rope, int max_positions) {
  constexpr const char* kKey = "original_max_position_embeddings";
  const double context = config.unrecorded().positive(kKey, rope.positive(kKey, max_positions));
  rope.record(kKey, context);
  return context;
}

// The older key counts unless it is empty.
Config find_parameters(const Config& config) {
  constexpr const char* kName = "rope_parameters";
  Config older = config.optional_section("rope_scaling", kName);
  if (older.is_empty()) return config.optional_section(kName, kName);
  // transformers would drop that theta in silence, and take its default.
  if (config.has(kName) && !older.has("rope_theta") && !config.has("rope_theta"))
    fail<InvalidArgument>("rope_scaling hides rope_parameters and its rope_theta; merge the two");
  return older;
}

// Slows the long wavelengths, keeps the short ones, and blends those in between.
void scale_as_llama3(const Config& rope, float context, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.positive("factor"));
  const auto low = static_cast<float>(rope.positive("low_freq_factor"));
  const auto high = static_cast<float>(rope.positive("high_freq_factor"));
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

// Slows the pairs that turn few times in the original context, and keeps those that turn often.
Rope scale_as_yarn(const Config& yarn, double theta, std::span<const float> periods, double context,
                   int max_positions) {
  const double factor = yarn.positive("factor", max_positions / context);
  const auto pairs = static_cast<double>(periods.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(context / (times * 2 * std::numbers::pi)) / std::log(theta);
  };
  double low = pair_that_turns(yarn.positive("beta_fast", 32));
  double high = pair_that_turns(yarn.positive("beta_slow", 1));
  if (yarn.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  const auto span = static_cast<float>(low == high ? 0.001 : high - low);

  Rope rope{.positions = context * factor};
  for (const float period : periods) {
    const auto pair = static_cast<float>(rope.angles.frequencies.size());
    const float kept = 1 - std::clamp((pair - static_cast<float>(low)) / span, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * period);
    rope.angles.frequencies.push_back(slowed * (1 - kept) + 1 / period * kept);
  }

  const auto magnitude = [&](double weight) {
    return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
  };
  const double rotated = yarn.non_negative("mscale", 0);
  const double all = yarn.non_negative("mscale_all_dim", 0);
  rope.all_dim_scale = magnitude(all);
  const double scale = rotated > 0 && all > 0 ? magnitude(rotated) / magnitude(all) : magnitude(1);
  rope.angles.scale = static_cast<float>(yarn.positive("attention_factor", scale));
  return rope;
}

}  // namespace

Rope read_rope(const Config& config, int head_dim, int max_positions) {
  if (head_dim == 0 || head_dim % 2 != 0) {
    fail<InvalidArgument>("head_dim is {}, but rotary positions turn pairs of elements", head_dim);
  }
  const Config rope = find_parameters(config);
  const Config beside = config.unrecorded();
  if (rope.positive("partial_rotary_factor", beside.positive("partial_rotary_factor", 1)) != 1) {
    fail<InvalidArgument>("partial_rotary_factor is not supported");
  }

  const double theta = rope.positive("rope_theta", beside.positive("rope_theta", 10000));
  const std::vector<float> periods = periods_of(theta, head_dim);
  const std::string type = rope.text("rope_type", rope.unrecorded().text("type", "default"));
  const auto context = [&] { return read_original_context(config, rope, max_positions); };
  if (type == "yarn") return scale_as_yarn(rope, theta, periods, context(), max_positions);

  Rope result{{periods}};
  std::vector<float>& frequencies = result.angles.frequencies;
  for (float& value : frequencies) value = 1 / value;
  if (type == "llama3") {
    scale_as_llama3(rope, static_cast<float>(context()), frequencies);
  } else if (type == "linear") {
    const double factor = rope.positive("factor");
    for (float& frequency : frequencies) frequency /= static_cast<float>(factor);
    result.most_positions = factor * max_positions;
  } else if (type != "default") {
    fail<InvalidArgument>("the rope type {} is not supported; default, linear, llama3 and yarn are",
                          type);
  }
  return result;
}

}  // namespace lockstep::models
