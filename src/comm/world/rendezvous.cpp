#include "comm/world/rendezvous.h"

#include <list>
#include <numeric>

#include "base/env.h"
#include "base/error.h"
#include "base/os/log.h"
#include "base/wire.h"
#include "comm/control/handshake.h"
#include "comm/control/setup.h"
#include "comm/store/store_client.h"

namespace lockstep::comm {
namespace {

/// Rises with every change to what ranks send each other.
constexpr uint32_t kProtocolVersion = 3;
constexpr size_t kMaxStrangers = 256;
/// An old card may lead to a host that is gone, or to a port that now has another owner.
constexpr Seconds kPatienceWithLeader{3};
constexpr std::string_view kNoStore = "no store has answered there";

/// What a rank leaves in the store, so that higher ranks can connect to it.
struct Card {
  uint32_t version = kProtocolVersion;
  uint64_t token = 0;
  net::Address address;

  std::string socket_name() const { return fmt::format("lockstep-{:016x}", token); }
};

Card read_card(const std::string& bytes, int rank) {
  if (!bytes.starts_with(wire::encode(kProtocolVersion))) {
    fail<InvalidArgument>("rank {} runs another version of Lockstep", rank);
  }
  return wire::decode<Card>(bytes);
}

/// Each rank connects to all lower ranks, and then accepts all higher ones. Rank 0's card has a
/// fixed key, and its token is in the keys of the others. A rank goes on only once a living rank 0
/// has confirmed that token, so the ranks agree on the attempt whatever earlier ones have left in
/// the store.
///
/// The watcher keeps the job's deadline, and cancels every wait when it passes.
class Rendezvous {
 public:
  Rendezvous(const WorldOptions& options, Setup& setup, Meeting& meeting)
      : options_(options),
        setup_(setup),
        meeting_(meeting),
        secret_(options.secret),
        wait_(setup.channel()) {
    setup_.channel().set_hooks({.abort = [cancel = cancel_] { cancel->set(); }});
  }

  void run() {
    wait_.on(options_.rank == 0 ? 1 : 0);
    retry([&] { reach_store_and_leader(); });
    const bool is_last = options_.rank == options_.size - 1;
    if (!is_last) publish_card();
    for (int lower = 1; lower < options_.rank; ++lower) {
      wait_.on(lower);
      greet(lower, read_card(store_->get(key_of(lower)), lower));
    }
    for (int higher = options_.rank + 1; higher < options_.size; ++higher) {
      wait_.on(higher);
      while (!setup_.watcher()->has_met(higher)) admit_callers();
    }
    if (!is_last) store_->remove(key_of(options_.rank));
    point_out_weak_secret();
  }

  /// Why the last attempt to reach the store or rank 0 failed, unless a later one succeeded, or
  /// else why a caller was turned away.
  const std::string& obstacle() const { return obstacle_; }

 private:
  void retry(const std::function<void()>& attempt) {
    for (Backoff backoff;; backoff.pause(cancel_.get())) {
      try {
        attempt();
        obstacle_.clear();
        return;
      } catch (const CommError& error) {
        setup_.channel().throw_if_stopped();
        obstacle_ = error.what();
      }
    }
  }

  // The store may not be up yet, or it or rank 0's card may be left from an earlier job.
  void reach_store_and_leader() {
    if (options_.rank == 0 && options_.serve_store && !meeting_.server) serve_store();
    if (obstacle_.empty()) obstacle_ = kNoStore;
    store_.emplace(StoreClient::Options{{options_.host, options_.port},
                                        fmt::format("lockstep/{}/", options_.prefix),
                                        Seconds::max(),
                                        cancel_,
                                        secret_});
    if (obstacle_ == kNoStore) obstacle_.clear();
    if (!std::exchange(announced_, true)) store_->announce();
    meeting_.address = env("LOCKSTEP_HOST_IP").value_or(store_->local_host());
    if (options_.rank == 0) return;
    const Card leader = read_card(store_->get(key_of(0)), 0);
    greet(0, leader, Deadline::after(kPatienceWithLeader));
    job_ = leader.token;
  }

  void serve_store() {
    try {
      meeting_.server =
          std::make_unique<StoreServer>(options_.host, options_.port, options_.secret);
    } catch (const net::AddressTaken&) {
      return;
    } catch (const CommError& error) {
      fail<InvalidArgument>("cannot serve the store: {}", error.what());
    }
  }

  std::string key_of(int rank) const {
    return rank == 0 ? "leader" : fmt::format("{:016x}/{}", job_, rank);
  }

  void publish_card() {
    card_.token = random_token();
    if (options_.rank == 0) job_ = card_.token;
    listeners_[0] = net::listen_local(card_.socket_name());
    listeners_[1] = net::listen_tcp({meeting_.address, 0});
    card_.address = net::local_address(listeners_[1]);
    store_->set(key_of(options_.rank), wire::encode(card_));
  }

  // Reaching a rank's Unix socket is the test of whether memory can be shared with it.
  static Fd dial(int rank, const Card& card, const net::Limit& until) {
    if (Fd socket = net::connect_local(card.socket_name())) return socket;
    try {
      return net::connect_tcp(card.address, until);
    } catch (const CommError& error) {
      fail<CommError>("{}; if that is the wrong address for rank {}, set LOCKSTEP_HOST_IP there",
                      error.what(), rank);
    }
  }

