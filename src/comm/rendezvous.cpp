#include "comm/rendezvous.h"

#include <sys/random.h>

#include <list>
#include <numeric>

#include "base/env.h"
#include "base/error.h"
#include "base/log.h"
#include "base/wire.h"
#include "comm/setup.h"
#include "comm/store_client.h"

namespace lockstep::comm {
namespace {

/// Rises with every change to what ranks send each other.
constexpr uint32_t kProtocolVersion = 2;
constexpr size_t kMaxStrangers = 256;
constexpr std::string_view kNoStore = "no store has answered there";

/// What a rank leaves in the store, so that higher ranks can connect to it.
struct Card {
  uint32_t version = kProtocolVersion;
  uint64_t token = 0;
  net::Address address;

  std::string socket_name() const { return fmt::format("lockstep-{:016x}", token); }
};

void wire_fields(auto& archive, Card& card) {
  archive(card.version, card.token, card.address.host, card.address.port);
}

Card read_card(const std::string& bytes, int rank) {
  if (!bytes.starts_with(wire::encode(kProtocolVersion))) {
    fail<InvalidArgument>("rank {} runs another version of Lockstep", rank);
  }
  return wire::decode<Card>(bytes);
}

/// Each rank connects to all lower ranks, and then accepts all higher ones. Rank 0's card has a
/// fixed key, and its token is in the keys of the others, so no earlier job's cards are mistaken
/// for this one's.
///
/// There are no deadlines here: the watcher keeps them, and cancels every wait when one passes.
class Rendezvous {
 public:
  Rendezvous(const WorldOptions& options, Setup& setup, Meeting& meeting)
      : options_(options), setup_(setup), meeting_(meeting), wait_(setup.channel()) {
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
  }

  /// Why the last attempt to reach the store or rank 0 failed, unless a later one succeeded.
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
                                        cancel_});
    if (obstacle_ == kNoStore) obstacle_.clear();
    if (!std::exchange(announced_, true)) store_->announce();
    meeting_.address = env("LOCKSTEP_HOST_IP").value_or(store_->local_host());
    if (options_.rank == 0) return;
    const Card leader = read_card(store_->get(key_of(0)), 0);
    greet(0, leader);
    job_ = leader.token;
  }

  void serve_store() {
    try {
      meeting_.server = std::make_unique<StoreServer>(options_.host, options_.port);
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
  Link dial(int rank, const Card& card) const {
    if (Fd socket = net::connect_local(card.socket_name())) return Link(std::move(socket));
    try {
      return Link(net::connect_tcp(card.address, limit()));
    } catch (const CommError& error) {
      fail<CommError>("{}; if that is the wrong address for rank {}, set LOCKSTEP_HOST_IP there",
                      error.what(), rank);
    }
  }

  void greet(int rank, const Card& card) {
    Link link = dial(rank, card);
    introduce_self(link, card.token);
    std::optional<Hello> hello;
    while (!hello) {
      net::wait_for(link.socket(), POLLIN, limit());
      hello = read_hello(link, card.token);
      if (!link.socket()) fail<CommError>("rank {} closed the connection", rank);
    }
    enrol(*hello, std::move(link));
  }

  void admit_callers() {
    std::vector<pollfd> fds;
    for (const Fd& listener : listeners_) fds.push_back({listener.get(), POLLIN, 0});
    for (const Link& caller : callers_) fds.push_back({caller.socket().get(), POLLIN, 0});
    net::wait_any(fds, limit());

    for (const Fd& listener : listeners_) {
      if (Fd socket = net::accept_from(listener)) callers_.emplace_back(std::move(socket));
    }
    for (Link& caller : callers_) {
      const std::optional<Hello> hello = read_hello(caller, card_.token);
      if (!hello) continue;
      introduce_self(caller, card_.token);
      enrol(*hello, std::exchange(caller, {}));
    }
    callers_.remove_if([](const Link& caller) { return !caller.socket(); });
    while (callers_.size() > kMaxStrangers) callers_.pop_front();
  }

  /// Closes the link if the other end has, or turns out to be no member of this job.
  static std::optional<Hello> read_hello(Link& link, uint64_t token) {
    try {
      const std::optional<Control> message = link.receive();
      const Hello* hello = message ? std::get_if<Hello>(&*message) : nullptr;
      if (hello != nullptr && hello->token == token) return *hello;
      if (!message && !link.closed_by_peer()) return std::nullopt;
    } catch (const Error& error) {
      log::debug("dropped a stray connection: {}", error.what());
    }
    link = {};
    return std::nullopt;
  }

  void introduce_self(Link& link, uint64_t token) const {
    Hello hello = setup_.watcher()->self();
    hello.token = token;
    link.send(std::move(hello));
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
  Channel::Wait wait_;
  std::shared_ptr<net::Event> cancel_ = std::make_shared<net::Event>();
  std::optional<StoreClient> store_;
  bool announced_ = false;
  std::string obstacle_;
  uint64_t job_ = 0;
  Card card_;
  Fd listeners_[2];
  std::list<Link> callers_;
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

uint64_t random_token() {
  uint64_t token = 0;
  if (::getrandom(&token, sizeof token, 0) != sizeof token) fail_errno("cannot get random bytes");
  return token;
}

}  // namespace lockstep::comm
