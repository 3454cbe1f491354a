#pragma once

#include <array>
#include <optional>

namespace lockstep::sched {

/// Learns how a decoding step's time grows with its rows, as an elasticity for each octave of rows:
/// 0 where further rows are free, and 1 where the time is in proportion to them.
///
/// It compares each step only with the one before. So neither a context that grows nor a machine
/// that slows down looks like the cost of rows.
class StepCost {
 public:
  StepCost();

  void add_step(int rows, double seconds);
  /// For a step whose time says nothing about decoding, such as one with a prompt.
  void skip_step() { last_.reset(); }
  /// The relative growth of the time over that of the rows, for one more than `rows`.
  double elasticity(int rows) const { return octaves_[octave_of(rows)].mean; }
  /// The most that it may plausibly be, which is far more until such steps have been seen.
  double highest_elasticity(int rows) const;

 private:
  static constexpr int kOctaves = 12;

  struct Estimate {
    double mean = 0;
    double variance = 0;
  };

  struct Step {
    int rows = 0;
    double seconds = 0;
  };

  static int octave_of(int rows);
  static Estimate prior(int octave);
  void compare(Step one, Step other);

  std::array<Estimate, kOctaves> octaves_;
  std::optional<Step> last_;
};

}  // namespace lockstep::sched
