#include "comm/store/job_secret.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include "base/env.h"
#include "base/error.h"
#include "lockstep/comm/store.h"

namespace lockstep::comm {
namespace {

struct LaunchersName {
  const char* variable;
  bool is_random;
};

/// Each is equal on all hosts of a job. The innermost launcher comes first.
constexpr LaunchersName kLaunchersNames[] = {
    {"TORCHELASTIC_RUN_ID", false},
    {"OMPI_MCA_orte_precondition_transports", true},
    {"SLURM_JOB_ID", false},
    {"PMIX_NAMESPACE", false},
};

}  // namespace

JobSecret::JobSecret(std::string given)
    : key_(given.empty() ? env("LOCKSTEP_JOB_SECRET").value_or("") : std::move(given)),
      is_chosen_(!key_.empty()) {
  for (const auto& [variable, is_random] : kLaunchersNames) {
    if (!key_.empty()) break;
    key_ = env(variable).value_or("");
    if (!key_.empty() && !is_random) guessable_source_ = variable;
  }
}

std::string JobSecret::sign(std::string_view statement) const {
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned length = 0;
  if (key_.empty()) return {};
  if (::HMAC(::EVP_sha256(), key_.data(), static_cast<int>(key_.size()),
             reinterpret_cast<const unsigned char*>(statement.data()), statement.size(), digest,
             &length) == nullptr) {
    fail("OpenSSL cannot compute an HMAC");
  }
  return {digest, digest + length};
}

bool JobSecret::verify(std::string_view statement, std::string_view proof) const {
  const std::string expected = sign(statement);
  return !expected.empty() && proof.size() == expected.size() &&
         ::CRYPTO_memcmp(proof.data(), expected.data(), expected.size()) == 0;
}

uint64_t random_token() {
  uint64_t token = 0;
  if (::getrandom(&token, sizeof token, 0) != sizeof token) fail_errno("cannot get random bytes");
  return token;
}

std::string random_secret() {
  return fmt::format("{:016x}{:016x}", random_token(), random_token());
}

}  // namespace lockstep::comm