  Handshake shake_hands(Handshake::Role role, Fd socket, const Card& card) const {
    Hello self = setup_.watcher()->self();
    self.token = card.token;
    return {role, std::move(socket), std::move(self), wire::encode(card), secret_};
  }

  /// `deadline` is for the rank's first sign of life.
  void greet(int rank, const Card& card, Deadline deadline = Deadline::never()) {
    using enum Handshake::State;
    const net::Limit at_first{deadline, cancel_.get()};
    Handshake call = shake_hands(Handshake::Role::kCaller, dial(rank, card, at_first), card);
    Handshake::State state = kUnderWay;
    while (state == kUnderWay) {
      if (!net::wait_for(call.socket(), POLLIN, call.was_challenged() ? limit() : at_first)) {
        fail<CommError>("rank {} does not answer at {}", rank, to_string(card.address));
      }
      state = call.advance();
    }
    if (state == kBroken) fail<CommError>("rank {} closed the connection", rank);
    if (state == kRefused) throw InvalidArgument(describe_refusal(options_.rank, rank));
    enrol(call.peer(), call.take_link());
  }

  void admit_callers() {
    std::vector<pollfd> fds;
    for (const Fd& listener : listeners_) fds.push_back({listener.get(), POLLIN, 0});
    for (const Handshake& caller : callers_) fds.push_back({caller.socket().get(), POLLIN, 0});
    net::wait_any(fds, limit());

    for (const Fd& listener : listeners_) {
      Fd socket = net::accept_from(listener);
      if (socket)
        callers_.push_back(shake_hands(Handshake::Role::kListener, std::move(socket), card_));
    }
    callers_.remove_if([&](Handshake& caller) { return settle(caller); });
    while (callers_.size() > kMaxStrangers) callers_.pop_front();
  }

  /// Returns whether the handshake is over. One that fails must not harm the job.
  bool settle(Handshake& caller) {
    const Handshake::State state = caller.advance();
    if (state == Handshake::State::kDone) enrol(caller.peer(), caller.take_link());
    if (state == Handshake::State::kRefused && obstacle_.empty()) {
      obstacle_ = describe_refusal(options_.rank, caller.peer().rank);
      log::warning("{}", obstacle_);
    }
    return state != Handshake::State::kUnderWay;
  }

  void point_out_weak_secret() const {
    const bool spans_hosts = std::ssize(setup_.watcher()->local_ranks()) < options_.size;
    if (options_.rank != 0 || !spans_hosts || secret_.guessable_source().empty()) return;
    log::info("the job's secret is {}, which others may guess; on a network that they share, {}",
              secret_.guessable_source(), kSecretRemedy);
  }

  void enrol(const Hello& hello, Link link) {
    if (hello.size != options_.size) {
      fail<InvalidArgument>(
          "the ranks disagree: rank {} was given a world size of {}, and rank {} one of {}",
          options_.rank, options_.size, hello.rank, hello.size);
    }
    if (hello.rank < 0 || hello.rank >= hello.size || setup_.watcher()->has_met(hello.rank)) {
      const auto cause = fmt::format("two processes were given the rank {}", hello.rank);
      link.send(Failure{cause});
      throw InvalidArgument(cause);
    }
    setup_.watcher()->add_peer(hello, std::move(link));
  }

  net::Limit limit() const { return {.cancel = cancel_.get()}; }

  const WorldOptions& options_;
  Setup& setup_;
  Meeting& meeting_;
  JobSecret secret_;
  Channel::Wait wait_;
  std::shared_ptr<net::Event> cancel_ = std::make_shared<net::Event>();
  std::optional<StoreClient> store_;
  bool announced_ = false;
  std::string obstacle_;
  uint64_t job_ = 0;
  Card card_;
  Fd listeners_[2];
  std::list<Handshake> callers_;
};

}  // namespace

Meeting rendezvous(const WorldOptions& options, const std::shared_ptr<Watcher>& watcher) {
  Meeting meeting;
  if (options.size == 1) return meeting;
  std::vector<int> everybody(options.size);
  std::iota(everybody.begin(), everybody.end(), 0);
  std::string obstacle;
  const auto steps = [&](Setup& setup) {
    Rendezvous rendezvous(options, setup, meeting);
    try {
      rendezvous.run();
    } catch (const std::exception& error) {
      obstacle = rendezvous.obstacle();
      if (dynamic_cast<const CommError*>(&error) != nullptr) {
        watcher->await_cause(setup.channel(), std::nullopt);
      }
      // While the listeners and the store are still there, so that the cause travels first.
      watcher->fail(error.what());
      throw;
    }
  };
  try {
    const std::string where = to_string(net::Address{options.host, options.port});
    Setup::run(watcher, std::move(everybody), "the job at " + where, steps);
  } catch (const CommError& error) {
    watcher->fail(error.what());
    if (obstacle.empty()) throw;
    fail<CommError>("{} ({})", error.what(), obstacle);
  }
  return meeting;
}

}  // namespace lockstep::comm
