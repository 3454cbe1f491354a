// The arithmetic is float32 in transformers' order: the position multiplies a frequency's error.

#include "models/common/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace lockstep::models {
namespace {

constexpr const char* kName = "rope_parameters";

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
double read_original_context(const Config& config, const Config& rope, int max_positions,
                             const RopeDefaults& defaults) {
  constexpr const char* kKey = "original_max_position_embeddings";
  const double inside = rope.positive(kKey, max_positions);
  const double context = config.unrecorded().positive(
      kKey, defaults.long_rope_context ? *defaults.long_rope_context : inside);
  rope.record(kKey, context);
  return context;
}

// The older key counts unless it is empty.
Config find_parameters(const Config& config) {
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

// transformers chooses between two lists of factors by each sequence's length, and computes it all
// again once it outgrows the original context. A token's bits must not depend on what follows it,
// so max_model_len chooses here. By default that is the original context.
Rope scale_as_long_rope(const Config& rope, std::span<const float> periods, double context,
                        int max_positions) {
  const double factor = rope.positive("factor", max_positions / context);
  const double usual = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(context)) : 1;
  const auto scale = static_cast<float>(rope.positive("attention_factor", usual));
  const auto angles = [&](const char* key) {
    const std::vector<double> factors = rope.numbers(key);
    if (factors.size() != periods.size() || std::ranges::min(factors) <= 0)
      fail<InvalidArgument>("{} must have {} positive numbers, one for each pair", key,
                            periods.size());
    op::RotaryAngles result{.scale = scale};
    for (size_t i = 0; i < factors.size(); ++i)
      result.frequencies.push_back(1 / (static_cast<float>(factors[i]) * periods[i]));
    return result;
  };
  return {
      .angles = angles("short_factor"), .positions = context, .long_angles = angles("long_factor")};
}

int read_rotated(const Config& config, const Config& rope, int head_dim,
                 const RopeDefaults& defaults) {
  constexpr const char* kKey = "partial_rotary_factor";
  const double share =
      rope.positive(kKey, config.unrecorded().positive(kKey, defaults.share.value_or(1)));
  if (share > 1 || (share < 1 && !defaults.share))
    fail<InvalidArgument>("{} is {}, which is not supported in this architecture", kKey, share);
  const auto rotated = static_cast<int>(head_dim * share);
  if (rotated == 0 || rotated % 2 != 0) {
    fail<InvalidArgument>("head_dim{} is {}, but rotary positions turn pairs of elements",
                          share < 1 ? " x partial_rotary_factor" : "", rotated);
  }
  return rotated;
}

// `defaults.theta` is for `rope` alone; the caller has looked for a key beside it.
Rope read_parameters(const Config& config, const Config& rope, int head_dim, int max_positions,
                     const RopeDefaults& defaults) {
  const int rotated = read_rotated(config, rope, head_dim, defaults);
  const double theta = rope.positive("rope_theta", defaults.theta);
  const std::vector<float> periods = periods_of(theta, rotated);
  const std::string type = rope.text("rope_type", rope.unrecorded().text("type", "default"));
  const auto context = [&] { return read_original_context(config, rope, max_positions, defaults); };
  if (type == "longrope" || (defaults.long_rope_context && (type == "su" || type == "yarn")))
    return scale_as_long_rope(rope, periods, context(), max_positions);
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
    fail<InvalidArgument>(
        "the rope type {} is not supported; default, linear, llama3, longrope and yarn are", type);
  }
  return result;
}

}  // namespace

Rope read_rope(const Config& config, int head_dim, int max_positions,
               const RopeDefaults& defaults) {
  const Config given = find_parameters(config);
  const bool is_silent = defaults.parameters != nullptr && given.is_empty() && !config.has(kName);
  const Config rope = is_silent ? config.default_section(*defaults.parameters, kName) : given;
  RopeDefaults own = defaults;
  own.theta = config.unrecorded().positive("rope_theta", defaults.theta);
  return read_parameters(config, rope, head_dim, max_positions, own);
}

RopePair read_rope_pair(const Config& config, int head_dim, int max_positions, double full_theta,
                        double sliding_theta) {
  const Config both = config.optional_section(kName, kName);
  const Config older = config.optional_section("rope_scaling", "rope_parameters.full_attention");
  if (!older.is_empty() && !both.is_empty())
    fail<InvalidArgument>("both rope_scaling and rope_parameters are given; merge the two");
  for (const char* key : {"rope_type", "type", "rope_theta"}) {
    if (!both.has(key)) continue;
    fail<InvalidArgument>(
        "rope_parameters has a {}, which may be meant for all layers or only the full ones; move "
        "its keys into an object for full_attention and one for sliding_attention",
        key);
  }
  const auto read = [&](const Config& rope, double theta) {
    return read_parameters(config, rope, head_dim, max_positions, {.theta = theta});
  };
  const auto of_type = [&](const char* type) { return both.optional_section(type, type); };
  return {read(older.is_empty() ? of_type("full_attention") : older,
               config.unrecorded().positive("rope_theta", full_theta)),
          read(of_type("sliding_attention"), sliding_theta)};
}

}  // namespace lockstep::models
