// Whoever lacks the job's secret, or merely strays in, gets nowhere and does no harm.

#include <sys/socket.h>

#include <filesystem>

#include "base/os/plugins.h"
#include "base/os/socket.h"
#include "base/wire.h"
#include "comm/control/handshake.h"
#include "comm/store/store_table.h"
#include "job.h"

namespace lockstep::comm {
namespace {

using store_protocol::Verb;

template <typename... Fields>
std::string encoded(const Fields&... fields) {
  return (wire::encode(fields) + ...);
}

TEST(Secret, SignsAsRfc4231Says) {
  std::string hex;
  for (const uint8_t byte : JobSecret("Jefe").sign("what do ya want for nothing?")) {
    hex += fmt::format("{:02x}", byte);
  }
  EXPECT_EQ(hex, "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_FALSE(JobSecret().verify("statement", JobSecret().sign("statement")));
}

TEST(Secret, IsTheGivenOneOrElseTheVariableOrElseTheLaunchers) {
  const auto mark = [](const std::string& given) { return JobSecret(given).sign("statement"); };
  const ScopedEnv outer("SLURM_JOB_ID", "slurm");
  EXPECT_EQ(mark(""), mark("slurm"));
  const ScopedEnv inner("TORCHELASTIC_RUN_ID", "torchrun");
  EXPECT_EQ(mark(""), mark("torchrun"));
  EXPECT_TRUE(JobSecret("").trusts_own_host());
  const ScopedEnv chosen("LOCKSTEP_JOB_SECRET", "chosen");
  EXPECT_EQ(mark(""), mark("chosen"));
  EXPECT_NE(mark(""), mark("given"));
  EXPECT_FALSE(JobSecret("").trusts_own_host());
}

TEST(Secret, TheStoreAdmitsOnlyItsHolders) {
  const StoreServer server("127.0.0.1", 0, "right");
  for (const char* wrong : {"", "wrong"}) {
    EXPECT_ERROR(connect_store("127.0.0.1", server.port(), kGenerous, wrong), InvalidArgument,
                 "set LOCKSTEP_JOB_SECRET");
  }
  const net::Limit limit{Deadline::after(kGenerous)};
  const Fd intruder = net::connect_tcp({"127.0.0.1", server.port()}, limit);
  net::send_some(intruder, encoded(Verb::kValidate, store_protocol::kMagic, Verb::kSet,
                                   std::string("/key"), std::string("forged"), Verb::kCount));
  std::string answer;
  ASSERT_TRUE(net::wait_for(intruder, POLLIN, limit));
  EXPECT_TRUE(net::receive_some(intruder, answer).closed);
  EXPECT_FALSE(connect_store("127.0.0.1", server.port(), kGenerous, "right")->contains("key"));
}

TEST(Secret, AProofForTheStoreIsGoodForOneChallengeAndOneTry) {
  const JobSecret secret("right");
  const auto is_admitted = [&](const std::string& requests) {
    StoreSession session{.input = requests, .validated = true, .challenge = "new"};
    StoreTable(secret).serve(session);
    return !session.challenge;
  };
  const auto proof = [&](const std::string& challenge) {
    return encoded(Verb::kProve, secret.sign(store_protocol::statement(challenge)));
  };
  EXPECT_TRUE(is_admitted(proof("new")));
  EXPECT_FALSE(is_admitted(proof("old")));
  EXPECT_ERROR(is_admitted(proof("old") + proof("new")), Error, "had its chance");
  EXPECT_ERROR(is_admitted(encoded(Verb::kProve, uint64_t{1 << 20})), Error, "longer than 256");
}

TEST(Secret, AnImpostorCannotJoinThroughAnOpenStoreAndTheJobGoesOn) {
  const StoreServer store;
  run_threads(2, [&](int rank) {
    WorldOptions options{.port = store.port(), .rank = rank, .size = 2, .timeout = kGenerous};
    if (rank == 1) {
      for (const char* wrong : {"", "wrong"}) {
        options.secret = wrong;
        EXPECT_ERROR(World{options}, InvalidArgument, "have no secret in common");
      }
    }
    options.secret = "right";
    World world(options);
    whole_group(world).barrier();
  });
}

TEST(Secret, ACallerThatWasLedAstrayByAForgedCardIsNotPassedOn) {
  const JobSecret secret("right");
  const auto outcome = [&](const std::string& card_as_read) {
    int ends[2];
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    Handshake caller(Handshake::Role::kCaller, Fd(ends[0]), {.rank = 1}, card_as_read, secret);
    Handshake listener(Handshake::Role::kListener, Fd(ends[1]), {.rank = 0}, "card", secret);
    EXPECT_EQ(caller.advance(), Handshake::State::kUnderWay);
    const Handshake::State verdict = listener.advance();
    EXPECT_EQ(caller.advance(), verdict);
    return verdict;
  };
  EXPECT_EQ(outcome("card"), Handshake::State::kDone);
  EXPECT_EQ(outcome("card with another address"), Handshake::State::kRefused);
}

/// The ports on which this process listens.
std::vector<int> own_listening_ports() {
  std::vector<int> ports;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const Fd socket(::dup(std::stoi(entry.path().filename())));
    int listens = 0;
    socklen_t length = sizeof listens;
    ::getsockopt(socket.get(), SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    if (listens != 0 && !net::is_local(socket)) ports.push_back(net::local_address(socket).port);
  }
  return ports;
}

/// Connections to each of those ports, which say nothing, too little or the wrong thing.
std::vector<Fd> stray_in() {
  std::vector<Fd> strays;
  for (const int port : own_listening_ports()) {
    for (size_t length = 0; length < 100; ++length) {
      strays.push_back(net::connect_tcp({"127.0.0.1", port}, {Deadline::after(kGenerous)}));
      net::send_some(strays.back(), std::string(length % 2 == 0 ? 0 : length, '\xff'));
    }
  }
  return strays;
}

TEST(Gloo, StrayCallersDoNotTakeAPeersPlace) {
  if (host_backends().size() == 1) GTEST_SKIP() << "Gloo is not built with this sanitizer";
  std::unique_ptr<Transport> ends[2];
  std::string addresses[2];
  for (int rank = 0; rank < 2; ++rank) {
    ends[rank] = plugins::find_transport("gloo")->create({rank, 2, "127.0.0.1"});
    addresses[rank] = ends[rank]->listen(1 - rank);
  }
  const std::vector<Fd> strays = stray_in();
  ASSERT_FALSE(strays.empty());
  run_threads(2, [&](int rank) {
    const int peer = 1 - rank;
    int received = -1;
    ends[rank]->connect(peer, addresses[peer]);
    ends[rank]->start_recv(peer, 0, std::as_writable_bytes(std::span(&received, 1)));
    ends[rank]->start_send(peer, 0, std::as_bytes(std::span(&rank, 1)));
    ends[rank]->finish_send(peer, 0);
    ends[rank]->finish_recv(peer, 0);
    EXPECT_EQ(received, peer);
  });
  EXPECT_THAT(own_listening_ports(), testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep::comm
