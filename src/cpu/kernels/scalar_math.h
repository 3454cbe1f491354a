#pragma once

/// Made of IEEE's basic operations only, since libm's last bit differs between hosts.
namespace lockstep::cpu {

/// For a finite x > 0.
double natural_log(double x);

struct CosineSine {
  double cosine = 1;
  double sine = 0;
};

/// Within 1e-12 for 0 <= x < 2^24.
CosineSine cosine_sine(double x);

}  // namespace lockstep::cpu
