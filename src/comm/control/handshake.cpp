#include "comm/control/handshake.h"

#include "base/os/log.h"
#include "base/os/socket.h"
#include "base/wire.h"
#include "lockstep/comm/store.h"

namespace lockstep::comm {
namespace {

/// All the memory that a stranger can tie up.
constexpr size_t kMaxGreetingBytes = 1024;

}  // namespace

Handshake::Handshake(Role role, Fd socket, Hello self, std::string card, const JobSecret& secret)
    : role_(role),
      link_(std::move(socket)),
      self_(std::move(self)),
      card_(std::move(card)),
      secret_(secret),
      own_challenge_(random_secret()) {
  link_.send(Challenge{own_challenge_});
}

Handshake::State Handshake::advance() {
  try {
    while (std::optional<Message> message = link_.receive(kMaxGreetingBytes)) {
      if (const State state = hear(std::move(*message)); state != State::kUnderWay) return state;
    }
    return link_.closed_by_peer() ? State::kBroken : State::kUnderWay;
  } catch (const Error& error) {
    log::debug("dropped a stray connection: {}", error.what());
    return State::kBroken;
  }
}

Handshake::State Handshake::hear(Message message) {
  if (!their_challenge_) {
    auto* challenge = std::get_if<Challenge>(&message);
    if (challenge == nullptr) return State::kBroken;
    their_challenge_ = std::move(challenge->nonce);
    if (role_ == Role::kCaller) introduce_self();
    return State::kUnderWay;
  }
  if (role_ == Role::kCaller && std::holds_alternative<Failure>(message)) return State::kRefused;
  auto* hello = std::get_if<Hello>(&message);
  if (hello == nullptr || hello->token != self_.token) return State::kBroken;
  peer_ = std::move(*hello);
  if (!trusts(peer_)) {
    link_.send(Failure{describe_refusal(self_.rank, peer_.rank)});
    return State::kRefused;
  }
  if (role_ == Role::kListener) introduce_self();
  return State::kDone;
}

bool Handshake::trusts(const Hello& hello) const {
  if (secret_.trusts_own_host() && net::is_own_user(socket())) return true;
  const Role theirs = role_ == Role::kCaller ? Role::kListener : Role::kCaller;
  return secret_.verify(statement_of(theirs, hello.rank), hello.proof);
}

void Handshake::introduce_self() {
  self_.proof = secret_.sign(statement_of(role_, self_.rank));
  link_.send(self_);
}

std::string Handshake::statement_of(Role speaker, int rank) const {
  const bool is_own = speaker == role_;
  wire::Writer writer;
  writer(std::string("link"), speaker, rank, card_, net::is_local(socket()),
         is_own ? own_challenge_ : *their_challenge_, is_own ? *their_challenge_ : own_challenge_);
  return writer.take();
}

std::string describe_refusal(int rank, int other) {
  return fmt::format("rank {} and a process that claims to be rank {} have no secret in common; {}",
                     rank, other, kSecretRemedy);
}

}  // namespace lockstep::comm
