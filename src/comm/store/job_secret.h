#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::comm {

/// The end of every message about a process that was turned away.
inline constexpr std::string_view kSecretRemedy =
    "set LOCKSTEP_JOB_SECRET to the same random text for all processes of the job";

/// What tells a job's processes from all others. It never travels: a process shows that it holds
/// the secret by signing a statement that contains a fresh challenge.
class JobSecret {
 public:
  /// No secret, which only the processes of one host can do without.
  JobSecret() = default;
  /// The first that there is of `given`, LOCKSTEP_JOB_SECRET and the launcher's name for the job.
  explicit JobSecret(std::string given);

  /// HMAC-SHA256.
  std::string sign(std::string_view statement) const;
  /// Never true without a secret.
  bool verify(std::string_view statement, std::string_view proof) const;

  /// Processes of one host may well come from different launchers, as a trainer and its engine do.
  /// So only a secret that somebody has chosen is asked of them.
  bool trusts_own_host() const { return !is_chosen_; }
  /// The launcher's variable that it came from, if others may know or guess its value.
  std::string_view guessable_source() const { return guessable_source_; }

 private:
  std::string key_;
  bool is_chosen_ = false;
  std::string_view guessable_source_;
};

uint64_t random_token();

}  // namespace lockstep::comm
