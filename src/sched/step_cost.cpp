#include "sched/step_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace lockstep::sched {

StepCost::StepCost() {
  for (int octave = 0; octave < kOctaves; ++octave) octaves_[octave] = prior(octave);
}

int StepCost::octave_of(int rows) {
  const auto bits = static_cast<int>(std::bit_width(static_cast<unsigned>(rows)));
  return std::clamp(bits - 1, 0, kOctaves - 1);
}

StepCost::Estimate StepCost::prior(int octave) {
  // A CPU reads the weights in about the time in which it multiplies them by this many rows.
  constexpr double kFixedCostInRows = 12;
  constexpr double kDeviation = 0.25;
  const double rows = std::ldexp(std::numbers::sqrt2, octave);
  return {rows / (rows + kFixedCostInRows), kDeviation * kDeviation};
}

double StepCost::highest_elasticity(int rows) const {
  const Estimate& estimate = octaves_[octave_of(rows)];
  return std::min(estimate.mean + std::sqrt(estimate.variance), 1.0);
}

void StepCost::add_step(int rows, double seconds) {
  if (rows <= 0 || seconds <= 0) return skip_step();
  // Too high an estimate would stop the very drafts that could correct it, so it fades.
  constexpr double kFading = 1.0 / 1024;
  Estimate& own = octaves_[octave_of(rows)];
  const Estimate first = prior(octave_of(rows));
  own.mean += kFading * (first.mean - own.mean);
  own.variance += 2 * kFading * (first.variance - own.variance);

  const Step step{rows, seconds};
  if (last_ && last_->rows != rows) compare(*last_, step);
  last_ = step;
}

// A Kalman filter without covariances. The logarithm of the ratio of the times is the sum of each
// octave's elasticity times its part of the way.
void StepCost::compare(Step one, Step other) {
  constexpr double kNoise = 0.1;
  constexpr double kLeastElasticity = 0.02;
  std::array<double, kOctaves> ways{};
  double surprise = std::log(other.seconds / one.seconds);
  double variance = kNoise * kNoise;
  const double from = std::log2(one.rows);
  const double to = std::log2(other.rows);
  for (int octave = 0; octave < kOctaves; ++octave) {
    const auto within = [&](double place) { return std::clamp(place - octave, 0.0, 1.0); };
    ways[octave] = (within(to) - within(from)) * std::numbers::ln2;
    surprise -= ways[octave] * octaves_[octave].mean;
    variance += ways[octave] * ways[octave] * octaves_[octave].variance;
  }
  // A step in which another process had the core counts as no more than a slow one.
  const double most = 2 * std::sqrt(variance);
  surprise = std::clamp(surprise, -most, most);
  for (int octave = 0; octave < kOctaves; ++octave) {
    Estimate& estimate = octaves_[octave];
    const double gain = estimate.variance * ways[octave] / variance;
    estimate.mean = std::clamp(estimate.mean + gain * surprise, kLeastElasticity, 1.0);
    estimate.variance *= 1 - gain * ways[octave];
  }
}

}  // namespace lockstep::sched
