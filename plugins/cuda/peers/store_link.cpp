#include "peers/store_link.h"

#include <cstring>
#include <thread>

#include "runtime/sizes.h"

namespace lockstep::gpu {
namespace {

constexpr size_t kPieceBytes = 4 << 20;  // Within what the store takes.

std::string key_of(int sender, int receiver, uint64_t piece) {
  return "bytes/" + std::to_string(sender) + "/" + std::to_string(receiver) + "/" +
         std::to_string(piece);
}

}  // namespace

// It polls, since a wait in the store would keep the watchdog out of it.
std::string StoreLink::take(const std::string& key) {
  using std::chrono::microseconds;
  for (microseconds pause(20); !request_.store->contains(key);
       pause = lesser(pause * 2, microseconds(2000))) {
    if (is_aborted_) throw CommError("the backend was aborted");
    std::this_thread::sleep_for(pause);
  }
  std::string bytes = request_.store->get(key);
  request_.store->remove(key);
  return bytes;
}

void StoreLink::exchange(Messages sent, Messages received) {
  const int own = request_.rank;
  for (int peer = 0; peer < request_.size; ++peer) {
    for (size_t at = 0; peer != own && at < sent[peer].size(); at += kPieceBytes) {
      request_.store->set(key_of(own, peer, sent_pieces_[peer]++),
                          {reinterpret_cast<const char*>(&sent[peer][at]),
                           lesser(sent[peer].size() - at, kPieceBytes)});
    }
  }
  for (int peer = 0; peer < request_.size; ++peer) {
    for (size_t at = 0; peer != own && at < received[peer].size(); at += kPieceBytes) {
      const std::string piece = take(key_of(peer, own, received_pieces_[peer]++));
      if (piece.size() != lesser(received[peer].size() - at, kPieceBytes))
        throw CommError("member " + std::to_string(peer) + " sent a tensor of another size");
      std::memcpy(&received[peer][at], piece.data(), piece.size());
    }
  }
}

}  // namespace lockstep::gpu
