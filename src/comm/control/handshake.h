#pragma once

#include <optional>
#include <string>

#include "comm/control/link.h"
#include "comm/store/job_secret.h"

namespace lockstep::comm {

/// One end of the opening of a control link. Both ends send a Challenge. The caller answers with
/// its Hello, and the listener with its own if the caller's proof holds. It never blocks.
class Handshake {
 public:
  enum class Role : uint8_t { kCaller, kListener };
  enum class State {
    kUnderWay,
    kDone,
    kBroken,   ///< The other end has closed, or was looking for something else.
    kRefused,  ///< The two have no secret in common.
  };

  /// `card` is the listener's, as this end knows it. The proofs cover it, so nobody can step
  /// between two ranks by putting a card with another address into the store.
  Handshake(Role role, Fd socket, Hello self, std::string card, const JobSecret& secret);

  /// Reads and answers what has arrived.
  State advance();

  const Fd& socket() const { return link_.socket(); }
  /// Until then a caller may hang up without having been taken for a rank.
  bool was_challenged() const { return their_challenge_.has_value(); }

  /// These two are for a handshake that is done.
  const Hello& peer() const { return peer_; }
  Link take_link() { return std::move(link_); }

 private:
  State hear(Message message);
  bool trusts(const Hello& hello) const;
  void introduce_self();
  std::string statement_of(Role speaker, int rank) const;

  Role role_;
  Link link_;
  Hello self_;
  std::string card_;
  const JobSecret& secret_;
  std::string own_challenge_;
  std::optional<std::string> their_challenge_;
  Hello peer_;
};

/// Why a handshake between these ranks was refused, and what to do.
std::string describe_refusal(int rank, int other);

}  // namespace lockstep::comm
